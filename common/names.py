"""Matching a name that someone typed to the names on offer."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt

_SEPARATORS = re.compile(r"[\s_\-\u2010-\u2015\u2212]+")
_MOST_LISTED = 40
_LONGEST_COMPARED = 100


def choose(value: str, options: Iterable[str], what: str) -> str:
    """Return the option that `value` names, in any case and with any spaces, hyphens and underscores."""
    names = list(options)
    if (name := find(value, names)) is not None:
        return name
    raise InputError(f"{what}: {excerpt(value)} is not known. {suggest(value, names)}")


def find(value: str, options: Iterable[str]) -> str | None:
    """Match as `choose` does, but return None unless exactly one option matches."""
    names = list(options)
    if value in names:
        return value
    wanted = _fold(value)
    matches = {name for name in names if _fold(name) == wanted}
    return matches.pop() if len(matches) == 1 else None


def suggest(value: str, options: Iterable[str]) -> str:
    """End a message about an unknown name with the nearest option, if one is near, and the choices."""
    names = list(options)
    folded = {_fold(name): name for name in names}
    near = difflib.get_close_matches(_fold(value)[:_LONGEST_COMPARED], folded, n=1)
    hint = f"Did you mean {folded[near[0]]!r}? " if near else ""
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"{hint}Choose from: {', '.join(names[:_MOST_LISTED])}{more}."


def _fold(name: str) -> str:
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", str(name))).casefold()
