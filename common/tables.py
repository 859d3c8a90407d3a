"""Strict reading of the tables in our own file formats: nothing misspelt is ignored."""

from collections.abc import Collection
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.names import suggest
from waferscale.common.units import parse_count


def check_format(table: dict[str, Any], where: str, newest: int) -> int:
    """Return the file's `format` version. Call this first: a newer file's new keys are not misspellings."""
    if "format" not in table:
        raise InputError(f"{where}: the key 'format' is missing. Add it at the top, with the value {newest}.")
    version = parse_count(table["format"], f"{where}: format version")
    if version > newest:
        raise InputError(
            f"{where} has format {version}, newer than the format {newest} that this release reads. Upgrade waferscale."
        )
    return version


def check_table(
    value: object, where: str, *, required: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, Any]:
    """Return `value` as a table that has every required key and no unknown one."""
    if not isinstance(value, dict):
        raise InputError(f"{where} must be a table of keys and values, not {excerpt(value)}.")
    for key in value:
        if key not in required and key not in optional:
            raise InputError(
                f"{where}: unknown key {excerpt(key)}. {suggest(key, dict.fromkeys([*required, *optional]))}"
            )
    if missing := [repr(key) for key in required if key not in value]:
        raise InputError(f"{where}: missing {'keys' if len(missing) > 1 else 'key'} {', '.join(missing)}.")
    return value


def check_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} must be text in quotes, not {excerpt(value)}.")
    return value
