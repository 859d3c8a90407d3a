"""What does a message cost?"""

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, predict, say, show

CHANGE = Change("wavelets", range(1, 8193), 4000, "make the message long. How much does distance matter then?")
NEAR, FAR = 1, 60


def send(hops: int, wavelets: int) -> int:
    """Return the cycles until a message has arrived, simulated wavelet by wavelet on an empty row of cores."""
    return ws.simulate_messages([((0, 0), (hops, 0))], wavelets, mesh=(hops + 1, 1)).simulated_cycles


def teach(wavelets: int = 100) -> None:
    hw = ws.simulate_messages([((0, 0), (1, 0))]).hardware
    say(f"""Cores talk in wavelets of {hw.wavelet_bytes} bytes. A link carries one wavelet a cycle, a hop to the next
        router takes {hw.hop_cycles} cycle, and the ramp between a core and its router takes {hw.ramp_cycles}.
        Simulated, one wavelet reaches a neighbour in {send(NEAR, 1)} cycles.""")
    guess = predict(f"how many cycles do {wavelets:,} wavelets take to go {FAR} hops?", "cycles")

    cycles = send(FAR, wavelets)

    guess.reveal(cycles)
    rows = {}
    for length in (1, wavelets):
        for hops in (NEAR, FAR):
            way = send(hops, 1)
            rows[f"length {length:,}, distance {hops}"] = way, send(hops, length) - way
    bars("Simulated cycles", rows, ["the first wavelet's way", "the rest, behind it"])
    show(
        "cycles = hops × hop + 2 × ramp + wavelets",
        f"       = {FAR} × {hw.hop_cycles} + 2 × {hw.ramp_cycles} + {wavelets:,} = "
        f"{FAR * hw.hop_cycles + 2 * hw.ramp_cycles + wavelets:,}",
    )
    way = FAR * hw.hop_cycles + 2 * hw.ramp_cycles
    say(f"""Distance and length add; they do not multiply, because each router passes a wavelet on without waiting for
        the next. Over {FAR} hops they weigh the same at {way} wavelets, so the limit for this message is
        {"bandwidth: its length" if wavelets > way else "latency: its distance"}.""")


def exercise() -> Exercise:
    values, hops = ws.inspect("llama-3.1-8b").hidden, 750
    return Exercise(
        f"""Between two layers, a token of llama-3.1-8b is {values:,} values. In 16 bits each, how many cycles do they
        take to cross a wafer, {hops} hops?""",
        answer=send(hops, values // 2),
        unit="cycles",
        hint="how many values does one wavelet hold?",
        working=f"Two values share a wavelet, so {values // 2:,} wavelets go over {hops} hops and two ramps.",
        tolerance=0.005,
    )


if __name__ == "__main__":
    teach()
