"""What a student's mesh program holds, and what running it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.api.describe import core_map
from waferscale.api.mapping import read_core
from waferscale.api.records import OnMesh
from waferscale.api.results import CoreMap, StageSummary, StepSummary, TrafficSummary
from waferscale.common.errors import InputError
from waferscale.wafer.analysis.traffic import Passes
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.memory import Axis, Buffer

Core: TypeAlias = tuple[int, int]
Floats: TypeAlias = NDArray[np.float32]
Mask: TypeAlias = NDArray[np.bool_]

DIMENSION = {"y": 0, "x": 1}
"""Where each axis of the mesh is in an array of cores."""


@dataclass(frozen=True, eq=False)
class MeshMatrix:
    """A matrix with a tile on every core. Its columns are cut along `along`, and its rows along the other axis."""

    name: str
    shape: tuple[int, int]
    along: Axis
    _buffer: Buffer = field(repr=False)


@dataclass(frozen=True, eq=False)
class Vector:
    """Room on every core for its piece of a vector that is cut along `along`, or with None for all of it."""

    name: str
    length: int
    along: Axis | None
    _buffer: Buffer = field(repr=False)


@dataclass(frozen=True)
class Holders:
    """The cores, as [y, x], on which a vector has been written. Along `partial` they hold terms of a sum."""

    cores: Mask
    partial: Axis | None = None

    def check_summed(self, vector: Vector, then: str) -> None:
        if self.partial:
            raise InputError(
                f"Each core holds only a partial sum of {vector.name}. "
                f"Before you {then}, add them up: mesh.reduce({vector.name}, along={self.partial!r})."
            )


@dataclass(frozen=True, kw_only=True)
class MeshResult(OnMesh):
    """Values and traffic are executed. Cycles are modelled."""

    _VIEW = "mesh"

    hardware: str
    mesh: tuple[int, int]
    sram_bytes: int
    code_reserve_bytes: int
    stages: tuple[StageSummary, ...]
    """There is one stage, which covers the mesh."""
    traffic: TrafficSummary
    cycles: float
    by_cause: dict[str, float]
    limit: str
    """This names the largest cause of the cycles."""
    program: tuple[StepSummary, ...]
    _hardware: Hardware = field(repr=False, compare=False)
    _passes: tuple[Passes, ...] = field(repr=False, compare=False)
    _vectors: Mapping[Vector, tuple[Holders, Floats]] = field(repr=False, compare=False)

    def read(self, vector: Vector, core: Core | None = None) -> Floats:
        """Read a vector as the program left it: all of it, or one core's piece with its padding, even a partial sum."""
        if not isinstance(vector, Vector) or vector not in self._vectors:
            raise InputError("read takes a vector that this mesh had when it ran.")
        holders, values = self._vectors[vector]
        if core is not None:
            x, y = on_mesh(core, self._hardware)
            if not holders.cores[y, x]:
                raise InputError(f"Core {x},{y} does not hold {vector.name}. {who_holds(holders.cores)}")
            return np.array(values[y, x])
        holders.check_summed(vector, "read it")
        if not holders.cores.any():
            raise InputError(f"Nothing has written {vector.name}: give it values with mesh.put.")
        held = values[holders.cores]
        if vector.along:
            place = np.nonzero(holders.cores)[DIMENSION[vector.along]]
            return np.array(held[np.unique(place, return_index=True)[1]].ravel()[: vector.length])
        if not np.array_equal(held, np.broadcast_to(held[0], held.shape), equal_nan=True):
            raise InputError(f"The cores hold different values of {vector.name}. Choose one with core=(x, y).")
        return np.array(held[0])

    def memory(self, core: Core = (0, 0)) -> CoreMap:
        """List what lies at each address of one core."""
        return core_map(self._passes[0].program, 0, *on_mesh(core, self._hardware))


def on_mesh(core: Core, hardware: Hardware) -> Core:
    place = read_core(str(core), hardware, "Core")
    if place is None or place[0]:
        raise InputError("A core of a Mesh is (x, y).")
    return place[1:]


def first(cores: Mask) -> str:
    y, x = np.argwhere(cores)[0]
    return f"{x},{y}"


def who_holds(cores: Mask) -> str:
    count = int(cores.sum())
    if count < 2:
        return f"Only core {first(cores)} does." if count else "No core does yet: give it values with mesh.put."
    return f"{count:,} of the {cores.size:,} cores do, such as {first(cores)}."
