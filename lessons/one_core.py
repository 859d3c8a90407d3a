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
    say(f"""A wafer is a grid of small processors, its cores. A core has no cache and no DRAM behind it. Its only
        memory is {sram_kib} KiB of SRAM, the fast kind that is built into the chip, which holds its code and all that
        it works on. Ask it for y = W x, where W is a square matrix of weights. A weight takes 2 bytes, and a value of x
        or y takes 4.""")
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
    say(f"With one more row, the emulator refuses: {gemv(side + 1, sram_kib)}")
    model = ws.inspect("llama-3.1-8b")
    say(f"""The limit is capacity. The language model {model.model} has square matrices of {model.hidden:,} rows. Just
        one of them must be cut into {math.ceil(model.hidden / side) ** 2:,} blocks like this, or tiles, each on its own
        core. From there on,
        computing means communicating.""")


def exercise() -> Exercise:
    model, room = ws.inspect("llama-3.1-8b"), ws.Mesh(1).free_bytes
    needed = model.weight_bytes

    def too_few(cores: float) -> str | None:
        short = needed - math.floor(cores) * room
        close = 0 < short < needed / 50
        return f"nearly, but so many cores are {short:,} B short. Keep every digit, and round up." if close else None

    return Exercise(
        f"""{model.model} has {model.params:,} weights of 2 bytes, and a core has {room:,} B left after its code.
        How many cores do the weights alone need?""",
        answer=math.ceil(needed / room),
        unit="cores",
        hint="Count the model's bytes first.",
        working=f"2 × {model.params:,} = {needed:,} B, at {room:,} B a core, rounded up.",
        tolerance=0.01,
        mistakes=[
            (model.params / room, "that counts weights, and each of them takes 2 bytes."),
            (2 * needed / room, "a weight takes 2 bytes here, and not 4."),
            (needed / (48 * 1024), "the code takes part of the 48 KiB. Divide by what is left."),
        ],
        objection=too_few,
    )


if __name__ == "__main__":
    teach()
