"""The handles to a mesh program's data, and the record of which cores hold each."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.common.units import parse_core
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.memory import Axis, Buffer

Core: TypeAlias = tuple[int, int]
Floats: TypeAlias = NDArray[np.float32]
Mask: TypeAlias = NDArray[np.bool_]

DIMENSION = {"y": 0, "x": 1}
"""Where each axis of the mesh is in an array of cores."""
OTHER: dict[Axis, Axis] = {"x": "y", "y": "x"}


@dataclass(frozen=True, eq=False)
class MeshMatrix:
    """A matrix with a tile on every core. Its columns are sharded along `along`, and its rows along the other axis."""

    name: str
    shape: tuple[int, int]
    along: Axis
    _buffer: Buffer = field(repr=False)


@dataclass(frozen=True, eq=False)
class Vector:
    """Room on every core for its shard of a vector that is sharded along `along`, or with None for all of it."""

    name: str
    length: int
    along: Axis | None
    _buffer: Buffer = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """Give the shape of what one core holds."""
        return (self._buffer.width,)

    @property
    def layout(self) -> str:
        where = f"cut along {self.along}" if self.along else "whole on a core"
        return f"{self.name} has {self.length:,} values, {where}"


@dataclass(frozen=True, eq=False)
class MeshArray:
    """An fp32 array of this `shape` on every core. `whole` is the shape of the values that were scattered into it."""

    name: str
    shape: tuple[int, ...]
    whole: tuple[int, ...] | None
    _buffer: Buffer = field(repr=False)

    @property
    def along(self) -> None:
        """An array is each core's own, so a collective may run along either axis."""

    @property
    def layout(self) -> str:
        return f"{self.name} has the shape {self.shape} on a core"


Data: TypeAlias = Vector | MeshArray


@dataclass(frozen=True)
class Holders:
    """The cores, as [y, x], on which some data has been written. Along `partial` they hold terms of a sum."""

    cores: Mask
    partial: Axis | None = None

    def check_summed(self, data: Data, then: str) -> None:
        if self.partial:
            raise InputError(
                f"Each core holds only a partial sum of {data.name}. "
                f"Before you {then}, add them up: mesh.reduce({data.name}, along={self.partial!r})."
            )

    def check_everywhere(self, data: Data) -> None:
        if not self.cores.all():
            axis = "y" if self.cores.any(axis=DIMENSION["y"]).all() else "x"
            raise InputError(
                f"Core {first(~self.cores)} would read {data.name} before anything writes it there. "
                f"Send it first: mesh.multicast({data.name}, along={OTHER[data.along] if data.along else axis!r})."
            )


def on_mesh(core: Core, hardware: Hardware) -> Core:
    x, y = parse_core(",".join(map(str, core)) if isinstance(core, tuple | list) else str(core), "Core")
    if x >= hardware.width or y >= hardware.height:
        raise InputError(f"Core {x},{y} is off the {hardware.width}x{hardware.height} mesh, whose first core is 0,0.")
    return x, y


def first(cores: Mask) -> str:
    y, x = np.argwhere(cores)[0]
    return f"{x},{y}"


def who_holds(cores: Mask) -> str:
    count = int(cores.sum())
    if count < 2:
        return f"Only core {first(cores)} does." if count else "No core does yet: give it values with mesh.put."
    return f"{count:,} of the {cores.size:,} cores do, such as {first(cores)}."
