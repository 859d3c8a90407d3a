"""Saved mappings: one JSON file with the model, the hardware, the options and the stages."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from waferscale.common.errors import InputError
from waferscale.common.files import PathLike, read_json, write_atomic
from waferscale.common.format import excerpt, plain_text
from waferscale.common.tables import check_format, check_table, check_text
from waferscale.mapper.saved import write_stages
from waferscale.wafer.hardware.file import as_table, from_table

if TYPE_CHECKING:
    from waferscale.api.options import Setup
    from waferscale.mapper.problem import Mapping
    from waferscale.wafer.hardware.spec import Hardware

FORMAT = 1
_OPTIONS = (
    *("set", "dtype", "kv_dtype", "activation_dtype", "context", "batch", "dead_cores", "spare_rows", "seed"),
    *("objective", "region", "layers_per_stage", "microbatch", "mapper", "schedule", "reduce", "prefill"),
)


@dataclass(frozen=True)
class Saved:
    where: str
    name: str
    source: str | None
    """Where the weights come from: the MODEL that was given."""
    config: dict[str, Any]
    hardware: Hardware
    options: dict[str, Any]
    stages: object


def save(setup: Setup, mapping: Mapping, path: PathLike) -> None:
    problem, source = setup.problem, setup.argument
    understood = {
        key: getattr(problem, key) for key in ("context", "batch", "kv_dtype", "activation_dtype", "objective")
    }
    if isinstance(source, str | os.PathLike):
        source = os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
    else:
        source = setup.saved.source if setup.saved else None
    options = (setup.saved.options if setup.saved else {}) | dict(setup.options) | understood
    document = {
        "format": FORMAT,
        "model": {"name": problem.spec.name, "source": source, "config": setup.model.config},
        "hardware": as_table(setup.flawless),
        "options": {key: options[key] for key in _OPTIONS if key in options},
        "stages": write_stages(mapping),
    }
    write_atomic(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def load(path: PathLike) -> Saved:
    document, where = read_json(path), plain_text(os.fspath(path))
    if "schema" in document or "model_type" in document:
        raise InputError(f"{where} is a result or a config, not a mapping. Write one with --save-mapping.")
    check_format(document, where, FORMAT)
    check_table(document, where, required=("format", "model", "hardware", "options", "stages"))
    model = check_table(document["model"], f"{where}: model", required=("name", "config"), optional=("source",))
    for key, value in (("config", model["config"]), ("hardware", document["hardware"])):
        if not isinstance(value, dict):
            raise InputError(f"{where}: {key} must be a table of keys and values, not {excerpt(value)}.")
    options = check_table(document["options"], f"{where}: options", optional=_OPTIONS)
    changes = options.get("set", [])
    if not isinstance(changes, dict) and not (isinstance(changes, list) and all(isinstance(c, str) for c in changes)):
        raise InputError(f'{where}: options: set must be a list such as ["num_hidden_layers=2"].')
    return Saved(
        where,
        plain_text(check_text(model["name"], f"{where}: the model's name")),
        None if model.get("source") is None else check_text(model["source"], f"{where}: the model's source"),
        model["config"],
        from_table(document["hardware"], Path(path)),
        {key: value for key, value in options.items() if value is not None},
        document["stages"],
    )
