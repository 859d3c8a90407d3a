"""When more cores make it slower"""

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, explained, predict, say, show

CHANGE = Change(
    "model", ("toy", "gpt2", "qwen2.5-0.5b"), "qwen2.5-0.5b", "take a larger model. Where is its best size?"
)
SIDES = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 750)


def on_squares(model: str) -> dict[int, ws.MapResult]:
    """Map the whole model on each square of cores that holds it with room to spare."""
    sizes, room = ws.inspect(model), ws.Mesh(1).free_bytes
    roomy = [side for side in SIDES if 0.8 * side**2 * room > sizes.weight_bytes + sizes.kv_bytes]
    return {side: ws.map_model(model, region=(side, side)) for side in roomy}


def terms(runs: dict[int, ws.MapResult]) -> tuple[float, float]:
    """Return the cycles of arithmetic on one core, and the cycles of hops that each further row and column add."""
    small, large = min(runs), max(runs)
    first, last = runs[small].timing.by_cause, runs[large].timing.by_cause
    return first["compute"] * small**2, (last["hops"] - first["hops"]) / (large - small)


def teach(model: str = "gpt2") -> None:
    runs = on_squares(model)
    small, large = min(runs), max(runs)
    say(f"""{model} fits on a square of {small}x{small} cores, and the wafer has room for {large}x{large}. On a larger
        square each core has less to multiply, but each sum has farther to go.""")
    guess = predict(f"of {len(runs)} squares in that range, on what side is a token fastest?", "cores a side")

    cycles = {side: run.timing.cycles_per_token for side, run in runs.items()}
    best = min(cycles, key=cycles.__getitem__)

    guess.reveal(best)
    rows = {}
    for side, run in runs.items():
        compute, hops = run.timing.by_cause["compute"], run.timing.by_cause["hops"]
        rows[f"{side}x{side}"] = compute, hops, cycles[side] - compute - hops
    bars("Modelled cycles a token", rows, ["arithmetic", "hops", "the rest"])
    work, way = terms(runs)
    show(
        "cycles = A / side² + B × side + the rest",
        "which is least at side = (2 A / B)^(1/3)",
        f"A = {work:,.0f} and B = {way:,.0f}, so side = {(2 * work / way) ** (1 / 3):,.0f}",
    )
    limits = runs[best].timing.limit, runs[large].timing.limit
    say(f"""The formula leaves out that messages also shorten as the square grows, so take it as an estimate. With
        {(large / best) ** 2:,.0f} times the cores of the best square, the largest is
        {cycles[large] / cycles[best] - 1:.0%} slower. At {best}x{best} the limit is {explained(limits[0])}. At
        {large}x{large} it is {"the same" if limits[0] == limits[1] else explained(limits[1])}.""")


def exercise() -> Exercise:
    side, more = 126, 8
    new_side = side * more ** (1 / 3)
    return Exercise(
        f"""Say that the formula gives a model a side of {side}. Another has as many layers, and so the same B, but
        {more} times the arithmetic. How many cores does the formula give it?""",
        answer=new_side**2,
        unit="cores",
        hint="Find the new side first, from the cube root.",
        working=f"""The side grows by the cube root of {more}, to {new_side:.0f}: {more} times the work is worth only
        {(new_side / side) ** 2:.0f} times the cores.""",
        tolerance=0.02,
        mistakes=[
            (new_side, "that is the new side. How many cores does its square have?"),
            (side**2, "that is the first model's square. The new A is larger."),
            (more * side**2, "the cores grow more slowly than the work: the side goes with its cube root."),
            (more * side, "the side goes with the cube root of A, and the cores with the square of the side."),
            ((more * side) ** 2, "the side goes with the cube root of A, and not with A itself."),
        ],
    )


if __name__ == "__main__":
    teach()
