"""Hardware from a preset or a TOML file, and the options that override it. Presets are such files."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.files import PathLike, read_toml
from waferscale.common.format import plain_text
from waferscale.common.limits import MAX_CORE_FIGURE, MAX_MESH_SIDE, MAX_SRAM_BYTES
from waferscale.common.names import find
from waferscale.common.sources import Presets, Source, inherited, newest, read_sources, read_titles
from waferscale.common.tables import check_format, check_table
from waferscale.common.units import (
    Typed,
    parse_bandwidth,
    parse_bytes,
    parse_count,
    parse_hertz,
    parse_mesh,
    parse_number,
    parse_seconds,
)
from waferscale.wafer.hardware.spec import Hardware

FORMAT = 1
_PRESETS = Presets(Path(__file__).parent / "presets", "preset")


def _parse_or_unknown(value: Typed, what: str) -> float | None:
    return None if isinstance(value, str) and find(value, ["unknown"]) else parse_number(value, what)


_count = partial(parse_count, most=MAX_CORE_FIGURE)
_width_bytes = partial(parse_bytes, least=1, most=MAX_CORE_FIGURE)
_rate = partial(parse_number, least=1 / 1024, most=MAX_CORE_FIGURE)
_cycles = partial(parse_number, most=MAX_CORE_FIGURE)

_PARSERS: dict[str, Callable[[Typed, str], Any]] = {
    "mesh": parse_mesh,
    "spare_rows": partial(parse_count, least=0, most=MAX_MESH_SIDE),
    "clock": parse_hertz,
    "sram": partial(parse_bytes, least=1, most=MAX_SRAM_BYTES),
    "code_reserve": partial(parse_bytes, most=MAX_SRAM_BYTES),
    "sram_read_bytes_per_cycle": _width_bytes,
    "fmac_16": _rate,
    "fmac_mixed": _rate,
    "fmac_32": _rate,
    "wavelet_bytes": _width_bytes,
    "hop_cycles": _count,
    "ramp_cycles": partial(_count, least=0),
    "colors": _count,
    "queue_wavelets": _count,
    "link_bandwidth": parse_bandwidth,
    "link_latency": parse_seconds,
    "vector_cycles": _cycles,
    "loop_cycles": _cycles,
    "reduce_cycles": _cycles,
    "shift_cycles": _cycles,
    "power_w": _parse_or_unknown,
    "price_usd": _parse_or_unknown,
}
# The fields of Hardware that each key sets. A key whose value carries the unit leaves it out of its name.
_FIELDS: dict[str, tuple[str, ...]] = {key: (key,) for key in _PARSERS} | {
    "mesh": ("width", "height"),
    "clock": ("clock_hz",),
    "sram": ("sram_bytes",),
    "code_reserve": ("code_reserve_bytes",),
    "link_bandwidth": ("link_bytes_per_s",),
    "link_latency": ("link_latency_s",),
}
_DEFAULTED = {field.name for field in fields(Hardware) if field.default is not MISSING}
_REQUIRED = [key for key, names in _FIELDS.items() if names[0] not in _DEFAULTED]


def preset_names() -> tuple[str, ...]:
    return _PRESETS.names()


def load_hardware(name_or_path: PathLike) -> Hardware:
    """A preset by name, in any spelling, or a hardware file. Each source's `key` is a field of the result."""
    return _load(_PRESETS.locate(os.fspath(name_or_path), "--hw"), ())


def override(
    hw: Hardware,
    *,
    mesh: Typed | None = None,
    sram: Typed | None = None,
    code_reserve: Typed | None = None,
    clock: Typed | None = None,
) -> Hardware:
    """`hw` with the figures that a user typed. A new mesh keeps the old one's share of spare rows."""
    values: dict[str, Any] = {}
    sources: list[Source] = []
    for key, typed in {"mesh": mesh, "sram": sram, "code_reserve": code_reserve, "clock": clock}.items():
        if typed is not None:
            option = "--" + key.replace("_", "-")
            values |= _parse(key, typed, option)
            sources += [Source(name, "user", f"Set by {option}") for name in _FIELDS[key]]
    hw = revise(hw, values, sources)
    _check_reserve(hw, hw.name, "--code-reserve", "--sram")
    return hw


def revise(hw: Hardware, values: Mapping[str, Any], sources: list[Source]) -> Hardware:
    """`hw` with new values for some fields, and their new sources in place of the old."""
    if hw.spare_rows and "spare_rows" not in values and values.get("height", hw.height) != hw.height:
        spare_rows = min(math.ceil(hw.spare_rows * values["height"] / hw.height), MAX_MESH_SIDE)
        share = f"The share that {hw.name} has, {hw.spare_rows} to {hw.height} rows, rounded up"
        values = {**values, "spare_rows": spare_rows}
        sources = [*sources, Source("spare_rows", "assumed", share)]
    hw = replace(hw, **values)
    return replace(hw, sources=newest((*hw.sources, *sources), hw))


def as_table(hw: Hardware) -> dict[str, Any]:
    """Every figure and source, as a hardware file with no base would hold them."""
    values = {key: [getattr(hw, name) for name in names] for key, names in _FIELDS.items()}
    figures = {key: "x".join(map(str, each)) if len(each) > 1 else each[0] for key, each in values.items()}
    figures = {key: value for key, value in figures.items() if value is not None}
    known = {source.key: {source.mark: source.text} for source in hw.sources}
    sources = {key: known[_FIELDS[key][0]] for key in figures if _FIELDS[key][0] in known}
    return {"format": FORMAT, "name": hw.name, "description": hw.description, **figures, "sources": sources}


def _load(path: Path, heirs: tuple[str, ...]) -> Hardware:
    return from_table(read_toml(path), path, heirs)


def from_table(table: dict[str, Any], path: Path, heirs: tuple[str, ...] = ()) -> Hardware:
    """A table that was read from `path`. `heirs` are the files that are waiting for this one as their base."""
    where = plain_text(str(path))
    check_format(table, where, FORMAT)
    required = [] if "base" in table else _REQUIRED
    optional = [key for key in ("format", "base", "name", "description", *_PARSERS, "sources") if key not in required]
    check_table(table, where, required=required, optional=optional)

    values = read_titles(table, path)
    for key in _PARSERS:
        if key in table:
            values |= _parse(key, table[key], f"{where}: {key}")

    if "base" in table:
        base = _load(*_PRESETS.base(table, path, heirs))
        base = replace(base, sources=inherited(base.sources, base.name))
    else:
        defaults = (Source(name, "assumed", "The default") for names in _FIELDS.values() for name in names)
        base = Hardware(**values, sources=tuple(defaults))
    hw = revise(base, values, read_sources(table, path, _FIELDS))
    _check_reserve(hw, where, "code_reserve", "sram")
    return hw


def _parse(key: str, typed: Typed, what: str) -> dict[str, Any]:
    parsed = _PARSERS[key](typed, what)
    return dict(zip(_FIELDS[key], parsed if isinstance(parsed, tuple) else (parsed,), strict=True))


def _check_reserve(hw: Hardware, where: str, reserve: str, sram: str) -> None:
    if hw.usable_bytes <= 0:
        raise InputError(
            f"{where}: the code reserve ({hw.code_reserve_bytes:,} B) leaves nothing of a core's SRAM "
            f"({hw.sram_bytes:,} B). Lower {reserve} or raise {sram}."
        )
