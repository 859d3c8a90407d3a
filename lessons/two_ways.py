"""Two ways to be fast: small batches on GPUs, or a small model in SRAM"""

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, explained, predict, say, show

CHANGE = Change("users", range(1, 33), 8, "share the wafer among more users. What does each one lose, and save?")
LARGE, SMALL = "llama-3.1-70b", "llama-3.1-8b"
GPUS, CROWD = 4, 128


def on_gpus(model: str, users: int) -> ws.Plan:
    return ws.plan(model, hw="h100", devices=GPUS, batch=users)


def teach(users: int = 1) -> None:
    crowded, alone = on_gpus(LARGE, CROWD), on_gpus(LARGE, 1)
    say(f"""{GPUS} H100 GPUs serve {LARGE} to {CROWD} users, at {crowded.tokens_per_s:,.0f} tokens a second each. A
        GPU's weights lie in DRAM beside it, and every step reads them all, once for the whole batch. The first way to
        be faster is to have fewer users.""")
    guess = predict("how many times faster is a user who has the GPUs alone?", "times")

    guess.reveal(alone.tokens_per_s / crowded.tokens_per_s)
    reading = next(formula for formula in alone.formulas if formula.name == "weight_read")
    bandwidth, efficiency = reading.inputs["bandwidth"], reading.inputs["efficiency"]
    show(
        "reading the weights = a GPU's share / (its bandwidth × efficiency)",
        f"                    = {reading.value * bandwidth * efficiency / 1e9:.1f} GB / ({bandwidth / 1e9:,.0f} GB/s × "
        f"{efficiency:.2f}) = {reading.result}",
    )
    say(f"""That read is {1000 * reading.value / alone.ms_per_token:.0%} of a lone user's {alone.ms_per_token:.1f} ms a
        token, and no batch is small enough to avoid it: the limit is {alone.limit}. The second way is to leave the
        weights in SRAM, beside the arithmetic. One wafer cannot hold {LARGE} in 16 bits, so it gets {SMALL}.""")

    small, wafer = on_gpus(SMALL, users), ws.plan(SMALL, hw="wse3", batch=users)

    plans = {f"{p.model}, {p.devices} {p.hardware}, batch {p.users}": p for p in (crowded, alone, small, wafer)}
    costs = {name: plan.usd_per_million_tokens or 0 for name, plan in plans.items()}
    bars("Modelled tokens a second, for each user", {name: plan.tokens_per_s for name, plan in plans.items()})
    bars("Modelled dollars a million tokens, at assumed prices", costs)
    say(f"""The smaller model alone is worth {small.tokens_per_s / on_gpus(LARGE, users).tokens_per_s:.1f} times the
        speed, and the wafer {wafer.tokens_per_s / small.tokens_per_s:.1f} times more. Its limit is
        {explained(wafer.limit)}. The first way pays in money, as fewer users share the bill. The second pays in the
        model's size, and these figures do not measure what that does to its answers. For every trade of speed against
        cost:""")
    show(f"waferscale compare {LARGE} {SMALL}")


def exercise() -> Exercise:
    plan = on_gpus(LARGE, 8)
    assert plan.usd_per_hour
    usd, speed = round(plan.usd_per_hour, 2), round(plan.total_tokens_per_s / plan.users, 1)
    hourly = plan.users * speed * 3600
    cost = usd / hourly * 1e6
    return Exercise(
        f"""The same {GPUS} GPUs cost ${usd:.2f} an hour in all, and give each of {plan.users} users {speed} tokens a
        second, waits included. How many dollars do a million tokens cost?""",
        answer=cost,
        unit="dollars",
        hint="How many tokens do all the users get in an hour?",
        working=f"Together they get {plan.users * speed:,.0f} tokens a second, or {hourly / 1e6:.2f} million an hour.",
        tolerance=0.02,
        mistakes=[
            (cost * plan.users, f"all {plan.users} users get tokens at once, and share the bill."),
            (cost * GPUS, "the price is already that of all the GPUs."),
            (cost * 60, "an hour has 3,600 seconds."),
            (cost * 3600, "the price is for an hour, and the speed for a second."),
        ],
    )


if __name__ == "__main__":
    teach()
