"""A mixture of experts (MoE): the router, and the experts that it chooses among."""

from dataclasses import dataclass
from functools import partial

from waferscale.models.ops.base import Activation, Op, Tensor
from waferscale.models.ops.forward import Array, Forward, softmax
from waferscale.models.ops.mlp import MLP


@dataclass(frozen=True, kw_only=True)
class Router(Op):
    """Choose `chosen` of `experts`. Weights are a softmax over the chosen logits, or over all if not `renormalise`."""

    kind: str = "router"
    writes: str = "route"
    adds: bool = False
    experts: int
    chosen: int
    bias: bool = False
    renormalise: bool = True

    static_dataflow = False

    def matrices(self) -> tuple[Tensor, ...]:
        return (Tensor("weight", (self.experts, self.hidden)),)

    def vectors(self) -> tuple[Tensor, ...]:
        return (Tensor("bias", (self.experts,)),) if self.bias else ()

    def launches(self) -> int:
        """The kernels are the matmul and the top-k."""
        return 2

    def output(self) -> Activation:
        """The record holds the chosen experts' weights, their ids and, unless renormalised, the softmax's total."""
        return Activation(self.writes, 2 * self.chosen + (not self.renormalise), record=True)

    def reference(self, f: Forward) -> Array:
        """Give each expert's weight, which is zero unless it is chosen. The lower index wins a tie."""
        import numpy as np

        scores = f.linear("weight", f.activations[self.reads]) + (f.read("bias") if self.bias else 0)
        chosen = np.argsort(-scores, kind="stable").argsort() < self.chosen
        return softmax(np.where(chosen, scores, -np.inf)) if self.renormalise else softmax(scores) * chosen


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """The weighted sum of the MLPs that `route` names. Expert e's tensors are read as `<name>.<e>.<role>`."""

    kind: str = "experts"
    experts: int
    chosen: int

    def matrices(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(t.role, (self.experts, *t.shape)) for t in super().matrices())

    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(t.role, (self.experts, *t.shape)) for t in super().vectors())

    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs(), "route")

    def active(self, amount: int) -> int:
        return amount * self.chosen // self.experts

    def weights_read(self, tokens: float) -> float:
        """Each token is taken to draw its experts evenly, and apart from the others."""
        return 1 - float((1 - self.chosen / self.experts) ** tokens)

    def launches(self) -> int:
        """The kernels sort the tokens by expert, run two grouped matmuls and add up the results."""
        return 4

    def routing(self) -> tuple[int, int]:
        return self.experts, self.chosen

    def shard_axes(self) -> tuple[int, int]:
        return self.experts, self.inner

    def reference(self, f: Forward) -> Array:
        x, route = f.activations[self.reads], f.activations["route"]
        total = 0 * x
        for expert in route.any(axis=0).nonzero()[0]:
            (tokens,) = route[:, expert].nonzero()
            alone = Forward({self.reads: x[tokens]}, partial(_read_expert, f, expert))
            total[tokens] += route[tokens, expert, None] * super().reference(alone)
        return total


def _read_expert(f: Forward, expert: int, role: str) -> Array:
    return f.read(f"{expert}.{role}")
