"""Resolve whatever a user calls a model to its `ModelSpec`. No weights are read."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.files import read_json
from waferscale.common.flags import flag
from waferscale.common.format import excerpt, plain_text
from waferscale.common.names import find, suggest
from waferscale.models.catalog import CATALOG, TOY, builtin_names
from waferscale.models.families import read_spec, text_config
from waferscale.models.overrides import Overrides, apply_overrides, check_overrides, parse_overrides
from waferscale.models.quantization.storage import with_storage
from waferscale.models.spec import ModelSpec
from waferscale.models.synthetic import proportions, synthetic_config

_HUB_ID = re.compile(r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    config: dict[str, Any]
    """The config has the overrides applied."""
    folder: Path | None = None
    """Local weights would be in this folder."""
    repo: str | None = None
    """The Hugging Face repository that weights would come from."""


@dataclass(frozen=True)
class _Found:
    name: str
    config: Mapping[str, Any]
    folder: Path | None = None
    repo: str | None = None
    synthetic: bool = False


def load_model(
    model: str | Path | Mapping[str, Any],
    *,
    overrides: Overrides = (),
    dtype: str | None = None,
    embedding_dtype: str | None = None,
) -> Model:
    """Read a built-in name, a name such as `dense-40b`, a config file, a folder, a Hugging Face id or a config.

    `overrides` are `KEY=VALUE` changes to the config. `dtype` replaces the type of the layers' matrices, and
    `embedding_dtype` that of the embedding and the LM head.
    """
    settings = parse_overrides(overrides)
    source = _resolve(model)
    values = apply_overrides(source.config, settings)
    config = text_config(values)
    spec = with_storage(read_spec(config, plain_text(source.name), dtype), config, dtype, embedding_dtype)
    notes = [proportions(values)] if source.synthetic else []
    notes += check_overrides(settings, source.config, config.asked)
    return Model(replace(spec, notes=(*notes, *spec.notes)), values, source.folder, source.repo)


def _resolve(model: str | Path | Mapping[str, Any]) -> _Found:
    if isinstance(model, Mapping):
        return _Found(str(model.get("model_type", "model")), model)
    if not isinstance(model, str):
        return _local(Path(model))
    name, path = model.strip(), os.path.expanduser(model)
    # A user's own checkpoint beats a built-in of the same name, but a folder that merely has that name does not.
    if os.path.isfile(os.path.join(path, "config.json")) and name:
        return _local(Path(path))
    if builtin := find(name, builtin_names()):
        if builtin == TOY:
            return _local(Path(__file__).parent / TOY)
        return _Found(builtin, copy.deepcopy(CATALOG[builtin].config), repo=CATALOG[builtin].repo)
    if config := synthetic_config(name):
        return _Found(name.lower(), config, synthetic=True)
    if os.path.exists(path) or name.lower().endswith((".json", *_WEIGHT_FILES)):
        return _local(Path(path))
    if hub_id := _HUB_ID.fullmatch(name):
        from waferscale.models.checkpoint.hub import fetch_config

        return _Found(hub_id[1], read_json(fetch_config(hub_id[1])), repo=hub_id[1])
    if "/" in name or os.sep in name:
        raise InputError(f"{plain_text(name)}: no such file or folder, and not a Hugging Face id (owner/name).")
    raise InputError(
        f"model {excerpt(name)} is not a built-in name, a size such as dense-40b, a file, a folder or a "
        f"Hugging Face id (owner/name). {suggest(name, builtin_names())}"
    )


def _local(path: Path) -> _Found:
    path = Path(os.path.abspath(os.path.expanduser(path)))
    shown = plain_text(str(path))
    if os.path.isdir(path):
        if not os.path.exists(path / "config.json"):
            gguf = " GGUF is not supported: use the model's original repository." if any(path.glob("*.gguf")) else ""
            raise InputError(f"{shown} holds no config.json, so it is not a checkpoint folder.{gguf}")
        path /= "config.json"
    elif path.suffix.lower() == ".gguf":
        raise InputError(f"{shown}: GGUF is not supported. Use the original repository, with {flag('dtype')} int4.")
    elif path.suffix.lower() in _WEIGHT_FILES:
        raise InputError(f"{shown} holds weights alone. Pass the folder that has them and their config.json.")
    name = path.parent.name if path.name.lower() == "config.json" else path.stem
    return _Found(name, read_json(path), folder=path.parent)
