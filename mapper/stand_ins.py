"""The stand-ins that release 0.1.0 mapped in place of MLA, the indexer, Gated DeltaNet and Mamba-2.

Its saved mappings have rectangles that were sized for these, and may split them in sixty-fourths.
"""

from dataclasses import fields, replace
from typing import Any

from waferscale.models.ops import Indexer, LatentAttention, Mixer, Op, Recurrent, Tensor
from waferscale.models.spec import ModelSpec

REPLACED = (LatentAttention, Indexer, Recurrent)


def with_stand_ins(spec: ModelSpec) -> ModelSpec:
    """Give the model as 0.1.0 mapped it: with the same sizes, approximate timing, and no way to execute it."""
    kinds = dict.fromkeys(op.kind for op in spec.ops if isinstance(op, REPLACED))
    if not kinds:
        return spec
    note = (
        f"This mapping was made for stand-ins, so sizes are exact but timing is approximate for: {', '.join(kinds)}. "
        "Map the model again to use the real operators."
    )
    return replace(spec, ops=tuple(map(_stand_in, spec.ops)), executable=False, notes=(*spec.notes, note))


def _stand_in(op: Op) -> Op:
    match op:
        case LatentAttention():
            queries, latent = ["q_nope", "q_rope"], ["kv_down", "k_rope"]
            return _mixer(
                op,
                [["q_down"] if op.query_rank else queries, latent],
                [queries, ["k_up", "v_up"]] if op.query_rank else [["k_up", "v_up"]],
                heads=op.heads,
                value_features=op.latent,
                most_attended=op.top_k,
            )
        case Indexer():
            return _mixer(op, [["k"], ["head_weights"]], [["q"]], heads=op.heads)
        case Recurrent():
            inward = [[*"qkv"], ["z"], ["b"], ["a"]] if op.delta_rule else [[*"zvkqa"]]
            conv = op.conv_state_elements()
            return _mixer(op, inward, [], recurrent_elements=op.state_elements() - conv, conv_elements=conv)
    return op


def _mixer(op: Op, inward: list[list[str]], between: list[list[str]], **facts: Any) -> Mixer:
    """Each list of roles is one matrix of the stand-in, under the first role's name and in its storage type."""
    matrices = {each.role: each for each in op.matrices()}

    def fused(roles: list[str]) -> Tensor:
        return Tensor(roles[0], (sum(matrices[role].shape[0] for role in roles), matrices[roles[0]].shape[1]))

    common = {each.name: getattr(op, each.name) for each in fields(Op)}
    common |= {"writes": "x", "adds": True, "extras": (Tensor("vectors", (sum(t.size for t in op.vectors()),)),)}
    return Mixer(
        inward=tuple(map(fused, inward)),
        between=tuple(map(fused, between)),
        outward=matrices.get("out"),
        cache_features=op.kv_elements(1),
        fp8_token_bytes=op.kv_bytes(1, 1),
        **common,
        **facts,
    )
