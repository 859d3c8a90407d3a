"""Normalisation over the hidden vector."""

from dataclasses import dataclass

from waferscale.models.ops.base import Op, Tensor
from waferscale.models.ops.forward import Array, Forward


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """RMSNorm, or LayerNorm when `centred`."""

    kind: str = "norm"
    reads: str = "x"
    writes: str = "h"
    adds: bool = False
    eps: float
    centred: bool = False
    bias: bool = False

    multiplies_input = False

    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(role, (self.hidden,)) for role in ("gain", "bias")[: 1 + self.bias])

    def launches(self) -> int:
        return 1

    def reference(self, f: Forward) -> Array:
        x = f.activations[self.reads]
        y = f.rms_norm("gain", x - x.mean(-1, keepdims=True) if self.centred else x, self.eps)
        return y + f.read("bias") if self.bias else y
