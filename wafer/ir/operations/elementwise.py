"""Operations that pass over a buffer once: sums, norms and activations."""

from dataclasses import dataclass

from waferscale.wafer.ir.memory import Buffer, Size, Tile, least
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
class Clear(Operation):
    """target = 0."""

    target: Buffer

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(1, rows * self.target.width),)

    def in_bounds(self) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class Scale(Operation):
    """In place, x becomes factor * x, or with a soft cap, cap * tanh(factor * x / cap)."""

    written = "buffer"
    buffer: Buffer
    factor: float
    cap: float | None = None

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(EXP + 3 if self.cap else 1, rows * self.buffer.width),)

    def in_bounds(self) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class Multiply(Operation):
    """In place, buffer[t, i] is multiplied by factors[t, offset + i], or by its sigmoid, for i below `length`.

    Factors that are one wide multiply all of a token's elements, and a tile of factors serves every token.
    """

    written = "buffer"
    buffer: Buffer
    length: Size
    factors: Buffer | Tile
    offset: Size = 0
    sigmoid: bool = False

    def work(self, rows: Size) -> tuple[Work, ...]:
        product = Work(1, rows * self.length)
        return (Work(EXP + 1, rows * least(self.length, self._width)), product) if self.sigmoid else (product,)

    def in_bounds(self) -> bool:
        enough = isinstance(self.factors, Tile) or self.factors.tokens == self.buffer.tokens
        read = 1 if self._width == 1 else self.length
        return bool(enough and self.length <= self.buffer.width and self.offset + read <= self._width)

    @property
    def _width(self) -> Size:
        return self.factors.outputs if isinstance(self.factors, Tile) else self.factors.width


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

    Segments before `split` use the first `length` gains, and later ones the next. The last `weightless` segments have
    a gain of one, as all do without a tile of gains. It may work in place.
    """

    moments: Moments
    gain: Tile | None
    bias: Tile | None
    target: Buffer
    count: int
    eps: float
    split: Size
    gain_offset: float = 0.0
    """It is added to each stored gain."""
    weightless: Size = 0

    def reads(self) -> tuple[Buffer, ...]:
        return (self.moments.source, self.moments.target, *buffers_of(self.gain), *buffers_of(self.bias))

    def work(self, rows: Size) -> tuple[Work, ...]:
        of = self.moments
        passes = 1 + of.centred + (self.gain is not None) + (self.bias is not None) + bool(self.gain_offset)
        return Work(RSQRT, rows * of.segments), Work(rows * of.segments * passes, of.length)

    def in_bounds(self) -> bool:
        of = self.moments
        gains = of.length * (1 + (self.split < of.segments - self.weightless))
        return all(t.outputs >= gains for t in (self.gain, self.bias) if t) and self.target.shape == of.source.shape


@dataclass(frozen=True, slots=True)
class NormaliseAcrossHeads(Operation):
    """An RMSNorm in place of the queries at the start of buffer[t], and another of the keys that follow them.

    Each pair is for the queries, then the keys: the elements on this core, the features in all, and how many of
    squares[t] add up to their sum of squares. Every element has a gain of its own.
    """

    written = "buffer"
    buffer: Buffer
    squares: Buffer
    gain: Tile
    lengths: tuple[Size, Size]
    counts: tuple[Size, Size]
    terms: tuple[Size, Size]
    eps: float
    gain_offset: float

    def work(self, rows: Size) -> tuple[Work, ...]:
        passes = 2 * (2 + bool(self.gain_offset))
        return Work(2 * rows, self.squares.width / 2), Work(RSQRT, 2 * rows), Work(rows * passes, self.gain.outputs / 2)

    def in_bounds(self) -> bool:
        summed = self.squares.shape == (self.buffer.tokens, sum(self.terms))
        return bool(summed and sum(self.lengths) == self.gain.outputs <= self.buffer.width)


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
