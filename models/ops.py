"""The operators that every model family is built from.

Operators talk through a few named registers, each holding one value a token:

    x      the residual stream (`hidden` wide)
    h, y   other hidden-wide vectors: a normalised input, an output that awaits a post-norm; add more as needed
    route  the chosen experts and their weights
    best   the highest logit so far and its token

An operator knows nothing of meshes. Two operators compare equal when they cost the same, so name and layer are left
out of comparisons.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"]


@dataclass(frozen=True)
class WeightFormat:
    """How weights are stored. `group` inputs of `block` outputs share a scale; a group of 0 is the whole row."""

    name: str
    bits: int
    scale_bits: int = 0
    zero_bits: int = 0
    group: int = 0
    block: int = 1


@dataclass(frozen=True)
class Tensor:
    """A parameter, read from a checkpoint as `<operator name>.<role>`. Matrices are [..., outputs, inputs]."""

    role: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Rope:
    """Feature i of a head turns with feature i + head_dim / 2 by position x frequencies[i], then both are scaled."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str = field(compare=False)
    layer: int | None = field(default=None, compare=False)
    hidden: int
    reads: str = "h"
    writes: str = "x"
    adds: bool = True
    """Add to the register written instead of replacing it."""
    matrix_format: WeightFormat
    vector_format: WeightFormat
    """Gains, biases and `extras`: never quantised."""
    extras: tuple[Tensor, ...] = ()
    """Parameters that cost SRAM but next to no time. An operator that has any cannot be executed."""

    def matrices(self) -> tuple[Tensor, ...]:
        return ()

    def vectors(self) -> tuple[Tensor, ...]:
        return ()

    def inputs(self) -> tuple[str, ...]:
        """Every register whose value this operator needs."""
        return (self.reads, self.writes) if self.adds and self.reads != self.writes else (self.reads,)


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Look up one row of a table by token id, or by position + `offset`."""

    reads: str = ""
    rows: int
    by: Literal["token", "position"] = "token"
    offset: int = 0

    def matrices(self) -> tuple[Tensor, ...]:
        return (Tensor("table", (self.rows, self.hidden)),)

    def inputs(self) -> tuple[str, ...]:
        return (self.writes,) if self.adds else ()


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """RMSNorm, or LayerNorm when `centred`."""

    reads: str = "x"
    writes: str = "h"
    adds: bool = False
    eps: float
    centred: bool = False
    bias: bool = False

    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(role, (self.hidden,)) for role in ("gain", "bias")[: 1 + self.bias])


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Grouped-query attention with its projections. Query head i uses KV head i // (heads / kv_heads)."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    """A query sees at most this many tokens, itself included."""
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "full"] | None = None
    """RMSNorm of Q and K before RoPE, over each head or (not executed) over all heads."""
    qk_norm_eps: float = 1e-6
    sinks: bool = False
    """One learned logit for each head joins the softmax's denominator."""
    gated: bool = False
    """A second query-sized projection gates the output (not executed)."""
    value_projection: bool = True
    """False when V is made from K's projection; both are still cached (not executed)."""

    def matrices(self) -> tuple[Tensor, ...]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q": q, "k": kv, "v": kv * self.value_projection, "gate": q * self.gated}
        inward = tuple(Tensor(role, (width, self.hidden)) for role, width in widths.items() if width)
        return (*inward, Tensor("out", (self.hidden, q)))

    def vectors(self) -> tuple[Tensor, ...]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q_norm, k_norm = {None: (0, 0), "head": (self.head_dim, self.head_dim), "full": (q, kv)}[self.qk_norm]
        sizes = {
            "q_bias": q * self.qkv_bias,
            "k_bias": kv * self.qkv_bias,
            "v_bias": kv * self.qkv_bias,
            "out_bias": self.hidden * self.out_bias,
            "q_gain": q_norm,
            "k_gain": k_norm,
            "sinks": self.heads * self.sinks,
        }
        return tuple(Tensor(role, (size,)) for role, size in sizes.items() if size)


@dataclass(frozen=True, kw_only=True)
class MLP(Op):
    """down(act(up(h))), or down(act(gate(h)) * up(h)) when gated.

    `clamped_swiglu` is g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within +-`limit`.
    """

    inner: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    alpha: float = 1.0
    limit: float = 0.0

    def matrices(self) -> tuple[Tensor, ...]:
        inward = tuple(Tensor(role, (self.inner, self.hidden)) for role in ("up", "gate")[: 1 + self.gated])
        return (*inward, Tensor("down", (self.hidden, self.inner)))

    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(f"{m.role}_bias", m.shape[:1]) for m in MLP.matrices(self)) if self.bias else ()


@dataclass(frozen=True, kw_only=True)
class Router(Op):
    """Choose `chosen` of `experts`. Weights are a softmax over the chosen logits, or over all if not `renormalise`."""

    writes: str = "route"
    adds: bool = False
    experts: int
    chosen: int
    bias: bool = False
    renormalise: bool = True

    def matrices(self) -> tuple[Tensor, ...]:
        return (Tensor("weight", (self.experts, self.hidden)),)

    def vectors(self) -> tuple[Tensor, ...]:
        return (Tensor("bias", (self.experts,)),) if self.bias else ()


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """The weighted sum of the MLPs that `route` names. Expert e's tensors are read as `<name>.<e>.<role>`."""

    experts: int
    chosen: int

    def matrices(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(t.role, (self.experts, *t.shape)) for t in super().matrices())

    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(t.role, (self.experts, *t.shape)) for t in super().vectors())

    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs(), "route")


@dataclass(frozen=True, kw_only=True)
class Mixer(Op):
    """A generic stateful operator (MLA, Mamba, linear attention, an indexer): exact sizes, approximate timing.

    `inward` matrices read the hidden vector, `between` ones act on their results, and `outward`, if any, writes back.
    """

    kind: str
    inward: tuple[Tensor, ...]
    between: tuple[Tensor, ...] = ()
    outward: Tensor | None = None
    cache_features: int = 0
    """Elements cached for each token, shared by all heads."""
    heads: int = 0
    """Queries that score the cache."""
    value_features: int = 0
    """How many of the cached features are summed as values."""
    attended: int | None = None
    """With sparse attention, the most cached tokens that a query reads."""
    state_elements: int = 0
    """Recurrent state of one sequence."""
    conv_elements: int = 0
    """Convolution state of one sequence."""

    def matrices(self) -> tuple[Tensor, ...]:
        return (*self.inward, *self.between, *([self.outward] if self.outward else []))


@dataclass(frozen=True, kw_only=True)
class LMHead(Op):
    """Logits and their argmax. A tied head reads the table of the `Embed` named `tied_to` and has no parameters."""

    writes: str = "best"
    adds: bool = False
    vocab: int
    tied_to: str | None = None

    def matrices(self) -> tuple[Tensor, ...]:
        return (Tensor("table", (self.vocab, self.hidden)),)
