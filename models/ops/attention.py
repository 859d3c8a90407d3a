"""Softmax attention over a KV cache: multi-head, grouped-query (GQA) or multi-query."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from waferscale.models.ops.base import Op, Tensor
from waferscale.models.ops.forward import Array, Forward, softmax


@dataclass(frozen=True)
class Rope:
    """Feature i of a head turns with feature i + head_dim / 2 by position x frequencies[i], then both are scaled."""

    frequencies: tuple[float, ...]
    scale: float = 1.0

    def apply(self, x: Array) -> Array:
        """Rotate [heads, tokens, head_dim] in NumPy."""
        import numpy as np

        angles = np.outer(np.arange(x.shape[1]), self.frequencies)
        cos, sin = (self.scale * np.stack([np.cos(angles), np.sin(angles)])).astype(np.float32)
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Grouped-query attention with its projections. Query head i uses KV head i // (heads / kv_heads)."""

    kind: str = "attention"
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

    def kv_elements(self, context: int) -> int:
        return 2 * self.kv_heads * self.head_dim * self.attended(context)

    def attended(self, context: int) -> int:
        return min(context, self.window or context)

    def attention_macs(self, prefill: bool = False) -> int:
        return 2 * self.heads * self.head_dim

    def launches(self) -> int:
        """The kernels are the QKV matmul, RoPE, attention and the output matmul. QK-norm adds a split and two norms."""
        return 7 if self.qk_norm else 4

    def shard_axes(self) -> tuple[int, int]:
        return self.kv_heads, self.heads // self.kv_heads

    def tensor_parallel(self, ways: int) -> Self:
        """KV heads stay whole. With devices to spare each is replicated, and its copies divide its query heads."""
        kv_heads, copies = -(-self.kv_heads // ways), max(1, ways // self.kv_heads)
        return replace(self, heads=-(-self.heads // (self.kv_heads * copies)) * kv_heads, kv_heads=kv_heads)

    def reference(self, f: Forward) -> Array:
        import numpy as np

        tokens = len(x := f.activations[self.reads])
        q, k, v = (f.linear(role, x, self.qkv_bias).reshape(tokens, -1, self.head_dim).swapaxes(0, 1) for role in "qkv")
        if self.qk_norm:
            q, k = f.rms_norm("q_gain", q, self.qk_norm_eps), f.rms_norm("k_gain", k, self.qk_norm_eps)
        if self.rope:
            q, k = self.rope.apply(q), self.rope.apply(k)
        age = np.subtract.outer(np.arange(tokens), np.arange(tokens))
        visible = (age >= 0) & (age < self.attended(tokens))
        sinks = f.read("sinks") if self.sinks else np.full(self.heads, -np.inf, np.float32)
        mixed = []
        for head in range(self.heads):
            cached = head // (self.heads // self.kv_heads)
            scores = np.where(visible, q[head] @ k[cached].T * np.float32(self.scale), -np.inf)
            mixed.append(softmax(np.column_stack([scores, np.full(tokens, sinks[head])]))[:, :-1] @ v[cached])
        return f.linear("out", np.hstack(mixed), self.out_bias)
