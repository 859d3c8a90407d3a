"""A model as the rest of the project sees it: an ordered list of operators."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from waferscale.models.ops import Activation, Op, WeightFormat


@dataclass(frozen=True)
class ModelSpec:
    name: str
    family: str
    ops: tuple[Op, ...]
    """The operators are in execution order, from the embedding to the head."""
    layers: int
    hidden: int
    vocab: int
    max_context: int | None
    executable: bool
    dtype: str
    """The weights' storage, as shown to users: `bf16`, `int4 (gptq, groups of 128)`."""
    eos_ids: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    """What a report should tell the user, such as the proportions of a model that does not exist yet."""
    warnings: tuple[str, ...] = ()
    """Each of these says why a size may be wrong."""
    declared_kv_dtype: str | None = None

    @property
    def kv_dtype(self) -> str:
        """The KV cache's default type: the checkpoint's own, else fp32 beside fp32 weights, else 16 bits."""
        return self.declared_kv_dtype or self.ops[0].vector_format.name

    @property
    def embedding_dtype(self) -> str:
        return self.ops[0].matrix_format.name

    @cached_property
    def matrix_formats(self) -> tuple[WeightFormat, ...]:
        """Every type in which some matrix is stored, in the order of first use."""
        return tuple(dict.fromkeys(op.format_of(each.role) for op in self.distinct_ops for each in op.matrices()))

    @cached_property
    def distinct_ops(self) -> tuple[Op, ...]:
        """The first operator of each set that cost the same."""
        return tuple(dict.fromkeys(self.ops))

    @cached_property
    def activations(self) -> dict[str, Activation]:
        """The activations by name, each as wide as its widest writer makes it."""
        return {each.name: each for each in sorted((op.output() for op in self.ops), key=lambda each: each.width)}


class Weights(Protocol):
    def read(self, name: str) -> Any:
        """The tensor `<operator name>.<role>` as a NumPy array of fp32, fp16 or bf16, in the shape of its `Tensor`.

        It may be a strided view of a mapped file, which stays open only while the array lives.
        """
