"""What fits in one core?"""

import math
from bisect import bisect

import numpy as np

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, predict, say, show

CHANGE = Change("sram_kib", range(5, 513), 192, "with four times the SRAM, how much longer is the matrix's side?")


def gemv(side: int, sram_kib: int) -> ws.Mesh | ws.InputError:
    """Return one core that computes y = W x, or the allocator's refusal."""
    core = ws.Mesh(1, sram=f"{sram_kib}KiB")
    try:
        core.matvec("y", core.matrix("W", np.ones((side, side)), dtype="fp16"), core.vector("x", np.ones(side)))
    except ws.InputError as refusal:
        return refusal
    return core


def teach(sram_kib: int = 48) -> None:
    say(f"""A core has no cache and no DRAM behind it. Its {sram_kib} KiB of SRAM hold its code, its weights and
        everything that it works on. Ask it for y = W x, with W square, 2 bytes a weight and 4 a value of x or y.""")
    guess = predict("how many rows can W have?", "rows")

    side = bisect(range(1, 1024), False, key=lambda side: isinstance(gemv(side, sram_kib), ws.InputError))
    core = gemv(side, sram_kib)
    assert isinstance(core, ws.Mesh)
    result = core.run()

    guess.reveal(side)
    memory = result.memory()
    bars("The core's SRAM, in bytes", {**{a.name: a.bytes for a in memory.allocations}, "free": memory.free_bytes})
    show(
        "code + 2 n² + 4 n + 4 n <= SRAM",
        f"{result.code_reserve_bytes:,} + 2 × {side}² + 8 × {side} = "
        f"{result.code_reserve_bytes + 2 * side**2 + 8 * side:,} <= {result.sram_bytes:,}",
    )
    say(f"With one more row, the allocator refuses: {gemv(side + 1, sram_kib)}")
    model = ws.inspect("llama-3.1-8b")
    say(f"""The limit is capacity. Each of {model.model}'s square matrices has {model.hidden:,} rows, so just one of
        them needs {math.ceil(model.hidden / side) ** 2:,} tiles like this, each on its own core. From there on,
        computing means communicating.""")


def exercise() -> Exercise:
    model, room = ws.inspect("llama-3.1-8b"), ws.Mesh(1).free_bytes
    return Exercise(
        f"""{model.model} has {model.params:,} weights of 2 bytes, and a core has {room:,} B left after its code.
        How many cores do the weights alone need?""",
        answer=math.ceil(model.weight_bytes / room),
        unit="cores",
        hint="count the model's bytes first.",
        working=f"2 × {model.params:,} = {model.weight_bytes:,} B, at {room:,} B a core.",
        tolerance=0.01,
    )


if __name__ == "__main__":
    teach()
