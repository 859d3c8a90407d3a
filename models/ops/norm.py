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
    gain_offset: float = 0.0
    """It is added to the gains, which some families store less one."""
    skip: str | None = None
    """This activation is added to the normalised one, as a skip connection."""
    skip_first: bool = False
    """It is added before the norm instead, as in the original Transformer's post-norm."""
    rescales: bool = False
    """One number from the checkpoint then multiplies the sum."""

    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(role, (self.hidden,)) for role in ("gain", "bias")[: 1 + self.bias])

    def buffers(self) -> tuple[Tensor, ...]:
        return (Tensor("sum_gain", (1,)),) if self.rescales else ()

    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs(), self.skip) if self.skip else super().inputs()

    def multiplied(self) -> tuple[str, ...]:
        return ()

    def launches(self) -> int:
        return 1

    def reference(self, f: Forward) -> Array:
        skip = f.activations[self.skip] if self.skip else 0
        x = f.activations[self.reads] + (skip if self.skip_first else 0)
        y = f.rms_norm("gain", x - x.mean(-1, keepdims=True) if self.centred else x, self.eps, self.gain_offset)
        y = y + (f.read("bias") if self.bias else 0) + (0 if self.skip_first else skip)
        return y * f.read("sum_gain") if self.rescales else y
