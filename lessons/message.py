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
    say(f"""Each core has a router, with a link to each of its four neighbours. Cores talk in wavelets, packets of
        {hw.wavelet_bytes} bytes, and a link carries one in each cycle of the clock. A hop, from one router to the next,
        takes {hw.hop_cycles} cycle. The ramp, between a core and its own router, takes {hw.ramp_cycles}. Simulated,
        which here means moved cycle by cycle, one wavelet reaches a neighbour in {send(NEAR, 1)} cycles.""")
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
    wavelets = values // 2
    cycles = send(hops, wavelets)
    ramps, packing = cycles - hops - wavelets, "a wavelet has 32 bits. How many values does it hold?"
    return Exercise(
        f"""Between two layers of llama-3.1-8b, the vector for one piece of a word is {values:,} values. In 16 bits
        each, exactly how many cycles do they take to cross a wafer, {hops} hops?""",
        answer=cycles,
        unit="cycles",
        hint="Count the wavelets, and then add the hops and the ramps.",
        working=f"Two values share a wavelet, so {wavelets:,} wavelets go over {hops} hops and two ramps.",
        mistakes=[
            (hops + wavelets, "the wavelets must also get from the core to its router, and at the end back down."),
            (cycles - ramps / 2, "there is a ramp at each end."),
            (hops * wavelets, "distance and length add. A router does not wait for the whole message."),
            (hops * wavelets + ramps, "distance and length add. A router does not wait for the whole message."),
            (wavelets + ramps, "the first wavelet must also cover the distance."),
            *((length + hops + extra, packing) for length in (values, 2 * values) for extra in (0, ramps)),
        ],
    )


if __name__ == "__main__":
    teach()
