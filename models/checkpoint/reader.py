"""Read a Hugging Face safetensors checkpoint, one tensor at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.models.checkpoint.files import StoredTensor, stored_tensors
from waferscale.models.checkpoint.layout import Parameter, TensorSource, parameters, sources, without_root
from waferscale.models.spec import ModelSpec, Weights

_Reader = Callable[[], NDArray[Any]]

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PACKED_ENDINGS = (".qweight", ".weight_packed")
_MXFP4_BLOCK = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_USE_UNQUANTISED = (
    "Only fp32, fp16 and bf16 tensors (and gpt-oss's mxfp4) can be loaded. "
    "Run the unquantised checkpoint with --dtype int8 or int4, or pass --random-weights."
)


@dataclass(frozen=True)
class _Checkpoint:
    readers: Mapping[str, _Reader]

    def read(self, name: str) -> NDArray[Any]:
        return self.readers[name]()


def open_checkpoint(folder: Path, spec: ModelSpec) -> Weights:
    """Check from the headers that every tensor of `spec` is there, in its shape. Loads nothing and holds no file."""
    stored = {without_root(t.key): t for t in stored_tensors(folder)}
    for tensor in stored.values():
        if tensor.key.endswith(_PACKED_ENDINGS):
            raise InputError(f"{folder} holds packed GPTQ or AWQ weights ({tensor.key}). {_USE_UNQUANTISED}")
    # A tied table is saved once, under either of its names.
    embed_key, head_key = (f"{op.module_names('table')[0]}.weight" for op in (spec.ops[0], spec.ops[-1]))
    if head_key in stored and spec.ops[-1].owner != spec.ops[-1].name:
        stored.setdefault(embed_key, stored[head_key])
    return _Checkpoint({p.name: _find(folder, stored, p) for p in parameters(spec)})


def _find(folder: Path, stored: Mapping[str, StoredTensor], parameter: Parameter) -> _Reader:
    candidates = sources(parameter)
    for source in candidates:
        if tensor := stored.get(source.key):
            _check(tensor, source.shape, *_FLOATS)
            return partial(_view, tensor, source)
        blocks, scales = stored.get(f"{source.key}_blocks"), stored.get(f"{source.key}_scales")
        if blocks and scales and source.stored.transposed and len(source.shape) == 3:
            experts, inputs, outputs = source.shape
            if inputs % _MXFP4_BLOCK:
                raise InputError(f"{blocks.path}: {blocks.key} is in blocks of 32, but the config has {inputs} inputs.")
            _check(blocks, (experts, outputs, inputs // _MXFP4_BLOCK, _MXFP4_BLOCK // 2), "U8")
            _check(scales, blocks.shape[:-1], "U8")
            return partial(_decode_mxfp4, blocks, scales, source)
    raise InputError(
        f"{folder} lacks the tensor {' or '.join(source.key for source in candidates)}, which its config calls for. "
        "Check that the config and the weights are of the same model, and that no --set option enlarges it."
    )


def _check(tensor: StoredTensor, shape: tuple[int, ...], *dtypes: str) -> None:
    if tensor.dtype not in dtypes:
        kind = f"fp8 ({tensor.dtype})" if tensor.dtype.startswith("F8") else tensor.dtype
        raise InputError(f"{tensor.path}: {tensor.key} is stored as {kind}. {_USE_UNQUANTISED}")
    if tensor.shape != shape:
        raise InputError(
            f"{tensor.path}: {tensor.key} has the shape {list(tensor.shape)}, but the config calls for {list(shape)}. "
            "Check that the config and the weights are of the same model; to run other sizes, pass --random-weights."
        )


def _map(tensor: StoredTensor) -> NDArray[Any]:
    """A mapping of its own for each read, so that its pages leave the process when the array dies."""
    try:
        dtype = _dtype(_FLOATS.get(tensor.dtype, "uint8"))
        return np.asarray(np.memmap(tensor.path, dtype, "r", tensor.offset_bytes, tensor.shape))
    except (OSError, ValueError) as error:
        raise InputError(f"{tensor.path} changed or went away while it was being loaded ({error}).") from error


def _view(tensor: StoredTensor, source: TensorSource) -> NDArray[Any]:
    part: NDArray[Any] = source.select(_map(tensor))
    return part


def _dtype(name: str) -> Any:
    """ml_dtypes can take a second to import, so it is only asked for the types that NumPy lacks."""
    return getattr(np, name, None) or getattr(import_module("ml_dtypes"), name)


def _decode_mxfp4(blocks: StoredTensor, scales: StoredTensor, source: TensorSource) -> NDArray[Any]:
    """Two E2M1 codes a byte, low half first; 32 inputs share a power of two. Every product is exact in bf16.

    Blocks are [experts, outputs, inputs], the transpose of the unquantised tensor that `source` describes.
    """
    rows: Any = source.expert, source.outputs
    codes, exponents = _map(blocks)[rows], _map(scales)[rows]
    levels = np.array([*_E2M1, *(-level for level in _E2M1)], np.float32)
    byte = np.arange(256)
    values = np.stack([levels[byte & 15], levels[byte >> 4]], axis=-1)[codes]
    with np.errstate(over="ignore"):  # the loader reports values that are not finite
        values *= exponents.view(_dtype("float8_e8m0fnu")).astype(np.float32)[..., None, None]
    decoded: NDArray[Any] = values.reshape(len(codes), -1).astype(_dtype("bfloat16"))
    return decoded
