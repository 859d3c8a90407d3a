"""Does placement matter?"""

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, explained, floorplans, predict, say, show

CHANGE = Change("side", range(160, 1001), 1000, "scatter the stages over a whole wafer. What does that cost?")


def place(side: int, mapper: str) -> ws.MapResult:
    return ws.map_model("gpt2", mesh=(side, side), region=(32, 32), layers_per_stage=1, mapper=mapper)


def teach(side: int = 200) -> None:
    tidy, scattered = place(side, "optimiser"), place(side, "random")
    say(f"""A language model writes a token, a word or part of one, by passing it through all its layers. Here gpt2 is
        split into {len(tidy.stages)} stages, each a rectangle of cores with some of the layers, which a token visits in
        order. The same stages are placed in two ways.""")
    floorplans({"optimised": tidy, "scattered": scattered})
    guess = predict("by what percentage does scattering slow a token down?", "%")

    before, after = tidy.timing.cycles_per_token, scattered.timing.cycles_per_token

    guess.reveal(100 * (after / before - 1))
    byte_hops, cycles = {}, {}
    for name, result in (("optimised", tidy), ("scattered", scattered)):
        far, slow = result.traffic.by_kind["transfer"].byte_hops, result.timing.by_operator["transfer"]
        byte_hops[name] = result.traffic.byte_hops - far, far
        cycles[name] = result.timing.cycles_per_token - slow, slow
    bars("Modelled byte-hops a token", byte_hops, ["inside stages", "between them"])
    bars("Modelled cycles a token", cycles, ["inside stages", "between them"])
    show(
        "slowdown = extra cycles between stages / cycles a token",
        f"         = ({cycles['scattered'][1]:,.0f} - {cycles['optimised'][1]:,.0f}) / {before:,.0f} = "
        f"{after / before - 1:.2%}",
    )
    say(f"""Scattering multiplies the byte-hops between stages, their bytes times their hops, by
        {byte_hops["scattered"][1] / byte_hops["optimised"][1]:.1f}. But only one vector passes from stage to stage, and
        a hop is cheap: {cycles["optimised"][0] / before:.0%} of the time is spent inside the stages, where placement
        changes nothing. The limit is {explained(tidy.timing.limit)}. The next lesson changes the size of a stage
        instead of its place.""")


def exercise() -> Exercise:
    result, hops = place(200, "optimiser"), 1000
    handovers, cycles = len(result.stages) - 1, result.timing.cycles_per_token
    return Exercise(
        f"""A token takes {cycles:,.0f} cycles through {len(result.stages)} stages. A careless placement makes the way
        from each stage to the next {hops:,} hops longer, at a cycle a hop. By what percentage is the token slower?""",
        answer=100 * handovers * hops / cycles,
        unit="%",
        hint="Count the handovers. As in lesson 2, extra distance costs the same however long the message is.",
        working=f"{handovers} handovers × {hops:,} cycles, over {cycles:,.0f}.",
        tolerance=0.03,
        mistakes=[
            (100 * (handovers + 1) * hops / cycles, "the last stage hands over to nobody."),
            (100 * hops / cycles, "the longer way comes between every two stages, and not just once."),
            (handovers * hops / cycles, "that is a fraction. Give it as a percentage."),
            (100 * handovers * hops / (cycles + handovers * hops), "divide by the time before the change."),
        ],
    )


if __name__ == "__main__":
    teach()
