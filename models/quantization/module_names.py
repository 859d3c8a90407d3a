"""Matching our operators to the module names in a quantiser's lists of targets and exceptions."""

import fnmatch
import re
from collections.abc import Iterable, Iterator

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.models.ops import LMHead, Op

# Every family's spelling is tried: a list holds only its own family's, so the others match nothing.
_MODULES = {
    "attention": ("self_attn", "linear_attn", "self_attention", "attention", "attn", "mixer"),
    "indexer": ("self_attn.indexer",),
    "mlp": ("mlp", "feed_forward", "mixer"),
    "experts": (
        "mlp.experts.0",
        "block_sparse_moe.experts.0",
        "feed_forward.experts.0",
        "mixer.experts.0",
        "experts.0",
    ),
    "shared_expert": ("mlp.shared_expert", "mlp.shared_experts", "feed_forward.shared_expert", "mixer.shared_experts"),
}
_MATRICES = {
    **{role: (f"{role}_proj", "qkv_proj", "query_key_value") for role in "qkv"},
    "out": ("o_proj", "out_proj", "dense"),
    "gate": ("gate_proj", "gate_up_proj", "w1"),
    "up": ("up_proj", "gate_up_proj", "w3", "dense_h_to_4h"),
    "down": ("down_proj", "w2", "dense_4h_to_h"),
}
_ROOTS = ("", "model.", "language_model.model.", "model.language_model.", "backbone.")
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone|transformer|gpt_neox|decoder)\.)*(h\.)?")
_MOST_PATTERNS = 1024
_MOST_REPEATS = 4
_MOST_CHOICES = 12


def module_names(op: Op, role: str) -> list[str]:
    """What checkpoints may call one of an operator's matrices, less the root: `layers.3.self_attn.q_proj`."""
    if isinstance(op, LMHead):
        return ["lm_head"]
    layer, _, part = op.name.rpartition(".")
    matrices = ("q_proj",) if (part, role) == ("attention", "gate") else _MATRICES.get(role, (role,))
    return [f"{layer}.{module}.{matrix}" for module in _MODULES.get(part, (part,)) for matrix in matrices]


class ModuleSet:
    """Entries are a run of a name's dotted parts (`mlp.gate`), a glob, or `re:` and a regular expression."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._runs: set[str] = set()
        expressions, globs = [], []
        for entry in entries:
            if entry.startswith("re:"):
                expressions.append(entry[3:])
            elif "*" in entry:
                globs.append(entry if entry.endswith("*") else f"{entry}.*")
            else:
                self._runs.add(_ROOT.sub(lambda root: "layers." if root[1] else "", entry).strip("."))
        if len(expressions) + len(globs) > _MOST_PATTERNS:
            raise InputError(f"quantization_config has more than {_MOST_PATTERNS:,} patterns. Pass --dtype.")
        self._expressions = [_compile(expression) for expression in expressions]
        self._globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None

    def holds(self, names: list[str]) -> bool:
        if self._runs and any(run in self._runs for name in names for run in _runs(name)):
            return True
        if self._globs and any(self._globs.match(f"{root}{name}.") for name in names for root in _ROOTS):
            return True
        return any(pattern.match(root + name) for pattern in self._expressions for name in names for root in _ROOTS)


def _runs(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))


def _compile(expression: str) -> re.Pattern[str]:
    # A repeated group, or a long chain of repeats and choices, can make one match take hours.
    branches = [expression] if "(" in expression else expression.split("|")
    repeats, choices = (max(len(re.findall(signs, branch)) for branch in branches) for signs in ("[*+{]", "[?(]"))
    if re.search(r"\)[*+{]", expression) or repeats > _MOST_REPEATS or choices > _MOST_CHOICES:
        raise InputError(f"quantization_config: {excerpt(expression)} is too intricate to match. Pass --dtype.")
    try:
        return re.compile(expression)
    except (re.error, OverflowError):
        raise InputError(f"quantization_config: {excerpt(expression)} is not a valid regular expression.") from None
