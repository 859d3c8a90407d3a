"""What each column of a trace holds, by the names that tools and APIs give it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt


class Role(StrEnum):
    TIME = "time"
    DATE = "date"
    INPUT = "input tokens"
    OUTPUT = "output tokens"
    CACHED = "cached tokens"
    CACHE_READ = "tokens read from the cache"
    CACHE_WRITE = "tokens written to the cache"
    HASHES = "block hashes"
    TOKEN_IDS = "token ids"
    SESSION = "session"
    DELAY = "delay"
    CHAT = "chat"


UNITS = {"s": "s", "sec": "s", "seconds": "s", "ms": "ms", "milliseconds": "ms", "us": "us", "ns": "ns"}
"""The name of a time may end in its unit."""

# Where a trace has several columns for a role, a name of an earlier group is taken. `prompt` is often the text itself.
_GROUPS = {
    Role.TIME: (
        "timestamp time arrival arrivaltime arrivedat datetime",
        "requeststart requeststarttime starttime startedat created createdat ts",
    ),
    Role.DATE: ("date",),
    Role.INPUT: (
        "inputtokens inputlen inputlength inputtoks inputsequencelength prompttokens promptlen "
        "contexttokens requesttokens numprefilltokens isl",
        "prompttokencount inputtokencount numinputtokens numprompttokens usageprompttokens usageinputtokens "
        "tokensin tokensprompt",
        "promptlength",  # Beside a count of tokens, this is one of characters.
        "input prompt",
    ),
    Role.OUTPUT: (
        "outputtokens outputlen outputlength outputtoks outputsequencelength completiontokens generatedtokens "
        "responsetokens numdecodetokens osl",
        "candidatestokencount outputtokencount numoutputtokens tokensout tokenscompletion",
        "usagecompletiontokens usageoutputtokens",
        "output",
    ),
    Role.CACHED: (
        "cachedtokens prefixlen",
        "cachedinputtokens inputcachedtokens cachedprompttokens promptcachehittokens cachedcontenttokencount "
        "prompttokensdetailscachedtokens inputtokensdetailscachedtokens usageprompttokensdetailscachedtokens "
        "usageinputtokensdetailscachedtokens usagepromptcachereadtokens cacheread "
        "numcachedtokens tokenscached",
    ),
    Role.CACHE_READ: ("cachereadinputtokens usagecachereadinputtokens", "cachereadtokens"),
    Role.CACHE_WRITE: (
        "cachecreationinputtokens cachewriteinputtokens usagecachecreationinputtokens",
        "cachecreationtokens cachewritetokens",
    ),
    Role.HASHES: ("hashids",),
    Role.TOKEN_IDS: ("inputtokids prompttokenids",),
    Role.SESSION: ("sessionid", "xcorrelationid", "conversationid"),
    Role.DELAY: ("delay",),
    Role.CHAT: ("parentchatid",),
}
_NAMES = {
    name + unit: (role, rank)
    for role, groups in _GROUPS.items()
    for rank, group in enumerate(groups)
    for name in group.split()
    for unit in (("", *UNITS) if role in (Role.TIME, Role.DELAY) else ("",))
}
_COUNTS = (Role.INPUT, Role.OUTPUT, Role.CACHED, Role.CACHE_READ, Role.CACHE_WRITE)
_SUMMED = ("nummodelrequests", "nrequests", "requestcount")
_LIKE_A_COUNT = re.compile(r"tokens|toks|tokencount|(len|length)$|^cached$")
_ACCOUNTED_FOR = re.compile(
    r"total(tok|len)|max|details|ephemeral|^metrics|cachemiss|(tokens|toks)(per|s$|sec)|cost|price"
)
"""A sum, a limit, a rate, a price, or a part of a count that is used."""

Path = tuple[str, ...]
"""A column's name, after those of the JSON objects that hold it."""


@dataclass(frozen=True)
class Columns:
    paths: dict[Role, Path]
    unused: tuple[str, ...]
    """These look like counts of tokens."""

    @property
    def missing(self) -> list[Role]:
        """A turn of a session may leave its time out."""
        timed = self.paths.keys() & {Role.TIME, Role.SESSION}
        return [
            *([] if timed else [Role.TIME]),
            *(role for role in (Role.INPUT, Role.OUTPUT) if role not in self.paths),
        ]

    @property
    def input_leaves_out_cache(self) -> bool:
        """Anthropic's input_tokens does. A proxy that gives prompt_tokens beside the same counts has added them in."""
        names = {role: name_of(path) for role, path in self.paths.items()}
        return "inputtokens" in names.get(Role.INPUT, "") and any(
            "input" in names.get(role, "") for role in (Role.CACHE_READ, Role.CACHE_WRITE)
        )

    def require(self, where: str) -> "Columns":
        if self.missing:
            raise unnamed(where, self.missing)
        return self


def unnamed(where: str, roles: list[Role]) -> InputError:
    return InputError(
        f"{where}: no column or key is named for the {' or the '.join(roles)}. A trace needs the columns time, "
        "input_tokens and output_tokens, or those of a format in docs/serving.md."
    )


def name_of(path: Path) -> str:
    """Fold away letter case, punctuation and the enclosing objects. AIPerf wraps each number as a `value`."""
    parts = ".".join(path).split(".")
    names = [_fold(part) for part in parts if part != "value"] or [""]
    return whole if (whole := "".join(names)) in _NAMES else names[-1]


def unit_of(name: str) -> str | None:
    return next((UNITS[unit] for unit in UNITS if name.endswith(unit) and name.removesuffix(unit) in _NAMES), None)


def find_columns(example: Mapping[Path, Any], where: str) -> Columns:
    """Give each role its column, from the names and the values of one row."""
    found: dict[Role, list[tuple[int, int, Path]]] = {}
    for path in example:
        if name_of(path) in _SUMMED:
            raise InputError(f"{where}: {_shown(path)} shows that each row sums many requests. A trace lists each one.")
        if known := _NAMES.get(name_of(path)):
            found.setdefault(known[0], []).append((known[1], ".".join(path).count("."), path))
    paths = {}
    for role, candidates in found.items():
        first, *others = sorted(candidates, key=lambda each: each[:2])
        for other in others:
            # Beside an API's `created`, a log's `time` may be how long the request took.
            if other[:2] == first[:2] or (name_of(first[2]) == "time" and name_of(other[2]).startswith("created")):
                raise InputError(f"{where}: both {_shown(first[2])} and {_shown(other[2])} give the {role}. Keep one.")
        paths[role] = first[2]
    if Role.TIME not in paths and Role.DATE in paths:
        paths[Role.TIME] = paths.pop(Role.DATE)

    def is_unused_count(path: Path, value: Any) -> bool:
        if path in paths.values() or _ACCOUNTED_FOR.search(_fold("".join(path))):
            return False
        if isinstance(value, list) or re.search(r"[^\d\W]", str(value or "")):
            return False
        if (role := _NAMES.get(name_of(path), (None,))[0]) in _COUNTS:
            return bool(value) and value != example[paths[role]]
        return bool(_LIKE_A_COUNT.search(name_of(path)))

    return Columns(paths, tuple(_shown(path) for path, value in example.items() if is_unused_count(path, value)))


def _fold(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()


def _shown(path: Path) -> str:
    return excerpt(".".join(path).strip())
