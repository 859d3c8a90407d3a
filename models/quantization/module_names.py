"""Match the names of a checkpoint's modules against a quantiser's lists of targets and exceptions."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.models.ops import Op

_ROOTS = (
    "",
    "model.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
    "backbone.",
    "transformer.",
    "gpt_neox.",
    "model.decoder.",
)
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone|transformer|gpt_neox|decoder)\.)*")
_EXPERT = re.compile(r"(?<=\bexperts)\.(\d{1,9})\b")
_BLOCK = re.compile(r"layers\.(\d{1,9})\.(\w+)(?=[.*]|$)")
_REGEX_SIGNS = re.compile(r"^\.[*+]|[\\^$()\[|+?]")
_MOST_PATTERNS = 4096
_MOST_REPEATS = 4
_MOST_CHOICES = 12


def module_names(op: Op, role: str) -> list[str]:
    """List what the family's checkpoints call a matrix, less the root: `layers.3.self_attn.q_proj`.

    The first expert stands for all. Lists also name the experts as one stacked module, without a number.
    """
    names = list(op.module_names(role))
    names += [f"{name.partition('.experts.')[0]}.experts.{role}_proj" for name in names if ".experts." in name]
    return list(dict.fromkeys(names))


class ModuleSet:
    """An entry is a run of a name's dotted parts (`mlp.gate`), a glob, or a regular expression.

    An expression is marked by `re:` or by signs that no glob has. Each kind also matches the modules inside its own.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._runs: set[str] = set()
        self._experts: dict[str, set[int]] = defaultdict(set)
        """Runs that number their experts are kept here without the numbers."""
        self.blocks: set[tuple[int, str]] = set()
        """These are the layers, and the modules directly within them, that entries spell out."""
        expressions, globs = [], []
        for entry in dict.fromkeys(entries):
            if block := _BLOCK.match(_ROOT.sub("", entry)):
                self.blocks.add((int(block[1]), block[2]))
            if entry.startswith("re:"):
                expressions.append(_compile(entry[3:]))
            elif _REGEX_SIGNS.search(entry) and not entry.startswith("*"):
                expressions.append(_compile(entry, r"(?:(?<=\.)|(?=\.|$))"))
            elif "*" in entry:
                globs.append(entry if entry.endswith("*") else f"{entry.rstrip('.')}.*")
            elif expert := _EXPERT.search(run := _ROOT.sub("", entry).removesuffix(".weight").strip(".")):
                self._experts[_EXPERT.sub("", run)].add(int(expert[1]))
            else:
                self._runs.add(run)
            if len(expressions) + len(globs) > _MOST_PATTERNS:
                raise InputError(f"The quantisation settings have more than {_MOST_PATTERNS:,} patterns.")
        self._expressions = expressions
        self._globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None

    def holds(self, names: list[str], experts: int = 1) -> bool:
        """A layer's experts share a type, so they belong to the set if it lists at least half of them."""
        if self._runs or self._experts:
            for run in (run for name in names for run in _runs(_EXPERT.sub("", name))):
                if run in self._runs or 2 * len(self._experts.get(run, ())) >= experts:
                    return True
        if self._globs and any(self._globs.match(f"{root}{name}.") for name in names for root in _ROOTS):
            return True
        return any(pattern.match(root + name) for pattern in self._expressions for name in names for root in _ROOTS)

    def splits_experts(self, experts: int) -> bool:
        """Say whether the set lists some of a layer's experts and not the others."""
        patterns = [each.pattern for each in (*self._expressions, self._globs) if each]
        numbered = any(re.search(r"experts\\?\.\(?(\?:)?\d", pattern) for pattern in patterns)
        return numbered or any(len(listed) < experts for listed in self._experts.values())


def _runs(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))


def _compile(expression: str, ending: str = "") -> re.Pattern[str]:
    # A repeated group, or a long chain of repeats and choices, can make one match take hours.
    branches = [expression] if "(" in expression else expression.split("|")
    repeats, choices = (max(len(re.findall(signs, branch)) for branch in branches) for signs in ("[*+{]", "[?(]"))
    if re.search(r"\)[*+{]", expression) or repeats > _MOST_REPEATS or choices > _MOST_CHOICES:
        raise InputError(f"The quantisation pattern {excerpt(expression)} is too intricate to match.")
    try:
        return re.compile(f"(?:{expression}){ending}" if ending else expression)
    except (re.error, OverflowError):
        raise InputError(f"The quantisation pattern {excerpt(expression)} is not a valid regular expression.") from None
