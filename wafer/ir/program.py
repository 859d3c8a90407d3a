"""The Program: one pass of some tokens through the mesh, as a flat list of steps.

Each step covers a stage's whole rectangle or its roots, so a Program's size follows the operators and never the cores.
The executor, the traffic and cycle analyses and the wavelet simulator all read this one description.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import root
from waferscale.wafer.ir.memory import Axis, Buffer, Load, Size, Use, cdiv
from waferscale.wafer.ir.operations import Matmul, Operation, Routing

Trace = Mapping[str, int]
"""The hits of each `Routing.key` in one executed pass."""
Combine = Literal["sum", "max", "topk"]


@dataclass(frozen=True)
class Region:
    """A rectangle of cores on one wafer. Its rows run along the mesh's X, or along its Y when `transposed`."""

    wafer: int
    x: int
    y: int
    width: int
    height: int
    transposed: bool = False

    @property
    def rows(self) -> int:
        return self.width if self.transposed else self.height

    @property
    def columns(self) -> int:
        return self.height if self.transposed else self.width

    @property
    def cores(self) -> int:
        return self.width * self.height

    def along_mesh_x(self, axis: Axis) -> bool:
        """Whether the stage's lines along this axis run along the mesh's X."""
        return (axis == "x") != self.transposed

    def on_mesh(self, row: Size, column: Size) -> tuple[Size, Size]:
        """The mesh's (x, y) of a core."""
        return (self.x + row, self.y + column) if self.transposed else (self.x + column, self.y + row)

    def local(self, x: Size, y: Size) -> tuple[Size, Size]:
        """The (row, column) of the core at the mesh's (x, y)."""
        return (x - self.x, y - self.y) if self.transposed else (y - self.y, x - self.x)

    def holds(self, wafer: int, x: int, y: int) -> bool:
        return wafer == self.wafer and 0 <= x - self.x < self.width and 0 <= y - self.y < self.height


@dataclass(frozen=True)
class Stage:
    """A region and the address of each buffer on its cores. Buffers that are never live together may overlap.

    Weights and cache have the same names and addresses in every Program of one mapping; nothing else outlives a pass.
    """

    name: str
    region: Region
    addresses: Mapping[Buffer, int]

    @property
    def end(self) -> int:
        """The first address past every buffer."""
        return int(max(address + buffer.bytes for buffer, address in self.addresses.items()))

    def bytes_of(self, use: Use) -> int:
        """What one core gives to a use; for buffers that is their peak, as they take turns."""
        spans = [(address, address + b.bytes) for b, address in self.addresses.items() if b.use == use]
        if use == "buffers" and spans:
            return int(max(stop for _, stop in spans) - min(start for start, _ in spans))
        return int(sum(stop - start for start, stop in spans))


@dataclass(frozen=True, slots=True)
class Origin:
    """The operator that a step comes from: `layers.3.attention`, "attention", layer 3."""

    name: str
    operator: str
    layer: int | None = None
    approximate: bool = False


@dataclass(frozen=True, slots=True)
class Group:
    """Each line of cores along `axis` is cut, from its start, into `runs` runs of `cores`; cores past them sit out."""

    axis: Axis
    cores: Size
    runs: Size = 1

    @property
    def roots(self) -> range:
        """Where on each line the runs meet."""
        return range(root(self.cores), (self.runs - 1) * self.cores + root(self.cores) + 1, self.cores)


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    kind: ClassVar[str]
    origin: Origin
    stage: int
    routing: Routing | None = None
    """Skip the step when no token chose an expert of these."""
    per_hit: bool = False
    """The step covers one row of its buffer for each hit, instead of every token slot."""
    times: Size = 1
    """Only approximate operators repeat a step."""
    roots_of: Group | None = None
    """Only the roots of these lines, where reductions end, take part: they compute, talk to each other, or send."""

    def reads(self) -> tuple[Buffer, ...]:
        return ()

    def writes(self) -> tuple[Buffer, ...]:
        return ()

    def extent(self, slots: Size, trace: Trace | None) -> tuple[Size, Size]:
        """How often the step runs and over how many rows: as traced, or else expected under balanced routing."""
        if self.routing is None:
            return self.times, slots
        hits: float
        if trace is None:
            chance, hits = self.routing.balanced()
        else:
            hits = trace[self.routing.key]
            chance = min(hits, 1)
        return self.times * chance, hits if self.per_hit else slots


@dataclass(frozen=True, slots=True, kw_only=True)
class Compute(Step):
    """Each core runs a kernel on its own buffers."""

    kind = "compute"
    operation: Operation

    def reads(self) -> tuple[Buffer, ...]:
        return self.operation.reads()

    def writes(self) -> tuple[Buffer, ...]:
        return (self.operation.writes(),)


@dataclass(frozen=True, slots=True, kw_only=True)
class Collective(Step):
    """Each message is the first `width` elements of all the buffer's rows."""

    buffer: Buffer
    group: Group

    @property
    def width(self) -> Size:
        return self.buffer.width

    def reads(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Reduce(Collective):
    """In the order of `collectives.sends`, each receiver combines what arrives with its own values, and rounds them.

    The root's buffer ends with the result. What the other cores' buffers then hold is undefined.
    """

    kind = "reduce"
    combine: Combine = "sum"
    algorithm: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Multicast(Collective):
    """The root's buffer goes to every other core of its run, as one message that the routers copy."""

    kind = "multicast"
    front: Size | None = None
    """Send only so many elements of each row."""

    @property
    def width(self) -> Size:
        return self.buffer.width if self.front is None else self.front


@dataclass(frozen=True, slots=True, kw_only=True)
class DistributedGemm(Step):
    """A matrix product on spread tokens, with the weights or the cache in place: rounds of compute and shift.

    The operation's source is spread along one axis and its target along the other, in `runs` independent runs along
    "x". In each round every core runs the operation on one block of tokens, adding to the block's partial sums.
    `wafer.rings` says how the blocks travel. They do so in `moving_source` and `moving_target`, each with room for a
    core's share and one more block, to receive while it computes. On cores past the last run the target becomes zero.
    """

    kind = "shift"
    operation: Matmul
    algorithm: Literal["meshgemm", "cannon", "summa"]
    moving_source: Buffer
    moving_target: Buffer
    runs: int = 1

    def reads(self) -> tuple[Buffer, ...]:
        return self.operation.reads()

    def writes(self) -> tuple[Buffer, ...]:
        return self.operation.target, self.moving_source, self.moving_target


@dataclass(frozen=True, slots=True, kw_only=True)
class KVScatter(Step):
    """Bring spread keys and values to the rows that cache them.

    For each token i of the pass, the core that holds it multicasts source[its slot, offset:] along its whole column, as
    one message, and the row that owns the token's position keeps it in target[i // rows].
    """

    kind = "multicast"
    source: Buffer
    offset: int
    target: Buffer

    def reads(self) -> tuple[Buffer, ...]:
        return (self.source,)

    def writes(self) -> tuple[Buffer, ...]:
        return (self.target,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Transfer(Step):
    """Hand an activation to a later stage, perhaps on another wafer, in the messages that `wafer.transfers` lists.

    It is a vector of `features`, cut evenly over each stage's rows, or with `features` None a record that every core
    holds whole. `diagonal` picks among the cores that hold copies: those that face each other, or a diagonal of them.
    """

    kind = "transfer"
    source: Buffer
    target: Buffer
    features: int | None
    diagonal: bool = False
    follows: bool = False
    """It streams right behind the previous activation, on the same routes."""

    @property
    def shape(self) -> tuple[object, ...]:
        """All that its messages depend on, besides the two regions and the tokens."""
        source = self.source
        return (
            self.features,
            self.diagonal,
            self.roots_of,
            source.bits,
            source.width,
            source.token_sharding,
            self.target.token_sharding,
        )

    def reads(self) -> tuple[Buffer, ...]:
        return (self.source,)

    def writes(self) -> tuple[Buffer, ...]:
        return (self.target,)


@dataclass(frozen=True, slots=True, kw_only=True)
class HostWrite(Step):
    """The host gives the root core of each row the ids of that row's token slots: tokens, or positions + `offset`."""

    kind = "host"
    target: Buffer
    what: Literal["tokens", "positions"]
    offset: int = 0

    def writes(self) -> tuple[Buffer, ...]:
        return (self.target,)


@dataclass(frozen=True, slots=True, kw_only=True)
class HostRead(Step):
    """The host reads row 0: the chosen token from a record or, when asked, the logits from `start` up to `stop`."""

    kind = "host"
    source: Buffer
    what: Literal["token", "logits"]
    start: int = 0
    stop: int = 0

    def reads(self) -> tuple[Buffer, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Program:
    """A pass of `tokens` tokens: one from each of several sequences (decode), or consecutive ones of one (prefill).

    Attention covers the cache slots that `span` positions fill, so every position of the pass is below `span`.
    """

    hardware: Hardware
    stages: tuple[Stage, ...]
    loads: tuple[Load, ...]
    steps: tuple[Step, ...]
    tokens: int
    span: int


def wavelets(elements: Size, bits: int, hardware: Hardware) -> Size:
    """A message is rounded up to whole wavelets."""
    return cdiv(elements * bits, 8 * hardware.wavelet_bytes)
