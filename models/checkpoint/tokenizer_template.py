"""A program that renders one chat template: a JSON request on standard input, a JSON answer on standard output.

A template is code from a stranger. Jinja's sandbox keeps it from Python's internals, but bounds neither its time nor
its memory, so `Tokenizer.chat` runs this file as a process of its own.
"""

import contextlib
import json
import re
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MEMORY_BYTES = 2**30
# `generation` marks the assistant's turns for training, and renders as its content, just as an empty `with` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which has no place in a prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, variables: dict[str, Any], max_characters: int) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    text = ""
    for piece in environment.from_string(_GENERATION_TAG.sub(r"\1with", template)).generate(variables):
        text += piece
        if len(text) > max_characters:
            _refuse(f"it writes more than {max_characters:,} characters")
    return text


def _main() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    try:
        answer = {"text": _render(**json.load(sys.stdin))}
    except Exception as error:  # a template can raise anything
        answer = {"error": str(error)[:300] or type(error).__name__}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()
