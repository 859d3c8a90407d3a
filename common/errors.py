"""The errors that reach users as a message, never as a traceback."""

from typing import Any


class WaferscaleError(Exception):
    """Base of every error that waferscale raises on purpose. The command exits with status 1."""


class InputError(WaferscaleError):
    """Bad input. The message names the cause and, where it can, the fix. The command exits with status 2."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a search, and `result` is the best that it had found. The command shows it, with status 130."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result
