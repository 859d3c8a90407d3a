"""Give every tensor of a model its storage type: the weights, the tables, the KV cache and the recurrent state."""

from dataclasses import replace

from waferscale.models.config import Config
from waferscale.models.ops import Embed, LMHead, Op
from waferscale.models.quantization.formats import choose_format
from waferscale.models.spec import ModelSpec

_STATE_KEYS = ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
_STATE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "auto": None}


def with_storage(spec: ModelSpec, config: Config, dtype: str | None, embedding_dtype: str | None) -> ModelSpec:
    """Apply the types that the user chose, and else those that the config declares."""
    ops = spec.ops
    if dtype is not None:
        ops = tuple(replace(op, matrix_format=op.vector_format) if _is_table(op) else op for op in ops)
    if embedding_dtype is not None:
        stored = choose_format(embedding_dtype, "embedding_dtype")
        ops = tuple(replace(op, matrix_format=stored) if _is_table(op) and op.layer is None else op for op in ops)
    if any(op.state_elements() for op in ops) and (bits := _state_bits(config)):
        ops = tuple(replace(op, state_bits=bits) if op.state_elements() else op for op in ops)
    return replace(spec, ops=ops)


def _is_table(op: Op) -> bool:
    return isinstance(op, Embed | LMHead)


def _state_bits(config: Config) -> int | None:
    key = next((key for key in _STATE_KEYS if config.has(key)), None)
    return _STATE_BITS[config.text(key, among=_STATE_BITS)] if key else None
