"""Packs a scene into one compressed string for scripts/unpack.js. Base64 also keeps users' text out of the markup.

The bytes are the length of a JSON text (4 bytes, little-endian), that text, and then the arrays. Equal arrays are
stored once, delta-encoded: routes and profiles are so regular that these compress to very little.
"""

import base64
import json
import zlib
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def pack(scene: dict[str, Any]) -> str:
    heap = bytearray()
    offsets: dict[bytes, int] = {}
    seen: dict[int, dict[str, Any]] = {}

    def encode(value: Any) -> Any:
        if is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, range):
            return list(value)
        if not isinstance(value, np.ndarray):
            return value.item()
        if id(value) not in seen:
            steps = np.diff(value.ravel(), prepend=0)
            width = next(size for size in (1, 2, 4, 8) if np.abs(steps).max(initial=0) < 1 << (8 * size - 1))
            data = steps.astype(f"<i{width}").tobytes()
            if data not in offsets:
                offsets[data] = len(heap)
                heap.extend(data)
            seen[id(value)] = {"heap": offsets[data], "width": width, "shape": value.shape}
        return seen[id(value)]

    text = json.dumps(scene, default=encode, separators=(",", ":"), allow_nan=False).encode()
    return base64.b64encode(zlib.compress(len(text).to_bytes(4, "little") + text + heap)).decode()
