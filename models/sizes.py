"""Parameters, bytes and cache sizes, counted from a model's operators."""

from math import prod

from waferscale.models.ops import Attention, Experts, LMHead, Mixer, Op, Tensor, WeightFormat
from waferscale.models.spec import ModelSpec


def params(spec: ModelSpec) -> int:
    """Logical parameters: a tied table once, and no quantisation scales."""
    return sum(_op_params(op) for op in _owners(spec))


def active_params(spec: ModelSpec) -> int:
    """`params` less the routed experts that one token does not use."""
    return sum(active_share(op, _op_params(op)) for op in _owners(spec))


def weight_bytes(spec: ModelSpec) -> int:
    """One copy of every parameter, with scales and zero points. A tied table counts once."""
    return sum(op_weight_bytes(op) for op in _owners(spec))


def op_weight_bytes(op: Op) -> int:
    """The bytes that an operator reads. For a tied head that is the embedding's table, which it does not own."""
    vectors = sum(tensor.size for tensor in (*op.vectors(), *op.extras)) * op.vector_format.bits // 8
    return vectors + sum(_matrix_bytes(tensor, op.matrix_format) for tensor in op.matrices())


def kv_elements(spec: ModelSpec, context: int) -> int:
    """The cache of one sequence of `context` tokens."""
    return sum(op_kv_elements(op, context) for op in spec.ops)


def op_kv_elements(op: Op, context: int) -> int:
    if isinstance(op, Attention):
        return 2 * op.kv_heads * op.head_dim * min(context, op.window or context)
    return op.cache_features * context if isinstance(op, Mixer) else 0


def state_elements(spec: ModelSpec) -> int:
    """The recurrent and convolution state of one sequence, whatever its length."""
    return sum(op_state_elements(op) for op in spec.ops)


def op_state_elements(op: Op) -> int:
    return op.state_elements + op.conv_elements if isinstance(op, Mixer) else 0


def active_share(op: Op, amount: int) -> int:
    """The part of an amount, spread evenly over an operator's experts, that one token uses."""
    return amount * op.chosen // op.experts if isinstance(op, Experts) else amount


def _owners(spec: ModelSpec) -> list[Op]:
    return [op for op in spec.ops if not (isinstance(op, LMHead) and op.tied_to)]


def _op_params(op: Op) -> int:
    return sum(tensor.size for tensor in (*op.matrices(), *op.vectors(), *op.extras))


def _matrix_bytes(tensor: Tensor, stored: WeightFormat) -> int:
    *copies, outputs, inputs = tensor.shape
    scales = -(-outputs // stored.block) * -(-inputs // (stored.group or inputs))
    bits = outputs * inputs * stored.bits + scales * (stored.scale_bits + stored.zero_bits)
    return prod(copies) * -(-bits // 8)
