"""Measure the wavelet simulator: python benchmarks/fabric.py [--booksim PATH] [wafer] [collectives] [speed] [accuracy]

`speed` and `accuracy` run BookSim 2 side by side when given its binary. `accuracy` needs it.
"""

import argparse
import itertools
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from waferscale import simulate_collective, simulate_pattern
from waferscale.wafer.ir.collectives import ALGORITHMS

# One virtual channel, single-flit packets, and a router of two stages before a one-cycle link: three cycles a hop.
BOOKSIM_CONFIG = """
topology = mesh; n = 2; routing_function = dor; num_vcs = 1; packet_size = 1; routing_delay = 0; speculative = 1;
warmup_periods = 1; max_samples = 2; latency_thres = -1.0;
"""
BOOKSIM_PATTERNS = {
    "uniform": "uniform",
    "transpose": "transpose",
    "bit-complement": "bitcomp",
    "neighbour": "neighbor",
    "tornado": "tornado",
}
GRID_CORES = (2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 100, 127, 128, 255, 256, 511, 512)
GRID_WAVELETS = (1, 2, 3, 4, 8, 16, 64, 256, 1024, 4096)


class BookSim(NamedTuple):
    latency_cycles: float
    accepted: float
    hops_per_cpu_second: float


def run_booksim(binary: Path, side: int, pattern: str, rate: float, queue: int, cycles: int) -> BookSim:
    """A warm-up of `cycles`, then as many measured. Hops are counted for both."""
    options = {"k": side, "traffic": BOOKSIM_PATTERNS[pattern], "injection_rate": f"{rate:f}", "vc_buf_size": queue}
    options |= {"sample_period": cycles, "sim_type": "throughput"}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "mesh.cfg"
        config.write_text(BOOKSIM_CONFIG + "".join(f"{key} = {value};\n" for key, value in options.items()))
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        # Its exit status is not zero even after a good run.
        output = subprocess.run([binary.resolve(), config], capture_output=True, text=True, check=False).stdout
        cpu_seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    def last(label: str) -> float:
        found = re.findall(rf"{label}\s*=?\s*([\d.e+-]+)", output)
        if not found:
            sys.exit(f"BookSim printed no {label!r}. It ended with:\n{output[-500:]}")
        return float(found[-1])

    accepted = last("Accepted flit rate average")
    links_crossed = last("Hops average") - 1  # it counts routers
    hops = accepted * side**2 * 2 * cycles * links_crossed
    return BookSim(last("Packet latency average"), accepted, hops / cpu_seconds)


def wafer(booksim: Path | None) -> None:
    """Run this first or alone: the peak memory is the whole process's."""
    began = time.perf_counter()
    result = simulate_collective("allreduce", "two-phase", 16, mesh="wafer")
    hw, (run,) = result.hardware, result.runs
    seconds = time.perf_counter() - began
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"Two-phase allreduce of 16 wavelets on {hw.width}x{hw.height}: {run.simulated_cycles:,} cycles "
        f"(analytic {run.analytic_cycles:,.0f}), {run.wavelet_hops:,} wavelet-hops, "
        f"{seconds:.1f} s, {peak_bytes / 1e9:.2f} GB"
    )


def collectives(booksim: Path | None) -> None:
    """Every line of up to 512 cores with short messages, and a grid of lines with every length."""
    for algorithm in (*ALGORITHMS, None):
        errors = []
        for cores in range(2, 513):
            lengths = GRID_WAVELETS if cores in GRID_CORES else (1, 5, 16)
            result = simulate_collective("reduce" if algorithm else "multicast", algorithm, lengths, mesh=(cores, 1))
            errors += [abs(run.analytic_cycles / run.simulated_cycles - 1) for run in result.runs]
        print(f"{algorithm or 'multicast'}: analytic against simulated, worst {max(errors):.2%} of {len(errors):,}")


def speed(booksim: Path | None) -> None:
    simulate = partial(simulate_pattern, mesh="64x64", hop_cycles=3, queue=8)
    simulate(cycles=1)
    for rate in (0.01, 0.04):
        began = time.process_time()
        (load,) = simulate("uniform", rate).loads
        ours = load.wavelet_hops / (time.process_time() - began)
        line = f"Uniform load {rate} on 64x64: {ours:,.0f} wavelet-hops a CPU second"
        if booksim:
            theirs = run_booksim(booksim, 64, "uniform", rate, 8, 500).hops_per_cpu_second
            line += f"; BookSim {theirs:,.0f}; ratio {ours / theirs:.0f}"
        print(line)


def accuracy(booksim: Path | None) -> None:
    """Latency at half the rate that the mesh sustains, and throughput at twice the pattern's bound."""
    if not booksim:
        print("Accuracy: skipped, as it needs --booksim")
        return
    latency_errors, throughput_errors = [], []
    for side, pattern, queue in itertools.product((4, 8, 16), BOOKSIM_PATTERNS, (2, 4, 8, 16)):
        simulate = partial(simulate_pattern, mesh=(side, side), hop_cycles=3, queue=queue)
        sweep = simulate(pattern, sweep=True, cycles=1000)
        assert sweep.highest_stable_rate
        rates = sweep.highest_stable_rate / 2, min(2 * sweep.rate_bound, 1.0)
        light, heavy = (simulate(pattern, rate).loads[0] for rate in rates)
        their_light, their_heavy = (run_booksim(booksim, side, pattern, rate, queue, 1000) for rate in rates)
        assert light.latency_cycles
        latency_errors.append(abs(light.latency_cycles / their_light.latency_cycles - 1))
        throughput_errors.append(abs(heavy.accepted / their_heavy.accepted - 1))
        print(
            f"{side}x{side} {pattern}, queue {queue}: latency {light.latency_cycles:.1f} "
            f"({their_light.latency_cycles:.1f}), accepted {heavy.accepted:.3f} ({their_heavy.accepted:.3f})"
        )
    for name, errors in (("Latency", latency_errors), ("Throughput", throughput_errors)):
        print(f"{name} against BookSim: mean {statistics.mean(errors):.1%}, worst {max(errors):.1%} of {len(errors)}")


def main() -> None:
    parts = {part.__name__: part for part in (wafer, collectives, speed, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--booksim", type=Path, help="the path of a BookSim 2 binary")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    if options.booksim and not options.booksim.is_file():
        parser.error(f"--booksim: no file at {options.booksim}")
    for name in options.parts or parts:
        parts[name](options.booksim)


if __name__ == "__main__":
    main()
