"""Apply what `tokenizer_config.json` says on top of `tokenizer.json`, as transformers does."""

from collections.abc import Iterator
from typing import Any

_SPACE = "\u2581"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def special_token(settings: dict[str, Any], key: str) -> str | None:
    """Settings spell a token such as `eos_token` as its text, or as a table with `content`."""
    return _content(settings.get(key)) if key.endswith("_token") else None


def llama_spacing(description: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Give the parts of a Llama 2 style tokenizer that say where a space goes before the text.

    The published files put one after every special token too. transformers does so only if `legacy` is set.
    """
    llama = str(settings.get("tokenizer_class")).removesuffix("Fast") == "LlamaTokenizer"
    if not llama or _SPACE not in str([description.get("normalizer"), description.get("pre_tokenizer")]):
        return {}
    scheme = "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False},
    }


def add_listed_tokens(backend: Any, description: dict[str, Any], settings: dict[str, Any]) -> None:
    """Make the tokens that only the settings list match as wholes. Their ids follow the order of adding."""
    from tokenizers import AddedToken

    numbered = settings.get("added_tokens_decoder")
    entries = (
        [numbered[key] for key in sorted(numbered, key=lambda key: (len(key), key))]
        if isinstance(numbered, dict)
        else []
    )
    known = {_content(entry) for entry in (*entries, *description.get("added_tokens", ()))}
    entries += [entry for entry in _named_tokens(settings) if _content(entry) not in known]
    for entry in entries:
        if content := _content(entry):
            flags = entry if isinstance(entry, dict) else {"special": True}
            backend.add_tokens([AddedToken(content, **{key: bool(flags[key]) for key in _TOKEN_FLAGS if key in flags})])


def _named_tokens(settings: dict[str, Any]) -> Iterator[Any]:
    usual = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    yield from (settings[key] for key in dict.fromkeys([*usual, *settings]) if special_token(settings, key))
    for listed in map(settings.get, ("extra_special_tokens", "additional_special_tokens")):
        yield from listed.values() if isinstance(listed, dict) else listed if isinstance(listed, list) else ()


def _content(entry: Any) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None
