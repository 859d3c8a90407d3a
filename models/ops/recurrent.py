"""Layers that keep a recurrent state of fixed size instead of a KV cache: Gated DeltaNet and Mamba-2."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from waferscale.models.ops.base import Op, Tensor
from waferscale.models.ops.forward import Array, Forward, sigmoid


@dataclass(frozen=True, kw_only=True)
class Recurrent(Op):
    """Linear attention with a decaying state of [value_dim, key_dim] for each head.

    The heads of a group share its query and key. Those and the values pass through a causal convolution of `taps`
    and SiLU. `a` sets each head's step and decay, and `z` gates the output.
    """

    groups: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    bias: bool = False
    conv_bias: bool = False

    static_dataflow = False
    delta_rule: ClassVar[bool]
    """The state first gives up what it held for the key, at a rate that `b` sets."""

    def widths(self) -> dict[str, int]:
        """Give the outputs of each inward projection. The first three are convolved."""
        keys, values = self.groups * self.key_dim, self.heads * self.value_dim
        rates = dict.fromkeys("ab" if self.delta_rule else "a", self.heads)
        return {"q": keys, "k": keys, "v": values, **rates, "z": values}

    def matrices(self) -> tuple[Tensor, ...]:
        inward = (Tensor(role, (width, self.hidden)) for role, width in self.widths().items())
        return *inward, Tensor("out", (self.hidden, self.heads * self.value_dim))

    def vectors(self) -> tuple[Tensor, ...]:
        widths, sizes = self.widths(), {"step_offset": self.heads, "log_rate": self.heads}
        if self.delta_rule:
            sizes |= {"gain": self.value_dim}
        else:
            sizes |= {"skip": self.heads, "gain": widths["v"]}
        if self.bias:
            sizes |= {f"{role}_bias": width for role, width in (widths | {"out": self.hidden}).items()}
        if self.conv_bias:
            sizes |= {f"{role}_conv_bias": widths[role] for role in "qkv"}
        filters = (Tensor(f"{role}_conv", (widths[role], self.taps)) for role in "qkv")
        return *filters, *(Tensor(role, (size,)) for role, size in sizes.items())

    def state_elements(self) -> int:
        return self.heads * self.value_dim * self.key_dim + self.conv_state_elements()

    def conv_state_elements(self) -> int:
        return (2 * self.groups * self.key_dim + self.heads * self.value_dim) * self.taps

    def launches(self) -> int:
        return 7

    def shard_axes(self) -> tuple[int, int]:
        return self.groups, 1

    def tensor_parallel(self, ways: int) -> Self:
        """Groups stay whole. With devices to spare, a group's query and key are replicated and its heads divided."""
        groups, copies = -(-self.groups // ways), max(1, ways // self.groups)
        return replace(self, groups=groups, heads=-(-self.heads // (self.groups * copies)) * groups)

    def _inputs(self, f: Forward) -> tuple[Array, Array, Array, Array, Array]:
        """Give each head's queries, keys, values, steps and decays, as [tokens, heads, features or 1]."""
        import numpy as np

        tokens = len(x := f.activations[self.reads])

        def convolved(role: str, heads: int) -> Array:
            padded = np.pad(f.linear(role, x, self.bias), ((self.taps - 1, 0), (0, 0)))
            y = sum(padded[tap : tap + tokens] * weight for tap, weight in enumerate(f.read(f"{role}_conv").T))
            y = _silu(y + f.read(f"{role}_conv_bias") if self.conv_bias else y)
            return y.reshape(tokens, heads, -1).repeat(self.heads // heads, axis=1)

        step = np.logaddexp(0, f.linear("a", x, self.bias) + f.read("step_offset"))[..., None]
        decay = np.exp(-np.exp(f.read("log_rate"))[:, None] * step)
        return convolved("q", self.groups), convolved("k", self.groups), convolved("v", self.heads), step, decay


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrent):
    """The gated delta rule (Yang, Kautz and Hatamizadeh). Each head's output is normalised, and then gated."""

    kind: str = "linear attention"

    delta_rule = True

    def reference(self, f: Forward) -> Array:
        import numpy as np

        x, (q, k, v, _, decay) = f.activations[self.reads], self._inputs(f)
        q, k = (each / np.sqrt((each * each).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
        rate = sigmoid(f.linear("b", x, self.bias))[..., None]
        state, y = np.zeros((self.heads, self.value_dim, self.key_dim), np.float32), np.empty_like(v)
        for t in range(len(x)):
            state *= decay[t, :, None]
            state += np.einsum("hv,hk->hvk", rate[t] * (v[t] - np.einsum("hvk,hk->hv", state, k[t])), k[t])
            y[t] = np.einsum("hvk,hk->hv", state, q[t]) * self.key_dim**-0.5
        y = f.rms_norm("gain", y, self.eps).reshape(len(x), -1)
        return f.linear("out", y * _silu(f.linear("z", x, self.bias)), self.bias)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    """Mamba-2 (Dao and Gu), whose C, B, x and dt are `q`, `k`, `v` and `a`. A group is gated, then normalised."""

    kind: str = "Mamba-2"

    delta_rule = False

    def reference(self, f: Forward) -> Array:
        import numpy as np

        x, (q, k, v, step, decay) = f.activations[self.reads], self._inputs(f)
        state, y = np.zeros((self.heads, self.value_dim, self.key_dim), np.float32), v * f.read("skip")[:, None]
        for t in range(len(x)):
            state = state * decay[t, :, None] + np.einsum("hv,hk->hvk", step[t] * v[t], k[t])
            y[t] += np.einsum("hvk,hk->hv", state, q[t])
        y = (y.reshape(len(x), -1) * _silu(f.linear("z", x, self.bias))).reshape(len(x), self.groups, -1)
        y /= np.sqrt((y * y).mean(-1, keepdims=True) + self.eps)
        return f.linear("out", y.reshape(len(x), -1) * f.read("gain"), self.bias)


def _silu(x: Array) -> Array:
    return x * sigmoid(x)
