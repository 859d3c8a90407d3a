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


def teach(context: int = 8192) -> None:
    model, room = ws.inspect(MODEL, context=context), wafer_bytes()
    say(f"""{MODEL}'s weights take {model.weight_bytes / 1e9:.1f} GB of the {room / 1e9:.1f} GB that a wafer has for
        data. But attention also keeps a key and a value for every earlier token, in each of {model.layers} layers, and
        each user has their own. This is the KV cache.""")
    guess = predict(f"how many users fit, with {context:,} tokens each?", "users")

    most = ws.plan(MODEL, context=context).most_users
    runs = {users: ws.map_model(MODEL, context=context, batch=users).sram for users in sorted({1, -(-most // 2), most})}

    guess.reveal(most)
    rows = {
        f"batch {users}": (s.weight_bytes / 1e9, s.cache_bytes / 1e9, (room - s.weight_bytes - s.cache_bytes) / 1e9)
        for users, s in runs.items()
    }
    bars("The wafer's SRAM as mapped, in GB", rows, ["weights", "KV cache", "buffers and free"])
    bound = (room - model.weight_bytes) // model.kv_bytes
    show(
        f"KV cache a user = {model.kv_bytes_per_token:,} B × {context:,} tokens = {model.kv_bytes / 1e9:.3g} GB",
        "users <= (SRAM - weights) / KV cache a user",
        f"({room / 1e9:.1f} - {model.weight_bytes / 1e9:.1f}) / {model.kv_bytes / 1e9:.3g}, so at most {bound} users",
    )
    say(f"""The mapper, which must also pad tiles and keep buffers, finds room for {most}. The limit is capacity, and
        the KV cache is {runs[most].cache_bytes / room:.0%} of it. To see it overflow, and the remedies:""")
    show(f"waferscale map {MODEL} --context {context} --batch {bound + 1}")


def exercise() -> Exercise:
    model, room, wafers = ws.inspect("llama-3.1-70b", context=2048), wafer_bytes(), 4
    spare = wafers * room - model.weight_bytes
    return Exercise(
        f"""{model.model} has {model.weight_bytes / 1e9:.2f} GB of weights, and caches {model.kv_bytes_per_token:,} B a
        token. By bytes alone, how many users with {model.context:,} tokens each fit on {wafers} wafers of
        {room / 1e9:.2f} GB?""",
        answer=spare // model.kv_bytes,
        unit="users",
        hint="the weights are stored once, over all the wafers. A GB is 10⁹ bytes.",
        working=f"The weights leave {spare / 1e9:.2f} GB, and a user takes {model.kv_bytes / 1e9:.3f} GB.",
        tolerance=0.04,
    )


if __name__ == "__main__":
    teach()
