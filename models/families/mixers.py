"""Helpers for the tensors of a stand-in operator."""

from waferscale.models.ops import Tensor


def matrices(inputs: int, **outputs: int) -> tuple[Tensor, ...]:
    """Matrices that read one vector, by role. Empty ones are left out."""
    return tuple(Tensor(role, (size, inputs)) for role, size in outputs.items() if size and inputs)


def vectors(**sizes: int) -> tuple[Tensor, ...]:
    return tuple(Tensor(role, (size,)) for role, size in sizes.items() if size)
