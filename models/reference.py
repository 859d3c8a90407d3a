"""The forward pass in plain NumPy and fp32. It knows nothing of meshes, and the emulator is checked against it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.models.ops import MLP, Attention, Embed, Experts, LMHead, Norm, Op, Rope, Router
from waferscale.models.spec import ModelSpec, Weights

Array = NDArray[Any]
_Read = Callable[[str], Array]
"""One operator's tensors, by role."""


def logits(spec: ModelSpec, weights: Weights, token_ids: Sequence[int]) -> NDArray[np.float32]:
    """[tokens, vocab]: row i predicts the token that follows `token_ids[: i + 1]`."""
    if not spec.executable:
        raise InputError(f"{spec.name} ({spec.family}) can be mapped but not executed.")
    activations = {"token": np.asarray(token_ids), "position": np.arange(len(token_ids))}
    for op in spec.ops:
        result = _apply(op, weights, activations)
        activations[op.writes] = activations[op.writes] + result if op.adds else result
    return activations[spec.ops[-1].writes]


def _apply(op: Op, weights: Weights, activations: dict[str, Array]) -> Array:
    if isinstance(op, Embed):
        return np.asarray(weights.read(f"{op.name}.table")[activations[op.by] + op.offset], np.float32)
    x, read = activations[op.reads], _reader(weights, op.name)
    match op:
        case Norm():
            y = _rms_norm(x - x.mean(-1, keepdims=True) if op.centred else x, read("gain"), op.eps)
            return y + read("bias") if op.bias else y
        case Attention():
            return _attention(op, read, x)
        case Router():
            return _route(op, read, x)
        case Experts():
            return _experts(op, weights, x, activations["route"])
        case MLP():
            return _mlp(op, read, x)
        case LMHead():
            return _linear(_reader(weights, op.tied_to or op.name), "table", x, bias=False)
    raise InputError(f"{op.name} can be mapped but not executed.")


def _reader(weights: Weights, prefix: str) -> _Read:
    return lambda role: np.asarray(weights.read(f"{prefix}.{role}"), np.float32)


def _linear(read: _Read, role: str, x: Array, bias: bool) -> Array:
    y: Array = x @ read(role).T
    return y + read(f"{role}_bias") if bias else y


def _rms_norm(x: Array, gain: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain)


def _softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))


def _rotate(x: Array, rope: Rope) -> Array:
    angles = np.outer(np.arange(x.shape[1]), rope.frequencies)
    cos, sin = (rope.scale * np.stack([np.cos(angles), np.sin(angles)])).astype(np.float32)
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attention(op: Attention, read: _Read, x: Array) -> Array:
    tokens = len(x)
    # Each is [heads, tokens, head_dim].
    q, k, v = (_linear(read, role, x, op.qkv_bias).reshape(tokens, -1, op.head_dim).swapaxes(0, 1) for role in "qkv")
    if op.qk_norm:
        q, k = _rms_norm(q, read("q_gain"), op.qk_norm_eps), _rms_norm(k, read("k_gain"), op.qk_norm_eps)
    if op.rope:
        q, k = _rotate(q, op.rope), _rotate(k, op.rope)
    age = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    visible = (age >= 0) & (age < (op.window or tokens))
    sinks = read("sinks") if op.sinks else np.full(op.heads, -np.inf, np.float32)
    mixed = []
    for head in range(op.heads):
        cached = head // (op.heads // op.kv_heads)
        scores = np.where(visible, q[head] @ k[cached].T * np.float32(op.scale), -np.inf)
        shares = _softmax(np.column_stack([scores, np.full(tokens, sinks[head])]))
        mixed.append(shares[:, :-1] @ v[cached])
    return _linear(read, "out", np.hstack(mixed), op.out_bias)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def _mlp(op: MLP, read: _Read, x: Array) -> Array:
    up = _linear(read, "up", x, op.bias)
    if op.activation == "clamped_swiglu":
        gate = np.minimum(_linear(read, "gate", x, op.bias), op.limit)
        inner = gate * _sigmoid(op.alpha * gate) * (np.clip(up, -op.limit, op.limit) + 1)
    elif op.gated:
        inner = _ACTIVATIONS[op.activation](_linear(read, "gate", x, op.bias)) * up
    else:
        inner = _ACTIVATIONS[op.activation](up)
    return _linear(read, "down", inner, op.bias)


def _route(op: Router, read: _Read, x: Array) -> Array:
    """[tokens, experts]: the weight of each expert, zero unless chosen. The lower index wins a tie."""
    scores = x @ read("weight").T + (read("bias") if op.bias else 0)
    chosen = np.argsort(-scores, kind="stable").argsort() < op.chosen
    return _softmax(np.where(chosen, scores, -np.inf)) if op.renormalise else _softmax(scores) * chosen


def _experts(op: Experts, weights: Weights, x: Array, route: Array) -> Array:
    total = np.zeros_like(x)
    for expert in np.flatnonzero(route.any(axis=0)):
        tokens = np.flatnonzero(route[:, expert])
        total[tokens] += route[tokens, expert, None] * _mlp(op, _reader(weights, f"{op.name}.{expert}"), x[tokens])
    return total
