"""Why links jam"""

import numpy as np

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, heat, predict, say, show

CHANGE = Change("side", range(6, 25, 2), 16, "double the mesh's side. What can each core send now?")


def teach(side: int = 8) -> None:
    say(f"""Each core of a mesh, {side} by {side}, sends wavelets over the links and routers, the network on chip or
        NoC, to cores picked at random, first along X and then along Y. A core can send one wavelet a cycle, and each
        link can carry one.""")
    guess = predict("how many wavelets a cycle can each core send, from 0 to 1, before the mesh jams?", "a cycle")

    sweep = ws.simulate_pattern("uniform", sweep=True, mesh=(side, side), links=True)

    stable = [load for load in sweep.loads if load.status == "stable"]
    last, jammed = stable[-1], sweep.loads[-1]
    guess.reveal(last.rate)
    latencies = {f"{load.rate:.3f} {load.status:>9}": load.latency_cycles or 0 for load in sweep.loads}
    say("Latency is a wavelet's time from being made to arriving. In a saturated mesh the backlog never stops growing.")
    bars("Simulated latency in cycles, by the rate offered", latencies)
    busy = np.mean(np.asarray(last.link_wavelets), axis=2) / last.cycles
    heat(f"How busy each core's four links are at {last.rate:g}, in %", 100 * busy)
    say("""Cut the mesh down the middle. Half of the cores are on the left, half of what they send must cross, and only
        one link of each row leads across:""")
    show("rate × side² / 2 / 2 <= side", f"rate <= 4 / side = 4 / {side} = {sweep.rate_bound:.3g}")
    say(f"""The limit is what those links can carry, the bisection bandwidth. Queues are short and arrivals are random,
        so the last rate that held was {last.rate / sweep.rate_bound:.0%} of it. Offer {jammed.rate:g} and only
        {jammed.accepted:.2g} arrive: the rest waits, longer and longer. That is why a wafer's programs talk along rows
        and columns, and not at random.""")


def exercise() -> Exercise:
    side = 64
    return Exercise(
        f"What bound does the bisection put on the rate of each core of a {side}x{side} mesh?",
        answer=ws.simulate_pattern("uniform", mesh=(side, side), cycles=1).rate_bound,
        unit="wavelets a cycle",
        hint="The cores grow with the square of the side, and the links across the middle only with the side.",
        working=f"{side**2 // 2:,} cores send half of their wavelets over {side} links, so the rate is 4 / {side}.",
        tolerance=0.05,
        mistakes=[
            (2 / side, "only half of what a core sends is for the other side."),
            (
                1 / side,
                "only the left half's cores use the links that lead right, and for only half of their wavelets.",
            ),
            (8 / side, "the links that lead left are no use to the wavelets that go right."),
            (4 / side**2, f"there is a link across the middle in each of the {side} rows."),
            (4 / 8, f"that is the bound for a side of 8, and this one is {side}."),
        ],
    )


if __name__ == "__main__":
    teach()
