"""Reads answers as people type them, such as `about 1,200 cycles` or `the Tree.`, and formats numbers for lessons."""

import math
import re
import unicodedata
from collections.abc import Sequence

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.names import choose

_DIGITS = r"(?:\d{1,3}(?:[,_ ]\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(rf"(-?(?:0,\d+|{_DIGITS}(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d+)?)(?: ?/ ?(\d+))? ?(%|[a-z]*)")
_SQUARE = re.compile(rf"({_DIGITS}) ?(?:(?:\^|\*\*) ?2\b|squared)")
_RECTANGLE = re.compile(rf"({_DIGITS}) ?(?:[x×*]|by) ?({_DIGITS})")
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_SCALES = {"hundred": 100, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "billion": 1e9}
_SCALES |= {"%": 0.01, "percent": 0.01, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def read_number(text: str, unit: str = "") -> float:
    """Read the one number in the text. Words around it are ignored, unless they scale it.

    Where the unit is cores, a rectangle such as 8x4 stands for its cores. Otherwise a square stands for its side.
    """
    folded = unicodedata.normalize("NFKC", text.replace("²", "^2")).casefold().replace("−", "-")
    folded = _SQUARE.sub(r"\1x\1", folded)
    if unit == "cores":
        folded = _RECTANGLE.sub(lambda sides: repr(read_number(sides[1]) * read_number(sides[2])), folded)
    if not re.search(r"\d", folded):
        folded = " ".join(str(_WORDS.index(w)) if w in _WORDS else w for w in re.findall(r"\w+|%", folded))
    numbers = set()
    for digits, below, word in _NUMBER.findall(folded):
        thousands = "" if re.match(r"-?0,", digits) else re.sub(r"[,_ ](?=\d{3}(?!\d))", "", digits)
        value = float((thousands or digits).replace(",", ".")) / (float(below or 1) or math.nan)
        numbers.add(value * (1 if unit == "%" and word in ("%", "percent") else _SCALES.get(word, 1)))
    if len(numbers) != 1 or not math.isfinite(number := numbers.pop()):
        raise InputError(f"{excerpt(text)} is not one number. Write it as, say, 1,200 or 1.2k or 1/8.")
    return number


def amount(value: float | str, unit: str = "") -> str:
    """Format a value with its unit: to three significant digits or a whole number, and never with an exponent."""
    if isinstance(value, str):
        return value
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    number = f"{value:,.{decimals}f}".rstrip("0").rstrip(".") if decimals else f"{value:,.0f}"
    return number + unit if unit in ("", "%") else f"{number} {unit}"


def read_choice(text: str, choices: Sequence[str]) -> str:
    """Return the one choice that the text names, or begins."""
    typed = re.sub(r"\W", "", text.casefold())
    folded = {re.sub(r"\W", "", choice.casefold()): choice for choice in choices}
    named = [choice for key, choice in folded.items() if typed and (key in typed or key.startswith(typed))]
    return named[0] if len(named) == 1 else choose(text, choices, "Your guess")
