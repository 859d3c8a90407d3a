"""A matrix-vector product on 1, 2 and 2x2 cores"""

import inspect

import numpy as np

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, predict, say, show

CHANGE = Change("size", range(2, 105), 16, "shrink the matrix. Are four cores still worth having?")


def multiply(size: int, width: int, height: int) -> ws.MeshResult:
    rng = np.random.default_rng(0)
    matrix, vector = rng.normal(size=(size, size)), rng.normal(size=size)

    mesh = ws.Mesh(width, height)
    w = mesh.matrix("W", matrix)  # A tile on every core.
    x = mesh.vector("x", vector)  # In pieces, on one row of cores.
    mesh.multicast(x, along="y")  # Each piece goes down its column.
    y = mesh.matvec("y", w, x)  # Tile times piece: a partial sum.
    mesh.reduce(y, along="x")  # Each row adds up its partial sums.
    result = mesh.run()

    np.testing.assert_allclose(result.read(y), matrix @ vector, atol=1e-3)
    return result


def teach(size: int = 96) -> None:
    say(
        f"This is a whole mesh program. It computes the GEMV y = W x for a {size} x {size} W, and checks it with NumPy."
    )
    show(inspect.getsource(multiply).rstrip())
    guess = predict("how many times faster is it on 2x2 cores than on one?", "times")

    runs = {f"{width}x{height}": multiply(size, width, height) for width, height in ((1, 1), (2, 1), (2, 2))}

    one, four = runs["1x1"], runs["2x2"]
    guess.reveal(one.cycles / four.cycles)
    show(four)
    split = {
        name: [
            sum(step.cycles for step in run.program if step.kind == kind) for kind in ("compute", "multicast", "reduce")
        ]
        for name, run in runs.items()
    }
    bars("Modelled cycles", split, ["compute", "multicast", "reduce"])
    compute, multicast, reduce = split["2x2"]
    show(
        "cycles = compute + multicast + reduce",
        f"   1x1 = {one.cycles:,.0f} + 0 + 0",
        f"   2x2 = {compute:,.0f} + {multicast:,.0f} + {reduce:,.0f} = {four.cycles:,.0f}",
    )
    say(f"""Four cores save {one.cycles - compute:,.0f} cycles of computing and pay {multicast + reduce:,.0f} to
        communicate, so they {"win" if four.cycles < one.cycles else "lose"}. Their largest cost is {four.limit}.
        The cost of a reduce is mostly fixed, so a tile must be large enough to earn it back.""")


def exercise() -> Exercise:
    size, side = 96, 4
    traffic = multiply(size, side, side).traffic
    return Exercise(
        f"""The same program runs with a {size} x {size} matrix on {side}x{side} cores. A value is 4 bytes, and a
        multicast counts once, however many cores it reaches. How many bytes do the cores send in all?""",
        answer=traffic.bytes,
        unit="bytes",
        hint="each column has one multicast. In each row, every core but one sends its partial sum.",
        working=f"""A piece is {size // side} values, or {4 * size // side} B. The multicasts send {side} pieces
        ({traffic.by_kind["multicast"].bytes:,} B) and the reduces {side} × {side - 1}
        ({traffic.by_kind["reduce"].bytes:,} B).""",
    )


if __name__ == "__main__":
    teach()
