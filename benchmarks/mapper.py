"""How good the mapper's results are beside the baselines, and how long `map` takes.

python benchmarks/mapper.py baselines [MODEL...]    modelled; by default on every built-in model
python benchmarks/mapper.py speed                   measured, as whole commands
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from waferscale.api.setup import resolve
from waferscale.mapper.driver import fewest_wafers, map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.problem import MappingProblem
from waferscale.models.catalog import builtin_names
from waferscale.wafer.analysis.timing import time_pass

REPEATS = 3


def measure(problem: MappingProblem) -> float:
    """The job's own objective."""
    mapping = map_problem(problem)
    if problem.objective == "cores":
        return mapping.cores
    timed = time_pass(decode_program(mapping, 1, problem.context))
    return timed.cycles if problem.objective == "latency" else max(timed.stages)


def baselines(names: list[str]) -> None:
    """Each baseline over the optimiser, on the wafers that first-fit needs, so that all three have the same."""
    print(
        "| Model | Fewest wafers (first-fit) | Cycles a token | first-fit | random | Cores | first-fit | Slowest stage "
        "| first-fit | random |"
    )
    print("|---" + "|--:" * 9 + "|")
    for name in names or builtin_names():
        problem = resolve(name, {"wafers": "auto"}).problem
        wafers = fewest_wafers(replace(problem, strategy="first-fit"))
        cells = [name, f"{fewest_wafers(problem)} ({wafers})"]
        for objective in ("latency", "cores", "throughput"):
            asked = replace(problem, wafers=wafers, objective=objective)
            best = measure(asked)
            others = ("first-fit",) if objective == "cores" else ("first-fit", "random")
            cells += [f"{best:,.0f}", *(f"{measure(replace(asked, strategy=other)) / best:.3f}x" for other in others)]
        print("| " + " | ".join(cells) + " |", flush=True)


def command(*args: str) -> tuple[float, float, int]:
    """The least seconds of a few runs, the peak gigabytes, and the wafers used."""
    seconds = []
    for _ in range(REPEATS):
        with tempfile.TemporaryFile() as output:
            start = time.perf_counter()
            words = [sys.executable, "-P", "-c", "from waferscale.cli import main; main()", "map", *args, "--json"]
            _, _, usage = os.wait4(subprocess.Popen(words, stdout=output).pid, 0)
            seconds.append(time.perf_counter() - start)
            output.seek(0)
            wafers = json.load(output)["wafers"]
    return min(seconds), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, wafers


def speed() -> None:
    print("| `map MODEL --dtype fp16 --wafers auto` | Wafers | Seconds | Peak GB |\n|---|--:|--:|--:|")
    for model in (
        ["llama-3.1-8b"],
        ["llama-3.1-8b", "--set", "num_hidden_layers=320"],
        ["llama-3.1-70b"],
        ["llama-3.1-70b", "--set", "num_hidden_layers=800"],
        ["llama-3.1-405b"],
        ["deepseek-v3"],
        ["kimi-k2"],
    ):
        seconds, gigabytes, wafers = command(*model, "--dtype", "fp16", "--wafers", "auto")
        print(f"| `{' '.join(model)}` | {wafers} | {seconds:.1f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["baselines", *models]:
            baselines(models)
        case ["speed"]:
            speed()
        case _:
            sys.exit(__doc__)
