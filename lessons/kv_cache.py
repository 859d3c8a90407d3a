"""The KV cache fills the wafer"""

import math

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, predict, say, show

CHANGE = Change("context", range(2048, 32769), "32k", "give each user a longer conversation. How many are left?")
MODEL = "llama-3.1-8b"


def wafer_bytes() -> int:
    """Return the SRAM of all cores, less their code."""
    wafer = ws.map_model("toy").settings
    return math.prod(wafer.mesh) * (wafer.sram_bytes - wafer.code_reserve_bytes)


def most_users(context: int, too_many: int) -> int:
    """Ask the mapper for too many users, and read the largest batch that fits from its remedies."""
    try:
        ws.map_model(MODEL, context=context, batch=too_many, objective="cores")
    except ws.DoesNotFit as error:
        return next(int(each.args[1]) for each in error.result.failure.remedies if each.args[0] == "--batch")
    return too_many


def teach(context: int = 8192) -> None:
    model, room = ws.inspect(MODEL, context=context), wafer_bytes()
    say(f"""{MODEL}'s weights take {model.weight_bytes / 1e9:.1f} GB of the {room / 1e9:.1f} GB that a wafer has for
        data. But attention also keeps two vectors, a key and a value, for every earlier token, in each of
        {model.layers} layers, and each user has their own. This is the KV cache. The users who are served together are
        the batch.""")
    guess = predict(f"how many users fit, with {context:,} tokens each?", "users")

    bound = (room - model.weight_bytes) // model.kv_bytes
    most = most_users(context, bound + 1)
    runs = {users: ws.map_model(MODEL, context=context, batch=users).sram for users in sorted({1, most})}

    guess.reveal(most)
    rows = {
        f"batch {users}": (s.weight_bytes / 1e9, s.cache_bytes / 1e9, (room - s.weight_bytes - s.cache_bytes) / 1e9)
        for users, s in runs.items()
    }
    bars("The wafer's SRAM as mapped, in GB", rows, ["weights", "KV cache", "the rest"])
    show(
        f"KV cache a user = {model.kv_bytes_per_token:,} B × {context:,} tokens = {model.kv_bytes / 1e9:.3g} GB",
        "users <= (SRAM - weights) / KV cache a user",
        f"({room / 1e9:.1f} - {model.weight_bytes / 1e9:.1f}) / {model.kv_bytes / 1e9:.3g}, so at most {bound} users",
    )
    say(f"""The mapper, which lays the model out on the cores, must also round tiles up to whole values and keep
        buffers for work in progress. It finds room for {most}. The limit is capacity, and
        the KV cache is {runs[most].cache_bytes / room:.0%} of it. To see it overflow, and the remedies:""")
    show(f"waferscale map {MODEL} --context {context} --batch {bound + 1}")


def exercise() -> Exercise:
    model, room, wafers = ws.inspect("llama-3.1-70b", context=2048), wafer_bytes(), 4
    spare = wafers * room - model.weight_bytes
    bound = spare // model.kv_bytes

    def count(users: float) -> str | None:
        if not users.is_integer():
            return "part of a user is no use. Round down."
        if users > bound:
            return f"{users:,.0f} users need {users * model.kv_bytes / 1e9:,.2f} GB, and the weights leave less."
        return "so many fit, but by bytes there is room for more." if 0 <= users < bound else None

    return Exercise(
        f"""{model.model} has {model.weight_bytes / 1e9:.2f} GB of weights, and caches {model.kv_bytes_per_token:,} B a
        token. By bytes alone, at most how many users with {model.context:,} tokens each can fit on {wafers} wafers of
        {room / 1e9:.2f} GB? A GB is 10⁹ bytes.""",
        answer=bound,
        unit="users",
        hint="The weights are stored once, over all the wafers.",
        working=f"""The weights leave {spare / 1e9:.2f} GB, and a user takes {model.kv_bytes / 1e9:.3f} GB. That is an
        upper bound, as the mapper must also round tiles up and keep buffers. To see how many it finds room for, run
        `waferscale map {model.model} --wafers {wafers} --context {model.context} --batch {bound}`.""",
        mistakes=[
            (wafers * room // model.kv_bytes, "the weights need their room first."),
            (spare // model.kv_bytes_per_token, f"that counts tokens, and each user has {model.context:,} of them."),
            (spare / 1e9 * 2**30 // model.kv_bytes, "a GB is 10⁹ bytes here, and not 2³⁰."),
        ],
        objection=count,
    )


if __name__ == "__main__":
    teach()
