"""Typed access to a `config.json`: a value is checked as it is read, and a bad one is refused by its name."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_DIMENSION

MAX_HEAD_DIM = 2**16
MAX_POSITIONS = 2**40

_SYNONYMS = (
    ("hidden_size", "n_embd", "n_embed"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
    ("num_local_experts", "num_experts", "n_routed_experts"),
    ("layer_types", "layers_block_type"),
    ("dtype", "torch_dtype"),
)
_SPELLINGS = {key: (key, *(other for other in keys if other != key)) for keys in _SYNONYMS for key in keys}


def spellings(key: str) -> tuple[str, ...]:
    """Return the key, then the other names that configs use for the same field."""
    return _SPELLINGS.get(key, (key,))


def _whole(value: Any) -> Any:
    """Some tools save 2048 as 2048.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class Config:
    """A config wraps one JSON object. A null counts as absent, except to `size_or_none` and `size_or_zero`."""

    values: Mapping[str, Any]
    path: str = ""
    """The keys that lead here, each followed by a dot."""
    asked: set[str] = field(default_factory=set)
    """The path of every key that a reader has asked for, present or not. Shared with nested objects."""
    accepted: set[str] = field(default_factory=set)
    """The paths of the keys that a reader knows and has no use for. Shared with nested objects."""

    def get(self, key: str, default: Any = None) -> Any:
        for name in reversed(spellings(key)):
            self.asked.add(self.path + name)
            if (value := self.values.get(name)) is not None:
                default = value
        return default

    def accept(self, *keys: str) -> None:
        """Mark keys as understood, with all that they hold."""
        self.accepted.update(self.path + key for key in keys if key in self.values)

    def unread(self) -> Iterator[str]:
        """Give the path of each key, at any depth, that is set and was neither asked for nor accepted."""
        for key, value in self.values.items():
            if value and (path := f"{self.path}{key}") not in self.accepted:
                if path not in self.asked:
                    yield path
                elif isinstance(value, Mapping):
                    yield from self.section(key).unread()

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def wrong(self, key: str, expected: str) -> InputError:
        if not self.has(key):
            path = self.path + key
            return InputError(f"the config has no {path}: add it, or pass {flag('set')} {path}=VALUE")
        name = next(name for name in spellings(key) if self.values.get(name) is not None)
        found = "" if isinstance(self.get(key), list) else f", not {excerpt(self.get(key))}"
        return InputError(f"the config's {self.path}{name} must be {expected}{found}")

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_DIMENSION) -> int:
        value = _whole(self.get(key, default))
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least:,} to {most:,}")
        return value

    def size_or_none(self, key: str, absent: int | None = None, *, most: int = MAX_DIMENSION) -> int | None:
        """Read a size that null switches off."""
        if self.has(key):
            return self.size(key, most=most)
        return None if key in self.values else absent

    def size_or_zero(self, key: str) -> int:
        """Read a size that must be stated, as null or 0 if the model has no such part."""
        return self.size(key, 0 if key in self.values else None, least=0)

    def number(self, key: str, default: float | None = None, *, least: float = 1e-30) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= 1e30:
            raise self.wrong(key, f"a number from {least:g} to 1e30")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None, *, among: Collection[str] = ()) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or (among and value not in among):
            raise self.wrong(key, f"one of {', '.join(among)}" if among else "text")
        return value

    def integers(self, key: str) -> tuple[int, ...]:
        """Read a list of whole numbers; one alone may go without brackets."""
        value = self.get(key, [])
        items = [_whole(item) for item in (value if isinstance(value, list | tuple) else [value])]
        if any(type(item) is not int for item in items):
            raise self.wrong(key, "a list of whole numbers")
        return tuple(items)

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
            raise self.wrong(key, "a list of names")
        return tuple(value)

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.wrong(key, "an object")
        return Config(value, f"{self.path}{key}.", self.asked, self.accepted)
