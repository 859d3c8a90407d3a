"""Read a trace of requests: the CSV of Azure or BurstGPT, the JSON Lines of Mooncake, or a user's own."""

import csv
import json
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from waferscale.common.errors import InputError
from waferscale.common.files import PathLike, read_text
from waferscale.common.format import counted, excerpt, plain_text
from waferscale.common.limits import MAX_CONTEXT, MAX_REQUESTS, MAX_TRACE_BYTES
from waferscale.common.units import parse_count
from waferscale.planner.serving.timestamps import SECONDS_IN, BadTime, read_times
from waferscale.planner.serving.traffic import BLOCK_TOKENS, Traffic

_TIMES = ("timestamp", "time", "arrival", "arrivaltime", "arrivedat", "datetime")
_NAMES = {
    "time": {name + unit for name in _TIMES for unit in ("", *SECONDS_IN)},
    "input tokens": {"contexttokens", "requesttokens", "numprefilltokens", "isl"},
    "output tokens": {"generatedtokens", "responsetokens", "completiontokens", "numdecodetokens", "osl"},
    "cached tokens": {"cachedtokens", "prefixlen"},
    "block hashes": {"hashids"},
}
for _role, _stems in (("input tokens", ("input", "prompt")), ("output tokens", ("output",))):
    _NAMES[_role] |= {stem + ending for stem in _stems for ending in ("", "tokens", "len", "length")}
_REQUIRED = ("time", "input tokens", "output tokens")
_EXPECTED = "A trace needs the columns time, input_tokens and output_tokens, or those of Azure, BurstGPT or Mooncake."
_HEADER_WITHIN = 100


@dataclass(frozen=True)
class _Table:
    columns: dict[str, str]
    """The folded name of the column that has each role."""
    rows: Iterator[tuple[int, dict[str, Any]]]
    """Each has its line number, and its values by role."""
    separator: str = ","


def read_trace(path: PathLike) -> tuple[Traffic, str]:
    """Return the requests in the order of their times, and how the times were read. A bad row is named by its line."""
    name, lines = plain_text(os.fspath(path)), read_text(path, most_bytes=MAX_TRACE_BYTES).split("\n")
    is_json = any(line.lstrip().startswith(("{", "[{")) for line in lines[:_HEADER_WITHIN])
    table = _json_lines(lines, name) if is_json else _csv(lines, name)
    numbers, prompts, outputs, prefixes = (array("q") for _ in range(4))
    times: list[str] = []
    blocks: list[Sequence[int]] = []
    for line, row in table.rows:
        if len(times) == MAX_REQUESTS:
            raise InputError(f"{name} is too long: the limit is {MAX_REQUESTS:,} requests. Replay its busiest hours.")
        try:
            prompt, cached = _tokens(row, "input tokens"), _tokens(row, "cached tokens")
            if cached > prompt:
                raise InputError(f"its {cached:,} cached tokens are more than its {prompt:,} input tokens.")
            outputs.append(_tokens(row, "output tokens"))
            blocks.append(_hashes(row.get("block hashes"), prompt))
        except InputError as error:
            raise InputError(f"{name}, line {line}: {error}") from None
        numbers.append(line)
        times.append(str(row["time"]).strip())
        prompts.append(prompt)
        prefixes.append(max(0, min(cached, prompt - 1)))
    if not times:
        raise InputError(f"{name} has a header, but no requests.")
    try:
        seconds, reading = read_times(times, _time_unit(table.columns), table.separator)
    except BadTime as error:
        raise InputError(f"{name}, line {numbers[error.index]}: {error}") from None
    order = np.argsort(seconds, kind="stable")
    prompt_len, output_len, prefix_len = (np.array(tokens)[order] for tokens in (prompts, outputs, prefixes))
    hashed = [blocks[index] for index in order] if any(blocks) else None
    return Traffic(seconds[order] - seconds.min(), prompt_len, output_len, prefix_len, hashed), reading


def _csv(lines: list[str], name: str) -> _Table:
    """The header is the first row that names the columns, with any separator. What stands above it is a title."""
    nearest: dict[str, int] = {}
    for start, line in islice(((at, line) for at, line in enumerate(lines) if line.strip()), _HEADER_WITHIN):
        for separator in ",;\t|":
            header = line.split(separator)
            found = _roles(header, f"{name}, line {start + 1}")
            if all(role in found for role in _REQUIRED):
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                found = _roles(header, name)
                columns = {role: _fold(header[at]) for role, at in found.items()}
                return _Table(columns, _csv_rows(lines, start + 1, separator, header, found, name), separator)
            nearest = max(nearest, found, key=len)
    raise _no_header(name, nearest)


def _csv_rows(
    lines: list[str], start: int, separator: str, header: list[str], roles: dict[str, int], name: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    ended = (line + "\n" for line in islice(lines, start, None))
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    date = next((at for at, column in enumerate(header) if _fold(column) == "date"), None)
    width, line = max(*roles.values(), date or 0) + 1, start + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[len(header) :]).strip():
                    raise csv.Error(f"it has {counted(len(cells), 'cell')}, and the header has {len(header)}")
                row = {role: cells[at] for role, at in roles.items()}
                if date is not None and row["time"].find(":") in (1, 2):
                    row["time"] = f"{cells[date]} {row['time']}"
                yield line, row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}.") from None


def _json_lines(lines: list[str], name: str) -> _Table:
    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError):
                    value = None
                if not isinstance(value, dict):
                    raise InputError(f"{name}, line {number}: in JSON Lines, each line is one whole object, {{...}}.")
                yield number, value

    known: dict[tuple[str, ...], dict[str, str]] = {}

    def keys(number: int, value: dict[str, Any]) -> dict[str, str]:
        if (given := tuple(value)) not in known:
            where = f"{name}, line {number}"
            found = _roles(given, where)
            if not all(role in found for role in _REQUIRED):
                raise _no_header(where, found)
            known[given] = {role: given[at] for role, at in found.items()}
            if len({_fold(each["time"]) for each in known.values()}) > 1:
                raise InputError(f"{where}: the time has another key than in the lines above.")
        return known[given]

    columns = {role: _fold(key) for role, key in keys(*next(objects())).items()}
    rows = ((number, {role: value[key] for role, key in keys(number, value).items()}) for number, value in objects())
    return _Table(columns, rows)


def _roles(header: Iterable[str], where: str) -> dict[str, int]:
    """Find the position of the column that has each role."""
    found: dict[str, list[int]] = {}
    header = list(header)
    for at, column in enumerate(map(_fold, header)):
        for role in (role for role, names in _NAMES.items() if column in names):
            found.setdefault(role, []).append(at)
    for role, (first, *others) in found.items():
        if others:
            raise InputError(
                f"{where}: both {excerpt(header[first])} and {excerpt(header[others[0]])} give the {role}."
            )
    return {role: positions[0] for role, positions in found.items()}


def _no_header(where: str, found: dict[str, int]) -> InputError:
    missing = " or the ".join(role for role in _REQUIRED if role not in found)
    return InputError(f"{where}: no column or key is named for the {missing}. {_EXPECTED}")


def _fold(column: str) -> str:
    return re.sub(r"[\W_]+", "", column).casefold()


def _time_unit(columns: dict[str, str]) -> str | None:
    """The unit is the end of the column's name, as in `time_ms`. Under Mooncake's names it is milliseconds."""
    if columns["time"] in _TIMES:
        return "ms" if (columns["time"], columns["input tokens"]) == ("timestamp", "inputlength") else None
    return next(unit for unit in SECONDS_IN if columns["time"].removesuffix(unit) in _TIMES)


def _tokens(row: dict[str, Any], role: str) -> int:
    value = row.get(role)
    if role not in _REQUIRED and value in (None, ""):
        return 0
    text = str(value)
    if len(text) < 8 and text.isdecimal():
        return int(text)
    return parse_count(text, role, least=0, most=MAX_CONTEXT)


def _hashes(value: Any, prompt_len: int) -> Sequence[int]:
    if value in (None, ""):
        return ()
    try:
        hashes = array("q", map(hash, json.loads(value) if isinstance(value, str) else value))
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"the block hashes, {excerpt(value)}, are not a list of ids such as [0, 1, 2].") from None
    if len(hashes) > -(-prompt_len // BLOCK_TOKENS):
        raise InputError(f"{len(hashes):,} hashes are too many for {prompt_len:,} tokens, at {BLOCK_TOKENS} a block.")
    return hashes
