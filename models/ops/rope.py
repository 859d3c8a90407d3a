"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass, replace
from typing import Self

from waferscale.models.ops.forward import Array


@dataclass(frozen=True)
class Rope:
    """Pair i of a head's features turns by position x frequencies[i], and is scaled. Any further features pass by.

    Pair i is features i and i + len(frequencies), or 2i and 2i + 1 when `interleaved`.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    interleaved: bool = False
    long: tuple[int, tuple[float, ...]] | None = None
    """LongRoPE has other frequencies for sequences that are longer than this."""

    def for_length(self, tokens: int) -> Self:
        """Choose the frequencies once for a whole run, since keys are cached already rotated."""
        return replace(
            self, frequencies=self.long[1] if self.long and tokens > self.long[0] else self.frequencies, long=None
        )

    def order(self, head_dim: int) -> tuple[int, ...] | None:
        """Permute a head's features so that each pair lies half a head apart. None means that they do already."""
        pairs, half = len(self.frequencies), -(-head_dim // 2)
        if 2 * pairs == head_dim and not self.interleaved:
            return None
        turned = range(2 * pairs)
        first, second = (turned[::2], turned[1::2]) if self.interleaved else (turned[:pairs], turned[pairs:])
        return *first, *range(2 * pairs, half + pairs), *second, *range(half + pairs, head_dim)

    def apply(self, x: Array) -> Array:
        """Rotate [heads, tokens, head_dim] in NumPy."""
        import numpy as np

        pair = np.arange(len(self.frequencies))
        first, second = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + len(pair))
        turn = self.scale * np.exp(1j * np.outer(np.arange(x.shape[1]), self.frequencies))
        turned, result = (x[..., first] + 1j * x[..., second]) * turn, x.copy()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result
