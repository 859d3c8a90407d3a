"""Read a column of times, as numbers or as dates. What could be read in two ways is refused."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.units import parse_number
from waferscale.planner.serving.traffic import Seconds

SECONDS_IN = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "milliseconds": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIX_TIME_FROM = {"ns": 1e17, "us": 1e14, "ms": 1e11}
"""Unix times of this century are told apart by their size."""
_SPREADSHEET_DAYS = 36_526, 73_051
"""A spreadsheet stores the years 2000 to 2099 as these numbers of days."""
_DAY_S = 86_400
_CLOCK = re.compile(
    r"(?P<date>.*?)[T ,_]*(?<!\d)(?P<h>[01]?\d|2[0-3]):(?P<m>[0-5]\d):(?P<s>[0-5]\d(?:[.,]\d+)?) ?(?P<half>[AP]M)? ?"
    r"(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_h>\d\d):?(?P<zone_m>\d\d)?)?",
    re.IGNORECASE,
)
_MONTHS = ("%b", "%B")
_DATES = (
    *("%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y"),
    *(order.format(month) for month in _MONTHS for order in ("%d {} %Y", "%d {} %y", "{} %d %Y", "%a %d {} %Y")),
)


class BadTime(InputError):
    def __init__(self, index: int, value: str, reason: str) -> None:
        super().__init__(f"the time {excerpt(value)} {reason}.")
        self.index = index


def read_times(values: Sequence[str], unit: str | None, separator: str) -> tuple[Seconds, str]:
    """Return seconds from any origin, and the way that they were read. `unit` is what the column's name says."""
    if ":" in values[0]:
        return _dates(values), "dates"
    numbers = _numbers(values, separator)
    low, high = numbers.min(), numbers.max()
    if unit is None and _SPREADSHEET_DAYS[0] < low < high < min(low + 31, _SPREADSHEET_DAYS[1]):
        advice = "Format the column as a date with seconds, or name it time_s"
        raise BadTime(0, values[0], f"may be a spreadsheet's count of days. {advice}")
    unit = unit or next((name for name, least in _UNIX_TIME_FROM.items() if low >= least), "s")
    return (numbers - low) * SECONDS_IN[unit], "seconds" if SECONDS_IN[unit] == 1 else unit


def _numbers(values: Sequence[str], separator: str) -> Seconds:
    commas = [at for at, value in enumerate(values) if "," in value]
    if any(not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", values[at]) for at in commas):
        values = [value.replace(".", "").replace(",", ".") if "," in value else value for value in values]
    elif commas and separator == ";":
        raise BadTime(commas[0], values[commas[0]], "is ambiguous: write it with no comma, and a point before decimals")
    with suppress(ValueError):
        if np.isfinite(numbers := np.array(values, dtype=np.float64)).all():
            return numbers
    numbers = np.empty(len(values))
    for at, value in enumerate(values):
        try:
            numbers[at] = parse_number(value, "time", least=-1e30, most=1e30)
        except InputError:
            raise BadTime(at, value, "is neither a number nor a date with its time of day") from None
    return numbers


def _dates(values: Sequence[str]) -> Seconds:
    """The day and the month may come in either order, so every format that reads all the dates must agree."""
    clock_s, dates = np.empty(len(values)), []
    for at, value in enumerate(values):
        if not (match := _CLOCK.fullmatch(" ".join(value.split()))):
            example = "such as 2024-05-31 18:15:46.68. A spreadsheet saves only the part that its cell shows"
            raise BadTime(at, value, f"is not a date with hours, minutes and seconds, {example}")
        hours = int(match["h"]) % 12 + 12 * (match["half"].upper() == "PM") if match["half"] else int(match["h"])
        zone_minutes = 60 * int(match["zone_h"] or 0) + int(match["zone_m"] or 0)
        minutes = 60 * hours + int(match["m"]) + (zone_minutes if match["sign"] == "-" else -zone_minutes)
        clock_s[at] = 60 * minutes + float(match["s"].replace(",", "."))
        dates.append(match["date"])
    if not any(dates):
        if len(back := np.flatnonzero(np.diff(clock_s) < -_DAY_S / 2)):
            raise BadTime(back[0] + 1, values[back[0] + 1], "may be on the next day: give each time its date")
        return clock_s
    distinct, formats = list(dict.fromkeys(dates)), list(_DATES)
    for date in distinct:
        if not (formats := [each for each in formats if _day(date, each)]):
            raise BadTime(at := dates.index(date), values[at], "has no date like the others, or like 2024-05-31")
    for date in distinct:
        if len({_day(date, each) - _day(distinct[0], each) for each in formats}) > 1:
            reason = "is ambiguous: the day or the month may come first. Write dates as 2024-05-31"
            raise BadTime(at := dates.index(date), values[at], reason)
    days = np.array([_day(date, formats[0]) for date in dates])
    return np.asarray((days - days.min()) * _DAY_S + clock_s)


@lru_cache(maxsize=4096)
def _day(date: str, pattern: str) -> int:
    """Return the day's ordinal, or 0 if the date does not have this format."""
    try:
        return datetime.strptime(re.sub(r"[-/., ]+", " ", date).strip(), pattern).toordinal()
    except ValueError:
        return 0
