"""Choosing the largest values: a token's experts, and the next token."""

from dataclasses import dataclass

from waferscale.wafer.ir.memory import Buffer, Size, cdiv
from waferscale.wafer.ir.operations.base import EXP, Operation, Work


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
        return (Work(EXP + 2, rows * cdiv(self.route.width, 2)),)

    def in_bounds(self) -> bool:
        return bool(self.route.width >= 2)
