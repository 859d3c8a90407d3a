"""One token, end to end"""

from collections import Counter

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, floorplans, predict, say, show, table

CHANGE = Change(
    "prompt",
    None,
    "A wafer is a thin disc of silicon, about thirty centimetres across. Most wafers are cut into many",
    "give it a much longer prompt. Which operator takes longer?",
)


def teach(prompt: str = "A wafer is a thin disc of") -> None:
    result = ws.run("toy", prompt, tokens=1, hw="teach", layers_per_stage=1, program=True, verify=True)
    assert result.program and result.verification
    timing, settings = result.timing, result.settings

    say(f"""A real language model of {settings.params:,} weights lies in the SRAM of {result.cores_used} cores, a layer
        to a stage. The host sends a token's id. The cores look it up, take it through every layer, and send back the id
        of the next token: after “{prompt}” comes “{(result.text or "").strip()}”.""")
    floorplans({"The stages": result})
    guess = predict("what percentage of the token's time is arithmetic?", "%")

    guess.reveal(100 * timing.by_cause["compute"] / timing.cycles_per_token)
    say("""This is the first layer's MLP. Each GEMV is lesson 3's pattern: every core multiplies, and a reduction
        brings the sums to the middle of each line, its root. Only the roots work until the next multicast.""")
    mlp = [step for step in result.program if step.operator == "layers.0.mlp"]
    table(["Step", "Cycles", "What the cores do"], [(step.kind, round(step.cycles), step.description) for step in mlp])
    bars("Modelled cycles, by operator", timing.by_operator)
    steps = Counter(step.kind for step in result.program)
    show(
        "tokens a second = clock / cycles a token",
        f"                = {settings.clock_hz:,.0f} / {timing.cycles_per_token:,.0f} = {timing.tokens_per_s:,.0f}",
    )
    say(f"""The token took {steps["compute"]} computing steps, {steps["reduce"]} reduces and {steps["multicast"]}
        multicasts, one after another. As executed, they sent {result.traffic.bytes:,} B, and the logits are within
        {result.verification.max_logit_error:.1g} of NumPy's. No weight moved. The limit is {timing.limit}.""")


def exercise() -> Exercise:
    result = ws.map_model("toy", hw="teach", layers_per_stage=1)
    busy, clock = [stage.busy_cycles for stage in result.stages], result.settings.clock_hz
    stages = " / ".join(f"{cycles:,.0f}" for cycles in busy)
    return Exercise(
        f"""While one stage works on your token, the others are idle, and could serve other users. With a full KV cache
        the stages take {stages} cycles, at {clock / 1e6:,.0f} MHz. With enough users, how many tokens a second come
        out?""",
        answer=result.timing.pipeline_tokens_per_s,
        unit="tokens a second",
        hint="a pipeline moves at the pace of one of its stages.",
        working=f"The slowest stage finishes a token every {max(busy):,.0f} cycles: {clock:,.0f} / {max(busy):,.0f}.",
        tolerance=0.02,
    )


if __name__ == "__main__":
    teach()
