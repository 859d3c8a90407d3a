"""Change the fields of a config with `KEY=VALUE` overrides."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_LAYERS, MAX_NESTING
from waferscale.common.names import suggest
from waferscale.common.units import parse_count
from waferscale.models.config import spellings

Overrides = Sequence[str] | Mapping[str, Any]

_SET = flag("set")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_PER_LAYER = (
    "layer_types",
    "mlp_layer_types",
    "indexer_types",
    "index_topk_pattern",
    "layers_block_type",
    "hybrid_override_pattern",
    "no_rope_layers",
    "compress_ratios",
    "hybrid_layer_pattern",
    "moe_layer_freq",
)
_SPELT_OUT = {
    "layer_types": (
        "full_attention_interval",
        "sliding_window_pattern",
        "use_sliding_window",
        "max_window_layers",
        "no_rope_layer_interval",
    ),
    "no_rope_layers": ("no_rope_layer_interval",),
    "layers_block_type": ("hybrid_override_pattern",),
    "mlp_layer_types": ("first_k_dense_replace",),
    "moe_layers": ("interleave_moe_layer_step",),
    "indexer_types": ("index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"),
}
"""Lists that transformers derives from a rule and saves. Setting the rule drops the list, which would outrank it."""


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Parse keys and their values. Text is read as JSON or as a count such as `8k`, and otherwise stays text."""
    pairs: list[tuple[str, Any]] = []
    if isinstance(overrides, Mapping):
        pairs += overrides.items()
    else:
        for setting in [overrides] if isinstance(overrides, str) else overrides:
            key, equals, value = str(setting).partition("=")
            if not (equals and key.strip() and value.strip()):
                raise InputError(f"{_SET} {excerpt(setting)}: write KEY=VALUE, such as num_hidden_layers=40.")
            pairs.append((key, value))
    return {str(key).strip().lower().replace("-", "_"): _typed(str(key), value) for key, value in pairs}


def apply_overrides(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a changed copy. A key goes into `text_config` if there is one, and a dotted key into a nested object."""
    result = dict(config)
    for key, value in settings.items():
        path = key.removeprefix("text_config.").split(".")
        if len(path) > MAX_NESTING:
            raise InputError(f"{_SET} {excerpt(key)} is nested more than {MAX_NESTING} deep.")
        text = result.get("text_config")
        if isinstance(text, Mapping) and (path[0] in text or path[0] not in result):
            result["text_config"] = _with(text, path, value)
        if not isinstance(text, Mapping) or path[0] in result:
            result = _with(result, path, value)
    return result


def check_overrides(settings: Mapping[str, Any], original: Mapping[str, Any], asked: set[str]) -> list[str]:
    """Refuse a key that is neither read nor in the config, and return a note for one that is only not read."""
    notes = []
    for key in settings:
        path = key.removeprefix("text_config.")
        in_rope = path.partition(".")[2] if path.startswith(_ROPE_SECTIONS) else path
        if path in asked or any(f"{section}.{in_rope}" in asked for section in _ROPE_SECTIONS):
            continue
        if not (_holds(original, path) or _holds(original, f"text_config.{path}")):
            read = sorted(name for name in asked if "." not in name or "." in path)
            raise InputError(f"{_SET}: this model does not read {excerpt(key)}. {suggest(path, read)}")
        notes.append(f"{_SET} {excerpt(key)} has no effect: nothing that is modelled here depends on it.")
    return notes


def _typed(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return parse_count(text, f"{_SET} {excerpt(key)}", least=0) if re.match(r"\+?\d", text) else text


def _holds(values: Any, path: str) -> bool:
    for key in path.split("."):
        if not isinstance(values, Mapping) or key not in values:
            return False
        values = values[key]
    return True


def _with(values: Mapping[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    key, *rest = path
    result = {name: old for name, old in values.items() if key not in _SPELT_OUT.get(name, ())}
    if key in _ROPE_SECTIONS:
        key = next((section for section in reversed(_ROPE_SECTIONS) if values.get(section)), key)
    if rest:
        inner = values.get(key)
        return result | {key: _with(inner if isinstance(inner, Mapping) else {}, rest, value)}
    sections = [section for section in _ROPE_SECTIONS if _holds(values, f"{section}.{key}")]
    for section in sections:
        result[section] = {**values[section], key: value}
    for name in [name for name in spellings(key) if name in values] or ([] if sections else [key]):
        result[name] = value
    if key in spellings("num_hidden_layers") and type(value) in (int, float) and value in range(1, MAX_LAYERS + 1):
        value = int(value)
        for name in _PER_LAYER:
            if isinstance(entries := values.get(name), list | str) and 0 < len(entries) <= MAX_LAYERS:
                result[name] = _resized(entries, value)
        depth, listed = values.get(key), values.get("moe_layers")
        if type(depth) is int and 0 < depth <= MAX_LAYERS and isinstance(listed, list):
            sparse = _resized([layer in listed for layer in range(depth)], value)
            result["moe_layers"] = [layer for layer in range(value) if sparse[layer]]
    return result


def _resized(entries: list[Any] | str, length: int) -> list[Any] | str:
    """Cut a per-layer list short, or continue its pattern."""
    period = next(n for n in range(1, len(entries) + 1) if entries[n:] == entries[: len(entries) - n])
    return (entries[:period] * -(-length // period))[:length]
