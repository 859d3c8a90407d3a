"""The kernels that a core can run, as descriptions: their operands, their meaning and the work that they take.

A kernel sees one core's buffers, that core's row and column, and the sequence and position of each token of the pass.
It covers every token slot of its buffers. It computes in fp32 and rounds to the storage type when it writes.
`wafer.kernels` implements them.
"""

from dataclasses import dataclass
from math import comb
from typing import ClassVar, NamedTuple

from waferscale.wafer.ir.memory import Axis, Buffer, SequenceSharding, Size, Tile, cdiv, least

# Vector instructions that one pass of a function takes: assumptions, as for short polynomial approximations.
_EXP, _RSQRT, _SINCOS = 4, 2, 4
_UNDIVIDED = SequenceSharding()


class Work(NamedTuple):
    """`instructions` vector instructions of `length` elements. Matmuls name the operand that streams from SRAM."""

    instructions: Size
    length: Size
    streams: Buffer | None = None


@dataclass(frozen=True, slots=True)
class Routing:
    """Makes a step depend on the router's choice. `route` is a record of `chosen` weights, then `chosen` expert ids.

    A hit is a (token, choice) whose expert is in `held`. Hits are numbered in order of token, then choice.
    """

    key: str
    route: Buffer
    held: range
    experts: int
    chosen: int

    def balanced(self) -> tuple[float, float]:
        """With every expert equally likely: the chance of any hit in a pass, and the mean hits when there is one."""
        tokens = self.route.tokens
        miss = comb(self.experts - len(self.held), self.chosen) / comb(self.experts, self.chosen)
        chance = 1 - miss**tokens
        return chance, tokens * self.chosen * len(self.held) / self.experts / chance


class Operation:
    """A frozen dataclass of operands. Unless it says otherwise, it writes `target` and reads all the others."""

    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]
    written: ClassVar[str] = "target"

    def reads(self) -> tuple[Buffer, ...]:
        operands = (getattr(self, name) for name in self.__match_args__ if name != "target")
        return tuple(buffer for operand in operands for buffer in _buffers(operand))

    def writes(self) -> Buffer:
        buffer: Buffer = getattr(self, self.written)
        return buffer

    def work(self, rows: Size) -> tuple[Work, ...]:
        """Give the vector instructions for `rows` token slots, or hits."""
        raise NotImplementedError

    def in_bounds(self) -> bool:
        """Whether the operands' shapes agree, so that the kernel stays inside its buffers."""
        raise NotImplementedError

    def fault(self) -> str | None:
        return None if self.in_bounds() else f"runs {type(self).__name__} on buffers whose shapes do not agree"

    def describe(self) -> str:
        return f"{type(self).__name__} into {self.writes().label}"


def _buffers(operand: object) -> tuple[Buffer, ...]:
    if isinstance(operand, Buffer | Routing):
        return (operand if isinstance(operand, Buffer) else operand.route,)
    return operand.buffers if isinstance(operand, Tile) else ()


@dataclass(frozen=True, slots=True)
class Lookup(Operation):
    """target[t] = the table's row for id source[t], or zeros if another core owns it. Column 0 begins at `start`."""

    source: Buffer
    table: Tile
    target: Buffer
    start: int

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(rows, self.table.inputs),)

    def in_bounds(self) -> bool:
        return bool(self.source.width == 1 and self.target.width == self.table.inputs)


@dataclass(frozen=True, slots=True)
class Linear(Operation):
    """target[t] = weights @ source[t, :inputs], a partial sum to reduce along `axis`.

    The bias is sharded along that axis, and so stored once: core p adds those from p x `bias.inputs`, counted through
    the outputs of all the experts.
    """

    source: Buffer
    weights: Tile
    bias: Tile | None
    target: Buffer
    axis: Axis

    def work(self, rows: Size) -> tuple[Work, ...]:
        tile = self.weights
        scaling = (Work(rows * tile.scales.width, tile.outputs),) if tile.scales else ()
        adding = (Work(rows, least(self.bias.inputs, tile.outputs)),) if self.bias else ()
        return Work(rows * tile.inputs, tile.outputs, tile.values), *scaling, *adding

    def in_bounds(self) -> bool:
        tile = self.weights
        biased = self.bias is None or self.bias.values.shape[:2] == (1, 1)
        return bool(self.source.width >= tile.inputs and self.target.width == tile.outputs and biased)


@dataclass(frozen=True, slots=True)
class ExpertUp(Linear):
    """For each hit i: target[i] = weights[its expert] @ source[its token], and that expert's bias as in `Linear`."""

    routing: Routing

    def in_bounds(self) -> bool:
        routing = self.routing
        room = self.target.tokens >= self.source.tokens * min(routing.chosen, len(routing.held))
        return Linear.in_bounds(self) and room and self.weights.values.shape[0] == len(routing.held)


@dataclass(frozen=True, slots=True)
class ExpertDown(Linear):
    """target[t] = the sum over token t's hits i of its weight x (weights[its expert] @ source[i] + bias), or zeros."""

    routing: Routing

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (*Linear.work(self, rows), Work(rows, self.weights.inputs))

    def in_bounds(self) -> bool:
        return Linear.in_bounds(self) and self.weights.values.shape[0] == len(self.routing.held)


@dataclass(frozen=True, slots=True)
class Add(Operation):
    """target += source."""

    source: Buffer
    target: Buffer

    def reads(self) -> tuple[Buffer, ...]:
        return self.source, self.target

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(1, rows * self.target.width),)

    def in_bounds(self) -> bool:
        return self.source.shape == self.target.shape


@dataclass(frozen=True, slots=True)
class Moments(Operation):
    """For each of the first `segments` runs of `length` in source[t]: its sum of squares, then if `centred` its sum."""

    source: Buffer
    target: Buffer
    segments: Size
    length: Size
    centred: bool

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(rows * self.segments * (1 + self.centred), self.length),)

    def in_bounds(self) -> bool:
        fits = self.segments * self.length <= self.source.width
        return bool(fits and self.target.shape == (self.source.tokens, self.segments * (1 + self.centred)))


@dataclass(frozen=True, slots=True)
class Normalise(Operation):
    """target = (source - mean) / sqrt(variance + eps) * gain + bias in each segment of `moments`, of `count` features.

    Segments before `split` use the first `length` gains, and later ones the next. It may work in place.
    """

    moments: Moments
    gain: Tile
    bias: Tile | None
    target: Buffer
    count: int
    eps: float
    split: Size

    def reads(self) -> tuple[Buffer, ...]:
        return (self.moments.source, self.moments.target, *self.gain.buffers, *_buffers(self.bias))

    def work(self, rows: Size) -> tuple[Work, ...]:
        of = self.moments
        passes = 2 + of.centred + (self.bias is not None)
        return Work(_RSQRT, rows * of.segments), Work(rows * of.segments * passes, of.length)

    def in_bounds(self) -> bool:
        of = self.moments
        gains = of.length * (1 + (self.split < of.segments))
        return all(t.outputs >= gains for t in (self.gain, self.bias) if t) and self.target.shape == of.source.shape


@dataclass(frozen=True, slots=True)
class ApplyRope(Operation):
    """RoPE in place on the first `heads` heads of buffer[t], each [first halves, second halves] of the core's pairs.

    The angle is the fp32 product of the token's position and the pair's frequency; `scale` multiplies the results.
    """

    written = "buffer"
    buffer: Buffer
    frequencies: Tile
    heads: Size
    scale: float

    def work(self, rows: Size) -> tuple[Work, ...]:
        pairs = rows * self.frequencies.outputs
        return Work(_SINCOS, pairs), Work(4, pairs * self.heads)

    def in_bounds(self) -> bool:
        return bool(2 * self.heads * self.frequencies.outputs <= self.buffer.width)


@dataclass(frozen=True, slots=True)
class KVUpdate(Operation):
    """Store new keys and values, which follow each other in source[t] from `offset`.

    `cache` is (sequences, slots, 2, heads, features), keys first. Position p belongs to row p % rows, in slot
    p // rows % slots, so the cache stays level across rows and a sliding window overwrites its oldest token. After a
    `KVScatter`, `scattered` is set and token i of the pass is in source[i // rows].
    """

    written = "cache"
    source: Buffer
    offset: Size
    cache: Buffer
    scattered: bool
    owners: SequenceSharding = _UNDIVIDED

    def reads(self) -> tuple[Buffer, ...]:
        return (self.source,)

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(rows, self.source.width - self.offset),)

    def in_bounds(self) -> bool:
        return bool(self.offset + 2 * self.cache.shape[3] * self.cache.shape[4] == self.source.width)


@dataclass(frozen=True, slots=True)
class Scores(Operation):
    """target[t, KV head, member, slot] = source[t, KV head, member] . that head's key, for the first `slots`."""

    source: Buffer
    cache: Buffer
    target: Buffer
    members: int
    slots: Size
    owners: SequenceSharding = _UNDIVIDED
    """A core that does not cache the token's sequence gives zeros."""

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(rows * self.cache.shape[3] * self.members * self.cache.width, self.slots, self.cache),)

    def in_bounds(self) -> bool:
        return self._agree(self.source, self.target)

    def _agree(self, features: Buffer, scores: Buffer) -> bool:
        heads = self.cache.shape[3] * self.members
        wide = features.width >= heads * self.cache.width and scores.width == heads * self.slots
        return bool(wide and self.slots <= self.cache.shape[1])


@dataclass(frozen=True, slots=True)
class Values(Scores):
    """target[t, KV head, member] = the sum over `slots` of source[t, KV head, member, slot] x its value."""

    def in_bounds(self) -> bool:
        return self._agree(self.target, self.source)


@dataclass(frozen=True, slots=True)
class Softmax(Operation):
    """The three local parts of a softmax over scores[t, head, slot], whose slots go on down the column.

    - "max": scale the scores, set those that the token may not see to -inf, and write each head's maximum, its sink
      included, to `peak`. A slot holds the latest position that `KVUpdate` put there, in a cache of `capacity` slots.
    - "exp": replace them by exp(score - peak), and write their sum to `total`. Row 0 adds exp(sink - peak).
    - "divide": divide them by `total`.
    """

    part: str
    scores: Buffer
    peak: Buffer
    total: Buffer
    slots: Size
    capacity: Size
    scale: float
    window: int | None
    sinks: Tile | None

    def reads(self) -> tuple[Buffer, ...]:
        before = {"max": (), "exp": (self.peak,), "divide": (self.total,)}[self.part]
        return (self.scores, *before, *_buffers(self.sinks))

    def writes(self) -> Buffer:
        return {"max": self.peak, "exp": self.total, "divide": self.scores}[self.part]

    def describe(self) -> str:
        return f"Softmax {self.part} into {self.writes().label}"

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work({"max": 2, "exp": _EXP + 2, "divide": 2}[self.part], rows * self.scores.width),)

    def in_bounds(self) -> bool:
        heads = self.peak.width
        sinks = self.sinks is None or self.sinks.outputs == heads
        return (
            self.peak.shape == self.total.shape
            and self.scores.shape == (self.peak.tokens, heads * self.slots)
            and sinks
        )


@dataclass(frozen=True, slots=True)
class Activate(Operation):
    """In place: buffer[t] holds `length` of up, then as many of gate if `gated`; the result replaces up.

    It is function(up), or function(gate) * up. "clamped_swiglu" is g * sigmoid(alpha * g) * (u + 1), with g at most
    `limit` and u within +-`limit`. Under a routed step the rows are hits.
    """

    written = "buffer"
    buffer: Buffer
    function: str
    gated: bool
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def length(self) -> Size:
        return self.buffer.width // (1 + self.gated)

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work((2 if self.function.startswith("relu") else _EXP + 2) + self.gated, rows * self.length),)

    def in_bounds(self) -> bool:
        return bool(self.length * (1 + self.gated) == self.buffer.width)


@dataclass(frozen=True, slots=True)
class TopK(Operation):
    """Write the record of this core's `k` largest of source[t], whose ids run from `start` at column 0 up to `stop`.

    A record is fp32: k values, largest first and the lower id first on a tie, then their k ids, then, if it is 2k + 1
    wide, the log of the sum of exp over all values. Unused places hold -inf and id -1. A "topk" `Reduce` merges
    records. With `keep` (k = 1 only), the record already in `target` competes too.
    """

    source: Buffer
    target: Buffer
    k: int
    start: int
    stop: int
    keep: bool = False

    def reads(self) -> tuple[Buffer, ...]:
        return (self.source, self.target) if self.keep else (self.source,)

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(rows * 2 * self.k, self.source.width),)

    def in_bounds(self) -> bool:
        return bool(self.target.tokens == self.source.tokens and self.target.width // 2 == self.k)


@dataclass(frozen=True, slots=True)
class Gate(Operation):
    """Turn a record's values into weights in place: a softmax over them, or over all values if it has their total."""

    written = "route"
    route: Buffer

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(_EXP + 2, rows * cdiv(self.route.width, 2)),)

    def in_bounds(self) -> bool:
        return bool(self.route.width >= 2)


@dataclass(frozen=True, slots=True)
class Approximate(Operation):
    """Work of about the right size for an operator that can be mapped but not executed; `each` is for one token."""

    sources: tuple[Buffer, ...]
    target: Buffer
    each: Work

    def reads(self) -> tuple[Buffer, ...]:
        return self.sources

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (self.each._replace(instructions=rows * self.each.instructions),)

    def in_bounds(self) -> bool:
        return True


Matmul = Lookup | Linear | Scores
"""The operations that make partial sums, and so can be the kernel of a distributed GEMM."""
