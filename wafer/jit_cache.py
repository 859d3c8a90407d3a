"""Numba's cache of machine code on disk, made to heal: an entry that cannot be read is compiled again."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _HealingCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A file that is cut short, or names a type of another release, can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # On a full disk the code still runs.
            super().save_overload(signature, compiled)


def with_disk_cache(compiler: Any, function: Any) -> Any:
    """Give a dispatcher or a `CFunc` that has compiled nothing yet its cache, if any folder for one is writable."""
    with suppress(RuntimeError):
        compiler._cache = _HealingCache(function)
    return compiler


def cached_njit(function: _Function) -> _Function:
    """Compile a function on first use, without the GIL."""
    return cast(_Function, with_disk_cache(njit(nogil=True)(function), function))
