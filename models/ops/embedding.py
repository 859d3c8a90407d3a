"""The two ends of a model: embedding tables, and the LM head that may share one."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from waferscale.models.ops.base import Activation, Op, Tensor
from waferscale.models.ops.forward import Array, Forward


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Look up one row of a table by token id, or by position + `offset`."""

    kind: str = "embed"
    reads: str = ""
    rows: int
    by: Literal["token", "position"] = "token"
    offset: int = 0

    def matrices(self) -> tuple[Tensor, ...]:
        return (Tensor("table", (self.rows, self.hidden)),)

    def inputs(self) -> tuple[str, ...]:
        return (self.writes,) if self.adds else ()

    def weights_read(self, tokens: float) -> float:
        return 0

    def matmul_macs(self) -> int:
        return 0

    def launches(self) -> int:
        return 1

    def shard_axes(self) -> tuple[int, int]:
        return 1, self.rows

    def tensor_parallel(self, ways: int) -> Self:
        return replace(self, rows=-(-self.rows // ways))

    def reference(self, f: Forward) -> Array:
        return f.read("table")[f.activations[self.by] + self.offset]


@dataclass(frozen=True, kw_only=True)
class LMHead(Op):
    """Logits and their argmax. A tied head reads the table of the `Embed` named `tied_to` and has no parameters."""

    kind: str = "head"
    writes: str = "best"
    adds: bool = False
    vocab: int
    tied_to: str | None = None

    last_token_only = True

    def matrices(self) -> tuple[Tensor, ...]:
        return (Tensor("table", (self.vocab, self.hidden)),)

    @property
    def owner(self) -> str:
        return self.tied_to or self.name

    def output(self) -> Activation:
        """The record holds the highest logit so far, and its token."""
        return Activation(self.writes, 2, record=True)

    def launches(self) -> int:
        return 1

    def shard_axes(self) -> tuple[int, int]:
        return 1, self.vocab

    def tensor_parallel(self, ways: int) -> Self:
        return replace(self, vocab=-(-self.vocab // ways))

    def reference(self, f: Forward) -> Array:
        return f.linear("table", f.activations[self.reads])
