"""Where a pass's time goes: the emulator runs its real code with all but one kind of kernel switched off."""

import time
from typing import Any

from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.schedule import prefill_phase
from waferscale.models.random_weights import RandomWeights
from waferscale.options.setup import resolve
from waferscale.wafer.executor import Machine
from waferscale.wafer.kernels.host.interpreter import BOTTOM

_KINDS = {
    "matmuls with weights": ("linear", "experts", "absorb", "expand"),
    "attention's matmuls": ("attend", "block_scores", "block_values"),
    "reductions": ("reduce_", "merge", "sum_round_"),
    "multicasts": ("multicast_", "launch", "receive"),
}
_REST, _REPEATS = "the rest", 3


def _kind(kernel: str) -> str:
    return next((kind for kind, names in _KINDS.items() if kernel.startswith(names)), _REST)


def profile_of(model: str, span: int, prefill: bool = False, **options: Any) -> dict[str, float]:
    """Give the best seconds a token of a whole pass, of each kind of kernel alone, and of the threads' handshakes.

    The pass is from the middle of a prompt of `span` tokens, or a decode step at that length. The weights are random.
    """
    mapping = map_problem(resolve(model, {"dtype": "fp16", **options}).problem)
    if prefill:
        passes = prefill_phase(mapping, span).passes
        program = passes[len(passes) // 2].program
    else:
        program = decode_program(mapping, 1, span)
    with Machine(program) as machine:
        machine.load(RandomWeights(mapping.problem.spec, 0).read)
        runner, size = machine.prepare(program, 2 if prefill else 1), program.tokens
        count = min(runner.most_together, program.span // size) if prefill else 1
        positions = [range(program.span - size * n, program.span - size * (n - 1)) for n in range(count, 0, -1)]
        machine.run_together(program, [(each, [0] * size, each) for each in positions])
        runner = machine.prepare(program, count)
        code, words = runner._encoded.code, runner._code.words
        kinds = {each.start: _kind(each.kernel.name) for each in code.instructions}
        variants = {"whole pass": words}
        for kept in (*_KINDS, _REST, "no kernel"):
            variants[kept] = words.copy()
            variants[kept][[start + BOTTOM for start, kind in kinds.items() if kind != kept]] = 0
        seconds = dict.fromkeys(variants, float("inf"))
        for _ in range(_REPEATS):
            for name, variant in variants.items():
                began = time.perf_counter()
                code.run(variant, passes=count)
                seconds[name] = min(seconds[name], (time.perf_counter() - began) / (count * size))
    return seconds | {kind: seconds[kind] - seconds["no kernel"] for kind in (*_KINDS, _REST)}
