"""The one place that parses counts, sizes, meshes, clocks and rates, as people type them.

Each parser takes the value and `what`, the option or key that its message names. What could be read in two ways is
refused, never guessed.
"""

import math
import re
import unicodedata
from collections.abc import Mapping
from fractions import Fraction

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_BYTES, MAX_CLOCK_HZ, MAX_COUNT, MAX_MESH_SIDE

Typed = str | int | float
"""A value from the command line, a file or a Python call."""

_LONGEST_QUANTITY = 100
_QUANTITY = re.compile(r"([+-]?)(\.?[0-9](?:[0-9.,_' ]*[0-9])?\.?)([eE][+-]?[0-9]{1,3})? ?([^0-9]*)")
_DIGITS = re.compile(r"([1-9][0-9]{0,2}([,' ])[0-9]{3}(\2[0-9]{3})*|[0-9]+(_[0-9]+)*|)(\.[0-9]*)?")
_BANDWIDTH = re.compile(r"([kmgtp]i?|)(bits?|bytes?|b)(/s|/sec|ps)", re.IGNORECASE)

_DECIMAL = {prefix: 1000**power for power, prefix in enumerate(("", "k", "m", "g", "t", "p"))}
_BINARY = {prefix: 1024**power for power, prefix in enumerate(("ki", "mi", "gi", "ti", "pi"), start=1)}
_PREFIXES = _DECIMAL | _BINARY
_COUNT_UNITS = {"": 1, "k": 2**10, "ki": 2**10, "m": 2**20, "mi": 2**20}
_BYTE_UNITS = {"": 1, "byte": 1, "bytes": 1} | {prefix + "b": scale for prefix, scale in _PREFIXES.items()}
_HERTZ_UNITS = {"": 1} | {prefix + "hz": scale for prefix, scale in _DECIMAL.items()}
_SECOND_UNITS = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), Fraction(1)),
    **dict.fromkeys(("us", "\u03bcs"), Fraction(1, 10**6)),
    "ms": Fraction(1, 10**3),
    "ns": Fraction(1, 10**9),
    "min": Fraction(60),
    "h": Fraction(3600),
}
# A bare number below this was meant in larger units: nobody clocks a core at 850 Hz or links wafers at 150 B/s.
_LEAST_BARE_RATE = 100_000


def parse_count(value: Typed, what: str, *, least: int = 1, most: int = MAX_COUNT) -> int:
    """Parse a whole number: `1024`, `1,024`, `1e6`. As for context lengths, `8k` is 8,192 and `1M` is 1,048,576."""
    expected = "a whole number such as 64, 1,024 or 8k"
    number, unit = _split(value, what, expected)
    return _whole(number * _scale(unit, _COUNT_UNITS, value, what, expected), value, what, least, most)


def parse_bytes(value: Typed, what: str, *, least: int = 0, most: int = MAX_BYTES) -> int:
    """Parse a size in bytes, in any case: `48KiB` is 49,152 and `48KB` is 48,000. Part of a byte is rounded down."""
    expected = "a size such as 49152, 48KiB or 44 GB"
    number, unit = _split(value, what, expected)
    if unit and unit.lower() in _DECIMAL:
        raise _refusal(
            value, what, f"is ambiguous: write {unit.upper()}iB for powers of 1,024 or {unit.upper()}B for 1,000"
        )
    scale = _scale(unit, _BYTE_UNITS | _BINARY, value, what, expected)
    size = number if scale == 1 else Fraction(math.floor(number * scale))
    return _whole(size, value, what, least, most, " bytes")


def parse_number(value: Typed, what: str, *, least: float = 0.0, most: float = MAX_COUNT) -> float:
    """Parse a finite number: `0.9`, `1e-4`, `23,000`, `5%`."""
    expected = "a number such as 2, 0.9 or 1e-4"
    number, unit = _split(value, what, expected)
    scale = _scale(unit, {"": Fraction(1), "%": Fraction(1, 100)}, value, what, expected)
    return _real(number * scale, value, what, least, most)


def parse_hertz(value: Typed, what: str) -> float:
    """Parse a clock in hertz: `1.1GHz`, `850 mhz`, `8.5e8`."""
    expected = "a clock such as 850MHz or 1.1GHz"
    number, unit = _split(value, what, expected)
    if not unit and 0 < number < _LEAST_BARE_RATE:
        raise _refusal(value, what, f"needs a unit: write {expected}")
    return _real(number * _scale(unit, _HERTZ_UNITS, value, what, expected), value, what, 1, MAX_CLOCK_HZ, " Hz")


def parse_seconds(value: Typed, what: str) -> float:
    """Parse a time in seconds: `5us`, `2 ms`, `0.5`."""
    expected = "a time such as 5us, 2 ms or 0.5 s"
    number, unit = _split(value, what, expected)
    return _real(number * _scale(unit, _SECOND_UNITS, value, what, expected), value, what, 0, MAX_COUNT, " s")


def parse_bandwidth(value: Typed, what: str) -> float:
    """Parse a bandwidth in bytes a second. Here alone case matters: `1.2 Tb/s` counts bits and `3.35 TB/s` bytes."""
    expected = "a bandwidth such as 150 GB/s (bytes) or 1.2 Tb/s (bits)"
    number, unit = _split(value, what, expected)
    if match := _BANDWIDTH.fullmatch(unit):
        prefix, base, per = match.groups()
        # In `gb/s` and `GBPS` the case of the b says nothing; `gbps` is bits by long custom.
        if len(base) == 1 and ((unit.islower() and per != "ps") or (unit.isupper() and per == "PS")):
            big = prefix.capitalize()
            raise _refusal(value, what, f"is ambiguous: write {big}B/s for bytes or {big}bit/s for bits")
        bits = base == "b" or base.lower().startswith("bit")
        number *= Fraction(_scale(prefix, _PREFIXES, value, what, expected), 8 if bits else 1)
    elif unit:
        raise _refusal(value, what, f"is not {expected}")
    elif 0 < number < _LEAST_BARE_RATE:
        raise _refusal(value, what, f"needs a unit: write {expected}")
    return _real(number, value, what, 1, MAX_BYTES, " bytes a second")


def parse_mesh(value: Typed, what: str) -> tuple[int, int]:
    """Parse a width and height: `64x64`, `64 × 64`, `64 by 64`, `[64, 64]`."""
    text = _text(value).lower()
    sides = re.split("[x×✕*]|by", text)
    if len(sides) == 1 and text.startswith(("(", "[")):
        sides = _items(text)
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise _refusal(value, what, "is not a mesh size: write width x height, such as 64x64")
    return (
        parse_count(sides[0].strip(), f"{what} width", most=MAX_MESH_SIDE),
        parse_count(sides[1].strip(), f"{what} height", most=MAX_MESH_SIDE),
    )


def parse_core(value: Typed, what: str) -> tuple[int, int]:
    """Parse a core's column and row, from 0: `3,4`, `(3, 4)`, `3 4`."""
    parts = _items(value)
    if len(parts) != 2:
        raise _refusal(value, what, "is not a core: write its column and row, such as 3,4")
    return (
        parse_count(parts[0], f"{what} x", least=0, most=MAX_MESH_SIDE - 1),
        parse_count(parts[1], f"{what} y", least=0, most=MAX_MESH_SIDE - 1),
    )


def parse_cores(value: Typed, what: str) -> tuple[tuple[int, int], ...]:
    """Parse one or more cores: `3,4;5,6`, `3,4 5,6`, `(3, 4), (5, 6)`."""
    text = _text(value)
    # A leading zero is refused: `0,01` is more likely a fraction with a decimal comma than the core at 0,1.
    pair = re.compile(r"\b(0|[1-9][0-9]{0,8})(?: ?, ?| )(0|[1-9][0-9]{0,8})\b")
    cores = tuple((int(x), int(y)) for x, y in pair.findall(text))
    if not cores or pair.sub("", text).strip("()[],; "):
        raise _refusal(value, what, "is not a list of cores: write each one's column and row, such as 3,4;5,6")
    return cores


def parse_ids(value: Typed, what: str) -> tuple[int, ...]:
    """Parse token ids: `1,2,3`, `1 2 3`, `[1, 2, 3]`. A comma always separates."""
    parts = _items(value)
    if not parts:
        raise InputError(f"{what} is empty: give token ids such as 1,2,3.")
    for part in parts:
        if not re.fullmatch("[0-9]{1,15}", part):
            raise _refusal(part, what, "is not a token id: ids are whole numbers from 0 to the vocabulary's last")
    return tuple(map(int, parts))


def _text(value: object) -> str:
    """Normalise full-width digits, odd spaces and typographic signs."""
    try:
        text = str(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return excerpt(value)
    if not text.isascii():
        # Superscripts and fractions stay as they are, to be refused: NFKC would turn a power of ten into 103.
        text = "".join(c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text)
    return " ".join(text.replace("\u2212", "-").replace("\u2019", "'").split())


def _items(value: Typed) -> list[str]:
    text = _text(value)
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    text = text.strip().removesuffix(",").strip()
    return re.split(" ?[,;] ?| ", text) if text else []


def _split(value: Typed, what: str, expected: str) -> tuple[Fraction, str]:
    """Split a quantity into its exact number and the unit after it."""
    text = _text(value)
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST_QUANTITY else None
    if not match:
        raise _refusal(value, what, f"is not {expected}")
    sign, digits, exponent, unit = match.groups(default="")
    if not _DIGITS.fullmatch(digits):
        reason = "is ambiguous: commas group thousands (1,024) and a point starts the decimals (1.5)"
        raise _refusal(value, what, reason if "," in digits else f"is not {expected}")
    return Fraction(sign + re.sub("[,_' ]", "", digits) + exponent), unit.replace(" ", "")


def _scale(unit: str, units: Mapping[str, int | Fraction], value: Typed, what: str, expected: str) -> int | Fraction:
    if unit.lower() not in units:
        raise _refusal(value, what, f"is not {expected}")
    return units[unit.lower()]


def _whole(number: Fraction, value: Typed, what: str, least: int, most: int, unit: str = "") -> int:
    if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", _text(value)):
        raise _refusal(value, what, "is ambiguous: a point starts the decimals, so write thousands without one")
    if number.denominator != 1:
        raise _refusal(value, what, f"is not a whole number{unit and ' of' + unit}")
    _check_range(number.numerator, value, what, least, most, unit)
    return number.numerator


def _real(number: Fraction, value: Typed, what: str, least: float, most: float, unit: str = "") -> float:
    # Compared as a float, so that "0.1" is within a bound of 0.1.
    try:
        real = float(number)
    except OverflowError:
        raise _refusal(value, what, "is too large to hold") from None
    _check_range(real, value, what, least, most, unit)
    return real


def _check_range(number: float, value: Typed, what: str, least: float, most: float, unit: str) -> None:
    if number < least:
        raise _refusal(value, what, f"is too small: it must be at least {least:,}{unit}")
    if number > most:
        raise _refusal(value, what, f"is too large: the limit is {most:,}{unit}")


def _refusal(value: object, what: str, reason: str) -> InputError:
    return InputError(f"{what}: {excerpt(value)} {reason}.")
