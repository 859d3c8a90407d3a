"""What an operator's NumPy reference is written in. NumPy is imported late, since sizing a model does without it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Array: TypeAlias = Any


@dataclass(frozen=True)
class Forward:
    """One operator's view of a forward pass in fp32: the activations so far, and its own tensors by role."""

    activations: Mapping[str, Array]
    read: Callable[[str], Array]

    def linear(self, role: str, x: Array, bias: bool = False) -> Array:
        y = x @ self.read(role).T
        return y + self.read(f"{role}_bias") if bias else y

    def rms_norm(self, role: str | None, x: Array, eps: float, gain_offset: float = 0.0) -> Array:
        normalised = x / ((x * x).mean(-1, keepdims=True) + eps) ** 0.5
        return normalised * (self.read(role) + gain_offset) if role else normalised


def softmax(x: Array) -> Array:
    import numpy as np

    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(x: Array) -> Array:
    import numpy as np

    return np.exp(-np.logaddexp(0, -x))


def soft_capped(x: Array, cap: float | None) -> Array:
    import numpy as np

    return cap * np.tanh(x / cap) if cap else x
