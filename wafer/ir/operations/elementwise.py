"""Operations that pass over a buffer once: sums, norms and activations."""

from dataclasses import dataclass

from waferscale.wafer.ir.memory import Buffer, Size, Tile
from waferscale.wafer.ir.operations.base import EXP, RSQRT, Operation, Work, buffers_of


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
        return (self.moments.source, self.moments.target, *self.gain.buffers, *buffers_of(self.bias))

    def work(self, rows: Size) -> tuple[Work, ...]:
        of = self.moments
        passes = 2 + of.centred + (self.bias is not None)
        return Work(RSQRT, rows * of.segments), Work(rows * of.segments * passes, of.length)

    def in_bounds(self) -> bool:
        of = self.moments
        gains = of.length * (1 + (self.split < of.segments))
        return all(t.outputs >= gains for t in (self.gain, self.bias) if t) and self.target.shape == of.source.shape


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
        return (Work((2 if self.function.startswith("relu") else EXP + 2) + self.gated, rows * self.length),)

    def in_bounds(self) -> bool:
        return bool(self.length * (1 + self.gated) == self.buffer.width)
