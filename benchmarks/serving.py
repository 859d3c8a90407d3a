"""Time the serving simulation, or hold its closed loop against measured runs.

    python benchmarks/serving.py
    python benchmarks/serving.py --measured RUNS.csv [--configs FOLDER]

A file of runs has the columns config, gpu, devices, dtype, prompt_len, output_len, batch, ttft_ms and ms_per_token. A
config is a file in FOLDER, less its .json, or any model name. The KV cache is taken to have the weights' type.
"""

import argparse
import csv
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import waferscale as ws

STEADY = "plan llama-3.1-8b --prompt-len 4000 --output-len 200"
COMMANDS = (
    f"{STEADY} --hw h200 --request-rate 4 --num-requests 10000",
    f"{STEADY} --hw h200 --request-rate 4 --num-requests 100000",
    f"{STEADY} --hw h200 --request-rate 4 --num-requests 1000000",
    f"{STEADY} --wafers 2 --request-rate 20 --num-requests 10000",
    f"{STEADY} --wafers 2 --request-rate 20 --num-requests 100000",
    "plan llama-3.1-70b --dtype fp8 --kv-dtype fp8 --hw wse3,b200 --request-rate 20 --prompt-len 30000 "
    "--prefix-len 90% --output-len 500 --max-ttft 1s --min-speed 500",
)


def time_commands() -> None:
    print("| Command | Clock, s | Processor, s | Memory, MB |\n|---|---|---|---|")
    for line in COMMANDS:
        words = [sys.executable, "-c", "from waferscale.cli import main; main()", *shlex.split(line)]
        start = time.perf_counter()
        _, status, used = os.wait4(subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"Failed: waferscale {line}")
        clock, processor = time.perf_counter() - start, used.ru_utime + used.ru_stime
        print(f"| `{line}` | {clock:.1f} | {processor:.1f} | {used.ru_maxrss / 1024:.0f} |", flush=True)


def against_measurements(runs: Path, configs: Path | None) -> None:
    ratios, skipped = [], 0
    for row in csv.DictReader(runs.read_text("utf-8").splitlines()):
        config = configs and configs / f"{row['config']}.json"
        model = str(config) if config and config.exists() else row["config"]
        options = {key: row[key] for key in ("devices", "dtype", "prompt_len", "output_len", "batch")}
        options |= {"hw": row["gpu"], "kv_dtype": row["dtype"]}
        try:
            analytic, simulated = ws.plan(model, **options), ws.plan(model, **options, simulate=True).to_json()
        except ws.DoesNotFit:
            skipped += 1
            continue
        ttft_ms, tpot_ms = float(row["ttft_ms"]), float(row["ms_per_token"])
        ratios.append(
            {
                "TTFT, analytic and unqueued": 1000 * analytic.first_token_s / ttft_ms,
                "TTFT, simulated mean": simulated["ttft_ms"]["mean"] / ttft_ms,
                "TTFT, simulated median": simulated["ttft_ms"]["p50"] / ttft_ms,
                "TPOT, analytic": analytic.ms_per_token / tpot_ms,
                "TPOT, simulated mean": simulated["tpot_ms"]["mean"] / tpot_ms,
            }
        )
    print(f"{len(ratios)} runs; {skipped} more do not fit.\n")
    print("| Modelled / measured | Median | 10th to 90th percentile | Median factor, either way |\n|---|---|---|---|")
    for name in ratios[0]:
        values = np.array([each[name] for each in ratios])
        low, middle, high = np.percentile(values, (10, 50, 90))
        print(f"| {name} | {middle:.2f} | {low:.2f} to {high:.2f} | {np.median(np.maximum(values, 1 / values)):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measured", type=Path, metavar="RUNS.csv")
    parser.add_argument("--configs", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.measured:
        against_measurements(options.measured, options.configs)
    else:
        time_commands()


if __name__ == "__main__":
    main()
