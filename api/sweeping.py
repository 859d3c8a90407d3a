"""`sweep`: the planner over a grid, in parallel, into a file that an interrupted sweep resumes."""

import math
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, product
from typing import Any

from waferscale.api.deployments import load_device, options_by_hardware, read_deployment
from waferscale.api.options import Options, file_name, options_of
from waferscale.api.records import Viewable
from waferscale.api.setup import ModelArgument, read_model
from waferscale.common.errors import InputError
from waferscale.common.files import check_writable
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_SWEEP_POINTS
from waferscale.common.names import choose
from waferscale.common.progress import Progress, quietly
from waferscale.common.units import parse_count
from waferscale.planner import sweep_rows
from waferscale.planner.deployment import Deployment
from waferscale.planner.sweep import SweepTask, failed_row, fill, locked, plan_point
from waferscale.planner.sweep_rows import Row
from waferscale.planner.workers import local_cores, run_all

Axes = str | Sequence[str] | Mapping[str, Sequence[Any]]
"""`"context=1k,2k"`, a list of those, or `{"context": [1024, 2048]}`."""

_ALIASES = {"wafers": "devices", "users": "batch", "hardware": "hw"}
_HAVE_COLUMNS = {"hw", "batch", "sram", *sweep_rows.ASKED, *sweep_rows.ANSWERED}
_MOST_TRIED = 64
_MOST_JOBS = 1024


@dataclass(frozen=True, kw_only=True)
class SweepResult(Viewable):
    _VIEW = "sweep"

    columns: tuple[str, ...]
    rows: tuple[Row, ...] = field(repr=False)
    """The rows are in the grid's order, with the last axis changing fastest."""
    resumed: int
    """The file already held this many rows."""
    warnings: tuple[str, ...]

    def to_csv(self) -> str:
        return sweep_rows.as_text(self.rows, self.columns, jsonl=False)


def sweep(
    model: ModelArgument | None = None,
    *,
    vary: Axes,
    out: str | os.PathLike[str] | None = None,
    jobs: str | int | None = None,
    scheduler: str | None = None,
    on_progress: Progress = quietly,
    **options: Any,
) -> SweepResult:
    """Plan every point of a grid. An axis is `model` or any option. A point that does not fit is a row with a reason.

    `out` is a .csv or .jsonl file. Rows reach it as they finish, and those that it already holds are kept.
    `jobs` processes do the work, by default one a core, or the Dask cluster whose address is `scheduler`.
    """
    axes, fixed = (
        _read_axes(vary),
        {"hw": "wse3", **Options("sweep", options)} | ({} if model is None else {"model": model}),
    )
    if "model" not in fixed | axes:
        raise InputError("Name a MODEL, or vary it: --vary model=llama-3.1-8b,llama-3.1-70b.")
    if jobs is not None and scheduler is not None:
        raise InputError("--jobs is for this machine; a --scheduler's cluster has its own workers.")
    workers = local_cores() if jobs is None else parse_count(jobs, "--jobs", most=_MOST_JOBS)
    path = None if out is None else os.path.expanduser(out)
    if path is not None:
        sweep_rows.is_jsonl(path)
        check_writable(path)

    hardware = [os.fspath(hw) for hw in axes.get("hw", [fixed["hw"]])]
    points = [_at(fixed, dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
    warnings = _check(points, axes, hardware)
    grid = dict(zip(_names(points), points, strict=True))
    extra = [key for key in axes if key not in _HAVE_COLUMNS]
    names = sweep_rows.columns(extra)

    def shown(row: Row) -> Row:
        whole = {**row, **{key: _cell(grid[row["point"]][key]) for key in extra}}
        return {name: whole[name] for name in names}

    def work(todo: Sequence[str]) -> Generator[Row, None, None]:
        return _work([(name, grid[name]) for name in todo], hardware, workers, scheduler)

    with nullcontext() if path is None else locked(path):
        rows, resumed, rewritten = fill(list(grid), names, path, shown, work, on_progress)
    return SweepResult(columns=tuple(names), rows=rows, resumed=resumed, warnings=(*warnings, *rewritten))


def _read_axes(vary: Axes) -> dict[str, list[Any]]:
    pairs: list[tuple[str, Any]] = list(vary.items()) if isinstance(vary, Mapping) else []
    for text in () if isinstance(vary, Mapping) else [vary] if isinstance(vary, str) else vary:
        if "=" not in text:
            raise InputError(f"--vary {excerpt(text)}: write an option and its values, such as context=1k,2k.")
        pairs.append((text.partition("=")[0], text.partition("=")[2]))
    known = ("model", *(key for key in options_of("sweep") if key in options_of("plan")), *_ALIASES)
    axes: dict[str, list[Any]] = {}
    for typed, given in pairs:
        key = choose(typed, dict.fromkeys(known), "--vary")
        values = [part.strip() for part in given.split(",") if part.strip()] if isinstance(given, str) else list(given)
        if not values:
            raise InputError(f"--vary {key} has no values.")
        if any(isinstance(value, str) and re.fullmatch(r"0\d\d\D*", value) for value in values[1:]):
            raise InputError(f"--vary {key}: commas separate the values, so write thousands without them: 2048 or 2k.")
        axis = axes.setdefault(_ALIASES.get(key, key), [])
        axis += {str(value): value for value in values if value not in axis}.values()
    if not axes:
        raise InputError("Give at least one axis, such as --vary context=1k,2k.")
    if (size := math.prod(map(len, axes.values()))) > MAX_SWEEP_POINTS:
        raise InputError(f"The grid has {size:,} points, and the limit is {MAX_SWEEP_POINTS:,}.")
    return axes


def _at(fixed: Mapping[str, Any], varied: Mapping[str, Any]) -> dict[str, Any]:
    """A varied option replaces a fixed one, but for `set`, whose changes add up."""
    if "set" in varied and isinstance(fixed.get("set"), list | tuple):
        return {**fixed, **varied, "set": [*fixed["set"], varied["set"]]}
    return {**fixed, **varied}


def _deployment(options: Mapping[str, Any], hardware: Sequence[str]) -> Deployment:
    """Options that are for the grid's other hardware are left out."""
    own = options_by_hardware(options, hardware)[hardware.index(os.fspath(options["hw"]))]
    return read_deployment(own.pop("model"), own)


def _check(
    points: Sequence[Mapping[str, Any]], axes: Mapping[str, Sequence[Any]], hardware: Sequence[str]
) -> list[str]:
    """Refuse, before any work, a value that makes sense at no point. Returns the warnings that were met."""
    warnings: list[str] = []
    stride = len(points)
    for values in axes.values():
        stride //= len(values)
        for index in range(len(values)):
            starts = range(index * stride, len(points), stride * len(values))
            errors = []
            holding = [points[start + step] for start in starts for step in range(stride)]
            # A GPU ignores a wafer's options, so the value must pass on every piece of hardware.
            for hw in dict.fromkeys(os.fspath(each["hw"]) for each in holding):
                for each in islice((each for each in holding if os.fspath(each["hw"]) == hw), _MOST_TRIED):
                    try:
                        warnings += _deployment(each, hardware).warnings
                        break
                    except InputError as error:
                        errors.append(error)
                else:
                    raise errors[-1]
    return list(dict.fromkeys(warnings))


def _names(points: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A point is named by its options and by what their files hold, so that an edited file is not taken for the old."""
    configs: dict[str, str] = {}

    def config(model: ModelArgument) -> str:
        if str(model) not in configs:
            configs[str(model)] = sweep_rows.digest("", read_model(model, {}).config)
        return configs[str(model)]

    @cache
    def device(hw: str) -> str:
        return sweep_rows.digest("", vars(load_device(hw)))

    for each in points:
        models = [config(each[key]) for key in ("model", "draft") if key in each]
        yield sweep_rows.digest("p", {key: _cell(value) for key, value in each.items()}, models, device(each["hw"]))


def _cell(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _work(
    points: Sequence[tuple[str, Mapping[str, Any]]], hardware: Sequence[str], jobs: int, scheduler: str | None
) -> Generator[Row, None, None]:
    refused = []

    def tasks() -> Iterator[SweepTask]:
        for name, options in points:
            try:
                yield SweepTask(name, _deployment(options, hardware))
            except InputError as error:
                asked: Row = {"model": file_name(options["model"]), "hardware": os.fspath(options["hw"])}
                for key in ("context", "prompt_len", "output_len", "users"):
                    with suppress(KeyError, InputError):
                        asked[key] = parse_count(options[_ALIASES.get(key, key)], key)
                refused.append(failed_row(name, asked, "bad_options", error))

    yield from run_all(plan_point, tasks(), min(jobs, len(points)), scheduler)
    yield from refused
