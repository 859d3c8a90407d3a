"""The step that runs a kernel of the user's own on every core."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Protocol

from waferscale.wafer.ir.cost import Cost
from waferscale.wafer.ir.memory import Buffer
from waferscale.wafer.ir.program import Context, Region
from waferscale.wafer.ir.steps.local import LocalStep

_FLOPS_A_MULTIPLY_ADD = 2


class Operand(NamedTuple):
    """An fp32 buffer, and the shape in which a kernel sees it."""

    buffer: Buffer
    shape: tuple[int, ...]


class Named(Protocol):
    """The executor compiles a kernel. The other readers of a Program need only its name."""

    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class CustomCompute(LocalStep):
    """Each core calls `kernel` with its place and the `arguments`. It may read and write any of the operands."""

    kind = "compute"
    kernel: Named
    arguments: tuple[Operand | float, ...]
    flops: float
    """The work of one core, as its author declared it."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Operand))

    def reads(self) -> tuple[Buffer, ...]:
        return tuple(operand.buffer for operand in self.operands)

    def writes(self) -> tuple[Buffer, ...]:
        return self.reads()

    def cost(self, at: Context) -> Cost:
        """Price it as one vector instruction of fp32 multiply-adds."""
        hardware = at.hardware
        turns = self.flops / _FLOPS_A_MULTIPLY_ADD / hardware.fmac_32
        return Cost(compute=turns * (1 + hardware.loop_cycles), kernel_overhead=hardware.vector_cycles)

    def describe(self, at: Context) -> str:
        return f"{self.kernel.name}, {self.flops:,.0f} FLOPs"

    def fault(self, region: Region) -> str | None:
        for buffer, shape in self.operands:
            if (buffer.dtype, buffer.elements) != ("fp32", prod(shape)):
                return f"takes {buffer.name} for an fp32 array of the shape {shape}, which it is not"
        return None
