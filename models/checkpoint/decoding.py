"""Turn a checkpoint's stored bytes into arrays: plain floats as views, and fp8 and mxfp4 by applying their scales."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.models.checkpoint.files import StoredTensor
from waferscale.models.checkpoint.layout import TensorSource

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
SCALES = {**FLOATS, **dict.fromkeys(("F8_E8M0", "U8"), "float8_e8m0fnu")}
MXFP4_BLOCK = 32

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def mapped(tensor: StoredTensor, types: dict[str, str] = FLOATS) -> NDArray[Any]:
    """Map the file anew for each read, so that its pages leave the process when the array dies."""
    try:
        dtype = _dtype(types.get(tensor.dtype, "uint8"))
        return np.asarray(np.memmap(tensor.path, dtype, "r", tensor.offset_bytes, tensor.shape or (1,)))
    except (OSError, ValueError) as error:
        raise InputError(f"{tensor.path} changed or went away while it was being loaded ({error}).") from error


def view(tensor: StoredTensor, source: TensorSource) -> NDArray[Any]:
    part: NDArray[Any] = source.select(mapped(tensor))
    return part


def decode_fp8(
    tensor: StoredTensor, scales: StoredTensor, grid: tuple[int, int], block: tuple[int, int], source: TensorSource
) -> NDArray[Any]:
    """Multiply each `block` of a matrix by its scale, in fp32. A matrix has a `grid` of blocks."""
    which = source.expert or 0
    values = mapped(tensor, FP8).reshape(-1, *tensor.shape[-2:])[which].astype(np.float32)
    factors = mapped(scales, SCALES).reshape(-1, *grid)
    factors = factors[min(which, len(factors) - 1)].astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # the loader reports values that are not finite
        values *= factors[np.ix_(*(np.arange(size) // side for size, side in zip(values.shape, block, strict=True)))]
    part: NDArray[Any] = replace(source, expert=None).select(values)
    return part


def decode_mxfp4(blocks: StoredTensor, scales: StoredTensor, source: TensorSource) -> NDArray[Any]:
    """Unpack two E2M1 codes a byte, low half first; 32 inputs share a power of two. Every product is exact in bf16.

    Blocks are [experts, outputs, inputs], the transpose of the unquantised tensor that `source` describes.
    """
    rows: Any = source.expert, source.outputs
    codes, exponents = mapped(blocks)[rows], mapped(scales, SCALES)[rows]
    levels = np.array([*_E2M1, *(-level for level in _E2M1)], np.float32)
    byte = np.arange(256)
    values = np.stack([levels[byte & 15], levels[byte >> 4]], axis=-1)[codes]
    with np.errstate(over="ignore"):  # the loader reports values that are not finite
        values *= exponents.astype(np.float32)[..., None, None]
    decoded: NDArray[Any] = values.reshape(len(codes), -1).astype(_dtype("bfloat16"))
    return decoded


def _dtype(name: str) -> Any:
    """Ask ml_dtypes, which can take a second to import, only for the types that NumPy lacks."""
    return getattr(np, name, None) or getattr(import_module("ml_dtypes"), name)
