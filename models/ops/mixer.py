"""The stand-in for an operator that is sized and mapped, but not executed."""

from dataclasses import dataclass, replace
from typing import Self

from waferscale.models.ops.base import Op, Tensor

MIXER_SLICES = 64


@dataclass(frozen=True, kw_only=True)
class Mixer(Op):
    """A generic stateful operator, such as compressed attention, has exact sizes and approximate timing.

    `inward` matrices read the hidden vector, `between` ones act on their results, and `outward`, if any, writes back.
    """

    inward: tuple[Tensor, ...]
    between: tuple[Tensor, ...] = ()
    outward: Tensor | None = None
    cache_features: int = 0
    """Elements cached for each token, shared by all heads."""
    window: int = 0
    """So many of the latest tokens are cached and read whole, beside the entries for all the tokens."""
    compression: int = 1
    """So many tokens make one entry of the cache. With 0 there is only the window."""
    fp8_token_bytes: int = 0
    """The bytes cached for each token in fp8, where they are more than one an element."""
    heads: int = 0
    """Queries that score the cache."""
    value_features: int = 0
    """How many of the cached features are summed as values."""
    most_attended: int | None = None
    """With sparse attention, the most entries that a query reads beside the window."""
    recurrent_elements: int = 0
    """Recurrent state of one sequence."""
    conv_elements: int = 0
    """Convolution state of one sequence."""

    approximate = True
    static_dataflow = False

    def matrices(self) -> tuple[Tensor, ...]:
        return (*self.inward, *self.between, *([self.outward] if self.outward else []))

    def cached(self, context: int, each: int = 1) -> int:
        """Count the cache's entries, at a size of `each`. An entry that is not yet complete counts in proportion."""
        return min(context, self.window) * each + (-(-context * each // self.compression) if self.compression else 0)

    def kv_elements(self, context: int) -> int:
        return self.cached(context, self.cache_features)

    def state_elements(self) -> int:
        return self.recurrent_elements + self.conv_elements

    def conv_state_elements(self) -> int:
        return self.conv_elements

    def kv_bytes(self, context: int, element_bytes: int) -> int:
        if element_bytes == 1 and self.fp8_token_bytes:
            return self.cached(context, self.fp8_token_bytes)
        return super().kv_bytes(context, element_bytes)

    def kv_bytes_read(self, context: int, queries: int, element_bytes: int) -> int:
        entries = max(self.cached(context), 1)
        return self.kv_bytes(context, element_bytes) * min(entries, self.attended(context) * queries) // entries

    def attended(self, context: int) -> int:
        return min(self.cached(context), self.window + (self.most_attended or context))

    def attention_macs(self, prefill: bool = False) -> int:
        if prefill and self.value_features and self.outward and not self.most_attended and not self.window:
            # For a prompt the latent is expanded into heads as narrow as the output's, plus the unsummed features.
            return 2 * self.outward.shape[-1] + self.heads * (self.cache_features - self.value_features)
        return self.heads * (self.cache_features + self.value_features)

    def launches(self) -> int:
        """An indexer, which writes nothing back, also quantises, scores and selects."""
        return 7 if self.outward else 14

    def shard_axes(self) -> tuple[int, int]:
        return 1, MIXER_SLICES

    def tensor_parallel(self, ways: int) -> Self:
        """Every head reads the whole of a latent cache, so each device makes and keeps its own copy."""

        def part(size: int) -> int:
            return -(-size // ways)

        def by_outputs(matrices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(Tensor(each.role, (part(each.shape[0]), each.shape[1])) for each in matrices)

        if not self.outward:
            return self
        return replace(
            self,
            inward=self.inward if self.cache_features else by_outputs(self.inward),
            between=by_outputs(self.between),
            outward=Tensor(self.outward.role, (self.outward.shape[0], part(self.outward.shape[1]))),
            heads=part(self.heads),
            recurrent_elements=part(self.recurrent_elements),
            conv_elements=part(self.conv_elements),
        )
