"""From what a user typed to the token ids of each sequence."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.files import read_text
from waferscale.common.flags import flag
from waferscale.common.units import parse_ids
from waferscale.models.checkpoint.tokenizer import Tokenizer

DEFAULT_PROMPT = "A wafer is"


@dataclass(frozen=True)
class Prompt:
    text: str | None
    ids: tuple[int, ...]


def gather(prompt: Any, prompt_file: Any, prompt_ids: Any) -> list[str | tuple[int, ...]]:
    """Gather the prompts: texts, then files, then lists of ids. Each argument is one prompt or a sequence of them."""
    one_list = isinstance(prompt_ids, Sequence) and len(prompt_ids) > 0 and isinstance(prompt_ids[0], int)
    ids = [prompt_ids] if one_list else _each(prompt_ids)
    return [
        *_each(prompt),
        # Editors end a file with a newline that its writer did not mean as part of the prompt.
        *(read_text(path).removesuffix("\n") for path in _each(prompt_file)),
        *(parse_ids(each if isinstance(each, str) else ",".join(map(str, each)), flag("prompt_ids")) for each in ids),
    ]


def encode(typed: Sequence[str | tuple[int, ...]], tokenizer: Tokenizer | None, chat: bool, vocab: int) -> list[Prompt]:
    if chat and not all(isinstance(each, str) for each in typed):
        raise InputError(
            f"{flag('chat')} wraps a text in the chat template, so it cannot be used with {flag('prompt_ids')}."
        )
    prompts = []
    for each in typed or [DEFAULT_PROMPT if tokenizer else (0,)]:
        if not isinstance(each, str):
            prompts.append(Prompt(None, each))
        elif tokenizer is None:
            raise InputError(
                f"This model has no tokenizer.json, so it cannot read a text. Pass {flag('prompt_ids')} instead."
            )
        elif not each or not (ids := tokenizer.chat(each) if chat else tokenizer.encode(each)):
            raise InputError(f"The prompt is empty. Give {flag('prompt')} some text to continue.")
        else:
            prompts.append(Prompt(each, tuple(ids)))
        if (highest := max(prompts[-1].ids)) >= vocab:
            raise InputError(f"Token id {highest:,} is outside the model's vocabulary, whose ids end at {vocab - 1:,}.")
    return prompts


def _each(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | os.PathLike) else list(value)
