"""Measure the emulator against its targets: python benchmarks/emulation.py [ROW ...] [--gguf FILE]

It needs the `bench` extra, and downloads GPT-2 and SmolLM2-135M. The emulator's times are those that `run` reports.
Rivals take turns with it, and each side's best round counts.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import emulation_rivals as rivals
import numba
from emulation_models import model_folders
from emulation_profile import profile_of

import waferscale
from waferscale.runtime.host import Host

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
GPT2, SMOLLM2 = MODELS.values()
PROMPT, TOKENS, PREFILL, SEQUENCES = 8, 64, 512, 8
LONG_PROMPT = 1000
NARROW_REGIONS = ("3x576", "9x192")
WHOLE_WAFER = ("--layers-per-stage", "1", "--region", "251x280")


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    out: str


def report(work: str, measured: str, target: str = "", met: bool = True) -> None:
    print(f"{work}: {measured}" + (f" [{target}: {'met' if met else 'MISSED'}]" if target else ""), flush=True)


def emulate(model: str, prompt: int = PROMPT, tokens: int = TOKENS, sequences: int = 1, **options: Any) -> Host:
    ids = [list(range(first, first + prompt)) for first in range(1, sequences + 1)]
    return waferscale.run(model, prompt_ids=ids, tokens=tokens, ignore_eos=True, dtype="fp16", **options).host


def token_seconds(model: str, **options: Any) -> float:
    return 1 / emulate(model, **options).decode_tokens_per_s


def in_turns(rounds: int, *timers: Callable[[], float]) -> list[float]:
    return [min(times) for times in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)]


def command(*words: str, **variables: str) -> Finished:
    """The command line, in a process of its own. A small launcher stands between, as a child inherits our peak."""
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); subprocess.run(sys.argv[1:], check=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    line = [sys.executable, "-c", launcher, str(Path(sys.executable).with_name("waferscale")), *words]
    environment = os.environ | {"NUMBA_NUM_THREADS": str(numba.get_num_threads()), **variables}
    done = subprocess.run(line, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = done.stderr.split()[-2:]
    return Finished(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), done.stdout)


def run_apart(*words: str, prompt: int = 4) -> tuple[dict[str, Any], int]:
    """The result of `waferscale run`, and its peak memory."""
    ids = ",".join(map(str, range(1, prompt + 1)))
    done = command("run", *words, "--prompt-ids", ids, "--tokens", "8", "--ignore-eos", "--json")
    return json.loads(done.out), done.peak_bytes


def report_memory(work: str, result: dict[str, Any], peak_bytes: int) -> None:
    reserve = result["settings"]["code_reserve_bytes"]
    in_use = sum(stage["width"] * stage["height"] * (stage["used_bytes"] - reserve) for stage in result["stages"])
    allowed = 1.25 * in_use + 500e6
    held = result["host"]["sram_bytes"]
    measured = f"{peak_bytes / 1e6:,.0f} MB, holding {held / 1e6:,.0f} MB of SRAM; decode uses {in_use / 1e6:,.0f} MB"
    report(f"Peak memory, {work}", measured, f"at most {allowed / 1e6:,.0f} MB", peak_bytes <= allowed)


def _decode(options: argparse.Namespace, work: str, rival: rivals.Rival, least: float, model: str, **how: Any) -> None:
    ours, theirs = in_turns(
        options.rounds, lambda: token_seconds(model, **how), lambda: rival.token_seconds(PROMPT, TOKENS)
    )
    measured = f"{1 / ours:.1f} tokens/s, {theirs / ours:.2f} times the {1 / theirs:.1f} of {rival.name}"
    report(f"Decode, {work}", measured, f"at least {least}", theirs / ours >= least)


def _prefill(options: argparse.Namespace, work: str, rival: rivals.Rival, least: float, model: str, **how: Any) -> None:
    ours, theirs = in_turns(
        options.rounds,
        lambda: emulate(model, PREFILL + 1, 1, objective="cores", **how).prefill_seconds,
        lambda: rival.prefill_seconds(PREFILL),
    )
    measured = f"{PREFILL / ours:.0f} tokens/s, {theirs / ours:.2f} times the {PREFILL / theirs:.0f} of {rival.name}"
    report(f"Prefill of {PREFILL}, {work}", measured, f"at least {least}" if least else "", theirs / ours >= least)


def llamacpp(options: argparse.Namespace) -> None:
    if not (options.gguf and importlib.util.find_spec("llama_cpp")):
        report("llama.cpp", "skipped; install llama-cpp-python, and give --gguf with SmolLM2-135M in F16")
        return
    rival = rivals.LlamaCpp(options.gguf)
    _decode(options, "SmolLM2-135M, --objective cores", rival, 0.9, SMOLLM2, objective="cores")
    _decode(options, "SmolLM2-135M, the default mapping", rival, 0.9, SMOLLM2)
    _prefill(options, "SmolLM2-135M", rival, 0.4, SMOLLM2)


def transformers(options: argparse.Namespace) -> None:
    for name, model in MODELS.items():
        rival = rivals.Transformers(model)
        _decode(options, f"{name}, --objective cores", rival, 2, model, objective="cores")
        _decode(options, f"{name}, the default mapping", rival, 0.5, model)
        _prefill(options, name, rival, 0.33, model)
        _prefill(options, f"{name}, --prefill meshgemm", rival, 0, model, prefill="meshgemm")


def operators(options: argparse.Namespace) -> None:
    for name, folder in model_folders():
        rival = rivals.Transformers(folder, random_weights=True)
        _decode(options, f"{name}, --objective cores", rival, 1, folder, objective="cores", random_weights=True)
        _prefill(options, name, rival, 1, folder, random_weights=True)


def batch(options: argparse.Namespace) -> None:
    how = {"objective": "cores", "batch": SEQUENCES, "context": 128}
    one, all_ = in_turns(
        options.rounds,
        lambda: token_seconds(SMOLLM2, **how),
        lambda: token_seconds(SMOLLM2, sequences=SEQUENCES, **how),
    )
    measured = f"{1 / all_:.1f} tokens/s in all, {one / all_:.2f} times one sequence's {1 / one:.1f}"
    report(f"Decode, {SEQUENCES} sequences of SmolLM2-135M", measured, "at least 2", one / all_ >= 2)


def wafer(_: argparse.Namespace) -> None:
    (small, _), (large, peak) = (
        run_apart(GPT2, "--dtype", "fp16", *how) for how in (("--objective", "cores"), WHOLE_WAFER)
    )
    speed, same = large["host"]["decode_tokens_per_s"], large["token_ids"] == small["token_ids"]
    measured = (
        f"{speed:.1f} tokens/s, {'the same tokens as' if same else 'OTHER TOKENS THAN'} on {small['cores_used']:,}"
    )
    met = speed >= 1 and same and large["cores_used"] >= 800_000
    report(f"GPT-2 on {large['cores_used']:,} cores", measured, "at least 1", met)
    report_memory("the same", large, peak)


def llama8b(_: argparse.Namespace) -> None:
    result, peak = run_apart("llama-3.1-8b", "--random-weights", "--objective", "cores")
    seconds = 1 / result["host"]["decode_tokens_per_s"]
    measured = f"{seconds:.2f} s a token, after loading for {result['host']['load_seconds']:.0f} s"
    report(f"Llama 3.1 8B on {result['cores_used']:,} cores", measured, "at most 3 s", seconds <= 3)
    report_memory("the same", result, peak)


def memory(_: argparse.Namespace) -> None:
    narrow = (("--layers-per-stage", "1", "--region", region) for region in NARROW_REGIONS)
    default = "--objective", "latency"
    cases = [("SmolLM2-135M", how) for how in (("--objective", "cores"), default, *narrow)] + [("GPT-2", default)]
    for name, how in cases:
        for prompt in (4, LONG_PROMPT):
            work = f"{name}, {' '.join(how)}, a prompt of {prompt:,}"
            report_memory(work, *run_apart(MODELS[name], "--dtype", "fp16", *how, prompt=prompt))


def startup(options: argparse.Namespace) -> None:
    for words in (["--help"], ["inspect", "llama-3.1-8b"], ["list"]):
        seconds = min(command(*words).seconds for _ in range(options.rounds))
        report(f"waferscale {' '.join(words)}", f"{seconds:.2f} s", "under 0.3 s", seconds < 0.3)
    with tempfile.TemporaryDirectory() as cache:
        cold = command("run", NUMBA_CACHE_DIR=cache)
        warm = min(command("run", NUMBA_CACHE_DIR=cache).seconds for _ in range(options.rounds))
    report("waferscale run, empty cache", f"{cold.seconds:.1f} s", "under 30 s", cold.seconds < 30)
    report("waferscale run, warm", f"{warm:.2f} s", "under 3 s", warm < 3)


def bandwidth(options: argparse.Namespace) -> None:
    for name, model in MODELS.items():
        read_bytes = 2 * waferscale.map_model(model, objective="cores").settings.params
        ours, per_byte = in_turns(
            options.rounds, lambda model=model: token_seconds(model, objective="cores"), rivals.read_seconds_per_byte
        )
        measured = (
            f"{read_bytes / ours / 1e9:.1f} GB/s, {read_bytes * per_byte / ours:.0%} of {1e-9 / per_byte:.1f} GB/s"
        )
        report(f"Weights read in decode, {name}", measured)


def growth(options: argparse.Namespace) -> None:
    pairs = {
        "cores, 84,480 to 843,360": [{"layers_per_stage": 1, "region": each} for each in ("80x88", "251x280")],
        "context, 100 to 1,000 tokens": [{"objective": "cores", "prompt": each - 8} for each in (100, 1000)],
    }
    for name, pair in pairs.items():
        timers = (lambda how=how: token_seconds(GPT2, tokens=16, **how) for how in pair)
        before, after = in_turns(options.rounds, *timers)
        report(
            f"A GPT-2 step with ten times the {name}",
            f"{before * 1e3:.1f} to {after * 1e3:.1f} ms, {after / before:.1f} times",
        )


def profile(_: argparse.Namespace) -> None:
    def show(work: str, seconds: dict[str, float]) -> None:
        report(f"{work}, ms a token", ", ".join(f"{name} {each * 1e3:.2f}" for name, each in seconds.items()))

    show("Decode, --objective cores", profile_of(SMOLLM2, PROMPT + TOKENS, objective="cores"))
    show("Decode, the default mapping", profile_of(SMOLLM2, PROMPT + TOKENS))
    show("Prefill", profile_of(SMOLLM2, PREFILL, prefill=True, objective="cores"))
    for name, folder in model_folders():
        show(f"Prefill, {name}", profile_of(folder, PREFILL, prefill=True, objective="cores"))


def main() -> None:
    every = llamacpp, batch, transformers, operators, wafer, llama8b, memory, startup, bandwidth, growth, profile
    rows = {row.__name__: row for row in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; by default all. llama8b needs 19 GB")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gguf", type=Path, help="SmolLM2-135M in F16, for llama.cpp")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"unknown row {unknown.pop()!r}")
    if options.rounds < 1 or not 1 <= options.threads <= numba.config.NUMBA_NUM_THREADS:
        parser.error(f"give at least one round, and from 1 to {numba.config.NUMBA_NUM_THREADS} threads")
    if options.gguf and not options.gguf.is_file():
        parser.error(f"no file at {options.gguf}")
    numba.set_num_threads(options.threads)
    for name in options.rows or rows:
        rows[name](options)


if __name__ == "__main__":
    main()
