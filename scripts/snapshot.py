"""Write the Programs and the JSON of a fixed set of problems to a folder, to show that a refactoring changes neither.

    python scripts/snapshot.py /tmp/before    # on the old commit
    python scripts/snapshot.py /tmp/after
    diff -r /tmp/before /tmp/after

It uses only the public API, so it runs on any commit.
"""

import json
import sys
from pathlib import Path

import waferscale as ws

SMALL = {"mesh": "6x7", "sram": "24KiB", "code_reserve": 0, "context": 64, "wafers": "auto"}
MAPS = {
    "toy": ("toy", {"hw": "teach"}),
    "toy-throughput": ("toy", {"hw": "teach", "objective": "throughput", "batch": 3}),
    "toy-wafers": ("toy", SMALL),
    "toy-meshgemm": ("toy", {"mesh": "20x17", "phase": "prefill", "prefill": "meshgemm"}),
    "toy-summa": ("toy", {"mesh": "20x17", "phase": "prefill", "prefill": "summa"}),
    "toy-first-fit": ("toy", {"mesh": "20x17", "mapper": "first-fit", "batch": 2}),
    "toy-random": ("toy", {"mesh": "20x17", "mapper": "random", "layers_per_stage": 1}),
    "toy-no-fit": ("toy", {"hw": "teach", "context": 4096}),
    "gpt2-cores": ("gpt2", {"objective": "cores", "dtype": "int8"}),
    "llama-8b-batch": ("llama-3.1-8b", {"batch": 16}),
    "llama-70b": ("llama-3.1-70b", {"wafers": "auto"}),
    "gpt-oss-20b": ("gpt-oss-20b", {"phase": "prefill"}),
    "deepseek": ("deepseek-v3", {"set": ["num_hidden_layers=5"], "wafers": "auto"}),
}
PLANS = {
    "plan-wafer": ("llama-3.2-1b", {"batch": 8}),
    "plan-gpu": ("llama-3.1-70b", {"hw": "h100", "batch": 64}),
    "plan-gpu-moe": ("deepseek-v3", {"hw": "b200", "devices": 8, "batch": 32}),
}


def mapped(model: str, options: dict) -> dict:
    """The result, with its list of steps and the memory map of the first core."""
    try:
        result = ws.map_model(model, program=True, core=(0, 0), **options)
    except ws.DoesNotFit as error:
        return error.result.to_json()
    return result.to_json()


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results = {name: mapped(*problem) for name, problem in MAPS.items()}
    results |= {name: ws.plan(model, **options).to_json() for name, (model, options) in PLANS.items()}
    for name, result in results.items():
        (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
