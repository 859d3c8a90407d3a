"""The parameters that a model reads, and where Hugging Face checkpoints keep each of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import EllipsisType

from waferscale.models.ops import Experts, Op
from waferscale.models.spec import ModelSpec


@dataclass(frozen=True)
class Parameter:
    """One array that `Weights.read` returns."""

    op: Op
    role: str
    shape: tuple[int, ...]
    expert: int | None = None

    @property
    def name(self) -> str:
        return f"{self.op.name}.{self.role}" if self.expert is None else f"{self.op.name}.{self.expert}.{self.role}"


@dataclass(frozen=True)
class TensorSource:
    """A parameter is `stored[key][index]`, transposed if so marked, where `stored[key]` has this shape."""

    key: str
    shape: tuple[int, ...]
    index: tuple[int | slice | EllipsisType, ...] = (...,)
    transposed: bool = False


def parameters(spec: ModelSpec) -> Iterator[Parameter]:
    for op in spec.ops:
        if op.owner != op.name:
            continue
        for tensor in (*op.matrices(), *op.vectors()):
            if isinstance(op, Experts):
                yield from (Parameter(op, tensor.role, tensor.shape[1:], expert) for expert in range(op.experts))
            else:
                yield Parameter(op, tensor.role, tensor.shape)


def sources(family: str, parameter: Parameter) -> list[TensorSource]:
    """Every place where a checkpoint may keep the parameter, the published layout first.

    Keys leave out the `model.` or `transformer.` prefix, which only some checkpoints have.
    """
    return LAYOUTS[family](parameter)


def _parts(parameter: Parameter) -> tuple[str, str, str]:
    """The operator's kind, its matrix (if it has several) and the key's ending: `attention`, `q`, `bias`."""
    kind = parameter.op.name.rpartition(".")[2]
    matrix = parameter.role.partition("_")[0]
    return kind, matrix, "bias" if parameter.role.endswith("bias") else "weight"


def _gpt2(parameter: Parameter) -> list[TensorSource]:
    kind, matrix, ending = _parts(parameter)
    layer = f"h.{parameter.op.layer}"
    plain = {
        "embed": "wte",
        "positions": "wpe",
        "attention_norm": f"{layer}.ln_1",
        "mlp_norm": f"{layer}.ln_2",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    if kind in plain:
        return [TensorSource(f"{plain[kind]}.{ending}", parameter.shape)]
    # Conv1D keeps a matrix as [inputs, outputs], and one of them holds Q, K and V side by side.
    outputs, *inputs = parameter.shape
    if matrix in ("q", "k", "v"):
        start = "qkv".index(matrix) * outputs
        columns = (..., slice(start, start + outputs))
        return [TensorSource(f"{layer}.attn.c_attn.{ending}", (*inputs, 3 * outputs), columns, transposed=True)]
    module = {"out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}[matrix]
    return [TensorSource(f"{layer}.{module}.{ending}", (*inputs, outputs), transposed=True)]


def _llama(parameter: Parameter) -> list[TensorSource]:
    kind, matrix, ending = _parts(parameter)
    layer = f"layers.{parameter.op.layer}"
    if kind == "experts":
        return _experts(parameter)
    if parameter.role == "sinks":
        return [TensorSource(f"{layer}.self_attn.sinks", parameter.shape)]
    projection = f"{matrix}_norm" if parameter.role.endswith("gain") else f"{matrix.replace('out', 'o')}_proj"
    modules = {
        "embed": ["embed_tokens"],
        "attention_norm": [f"{layer}.input_layernorm"],
        "attention": [f"{layer}.self_attn.{projection}"],
        "mlp_norm": [f"{layer}.post_attention_layernorm"],
        "mlp": [f"{layer}.mlp.{projection}"],
        "router": [f"{layer}.mlp.gate", f"{layer}.block_sparse_moe.gate", f"{layer}.mlp.router"],
        "final_norm": ["norm"],
        "head": ["lm_head"],
    }
    return [TensorSource(f"{module}.{ending}", parameter.shape) for module in modules[kind]]


def _experts(parameter: Parameter) -> list[TensorSource]:
    """One tensor for each expert, or all experts stacked, with the gate's rows above the up projection's."""
    op, expert, matrix = parameter.op, parameter.expert, parameter.role
    assert isinstance(op, Experts) and expert is not None
    layer = f"layers.{op.layer}"
    if matrix == "down":
        stacked = TensorSource(f"{layer}.mlp.experts.down_proj", (op.experts, op.hidden, op.inner), (expert,))
    else:
        rows = slice(op.inner) if matrix == "gate" else slice(op.inner, None)
        stacked = TensorSource(
            f"{layer}.mlp.experts.gate_up_proj", (op.experts, 2 * op.inner, op.hidden), (expert, rows)
        )
    numbered = {"gate": "w1", "down": "w2", "up": "w3"}[matrix]
    return [
        TensorSource(f"{layer}.mlp.experts.{expert}.{matrix}_proj.weight", parameter.shape),
        TensorSource(f"{layer}.block_sparse_moe.experts.{expert}.{numbered}.weight", parameter.shape),
        stacked,
    ]


def _gpt_oss(parameter: Parameter) -> list[TensorSource]:
    """Experts are stacked as [experts, inputs, outputs], and the gate's columns alternate with the up projection's."""
    op, expert = parameter.op, parameter.expert
    if not isinstance(op, Experts) or expert is None:
        return _llama(parameter)
    _, matrix, ending = _parts(parameter)
    outputs, *inputs = parameter.shape
    stem, suffix = f"layers.{op.layer}.mlp.experts", "_bias" if ending == "bias" else ""
    if matrix == "down":
        return [TensorSource(f"{stem}.down_proj{suffix}", (op.experts, *inputs, outputs), (expert,), transposed=True)]
    columns = (expert, ..., slice(("gate", "up").index(matrix), None, 2))
    return [TensorSource(f"{stem}.gate_up_proj{suffix}", (op.experts, *inputs, 2 * outputs), columns, transposed=True)]


LAYOUTS: dict[str, Callable[[Parameter], list[TensorSource]]] = {
    "gpt2": _gpt2,
    "gpt_oss": _gpt_oss,
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), _llama),
}
