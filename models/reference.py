"""The forward pass in plain NumPy and fp32. It knows nothing of meshes, and the emulator is checked against it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.models.ops import Op
from waferscale.models.ops.forward import Array, Forward
from waferscale.models.spec import ModelSpec, Weights


def logits(spec: ModelSpec, weights: Weights, token_ids: Sequence[int]) -> NDArray[np.float32]:
    """Give [tokens, vocab], where row i predicts the token that follows `token_ids[: i + 1]`."""
    if not spec.executable:
        raise InputError(f"{spec.name} ({spec.family}) can be mapped but not executed.")

    def read(op: Op, role: str) -> Array:
        return np.asarray(weights.read(f"{op.owner_of(role)}.{role}"), np.float32)

    activations = {"token": np.asarray(token_ids), "position": np.arange(len(token_ids))}
    for op in (op.for_length(len(token_ids)) for op in spec.ops):
        result = op.reference(Forward(activations, partial(read, op))) * op.multiplier
        activations[op.writes] = activations[op.writes] + result if op.adds else result
    return activations[spec.ops[-1].writes]
