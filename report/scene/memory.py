"""The memory map of every core. A stage's cores share it, and differ only in their slices of each tensor."""

from dataclasses import dataclass

from waferscale.api.describe import contents, index_runs
from waferscale.wafer.ir.memory import Axis, Buffer, Even, Load, Sharding
from waferscale.wafer.ir.program import Program, Region


@dataclass(frozen=True)
class Table:
    """A text for each core along one of a stage's axes."""

    axis: Axis
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Slices:
    """`parts` pairs each tensor with the cut of its rows, and `inputs` cuts the columns. Cuts index `Memory.cuts`."""

    prefix: str
    parts: tuple[tuple[str, int], ...]
    inputs: int | None


@dataclass(frozen=True)
class Block:
    name: str
    use: str
    address: int
    bytes: int
    dtype: str
    holds: str | int | Slices
    """The same words on every core, an index into `Memory.cuts`, or slices of tensors."""


@dataclass(frozen=True)
class StageMemory:
    transposed: bool
    blocks: tuple[Block, ...]
    free_bytes: int


@dataclass(frozen=True)
class Memory:
    stages: tuple[StageMemory, ...]
    cuts: tuple[Even | Table, ...]


def memory_maps(program: Program) -> Memory:
    """What `describe.core_map` says of one core, for all of them."""
    cuts: dict[Even | Table, int] = {}
    numbers: dict[tuple[Sharding, int], int] = {}
    loads = {load.tile.values: load for load in program.loads}

    def number(cut: Sharding, region: Region) -> int:
        """An even cut is three numbers. Any other is spelt out for each core of a line, once for all the layers."""
        cores = region.columns if cut.axis == "x" else region.rows
        if (cut, cores) not in numbers:
            entry = cut if isinstance(cut, Even) else Table(cut.axis, tuple(map(index_runs, cut.indices(cores))))
            numbers[cut, cores] = cuts.setdefault(entry, len(cuts))
        return numbers[cut, cores]

    def slices(load: Load, region: Region) -> Slices:
        prefix = f"experts {load.experts.start}:{load.experts.stop} of " if load.experts else ""
        parts = tuple((name.rsplit(".", 1)[-1], number(cut, region)) for name, cut in load.parts)
        return Slices(prefix, parts, number(load.inputs, region) if load.inputs else None)

    def holds(buffer: Buffer, region: Region) -> str | int | Slices:
        if buffer in loads:
            return slices(loads[buffer], region)
        if (first := contents(buffer, region, 0)) == contents(buffer, region, region.rows - 1):
            return first
        by_row = Table("y", tuple(contents(buffer, region, row) for row in range(region.rows)))
        return cuts.setdefault(by_row, len(cuts))

    code = Block("code", "code", 0, program.hardware.code_reserve_bytes, "", "kept for kernels and routes")
    stages = []
    for stage in program.stages:
        blocks = [
            Block(buffer.name, buffer.use, address, buffer.bytes, buffer.dtype, holds(buffer, stage.region))
            for buffer, address in sorted(stage.addresses.items(), key=lambda item: item[1])
        ]
        stages.append(StageMemory(stage.region.transposed, (code, *blocks), program.hardware.sram_bytes - stage.end))
    return Memory(tuple(stages), tuple(cuts))
