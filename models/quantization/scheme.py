"""What a quantiser's settings come to, whichever quantiser wrote them."""

from dataclasses import dataclass

from waferscale.models.config import Config
from waferscale.models.ops import Embed, Experts, LMHead, Op, Router, WeightFormat
from waferscale.models.quantization.module_names import ModuleSet

_SKIP_KEYS = (
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "exclude",
    "exclude_modules",
    "llm_int8_skip_modules",
    "skip_modules",
)


@dataclass(frozen=True)
class QuantizationRule:
    modules: ModuleSet
    stored: WeightFormat | None
    """None leaves the modules unquantised."""


@dataclass(frozen=True)
class Scheme:
    method: str
    usual: WeightFormat | None
    """This is the type of the linear layers that no rule names. None leaves them unquantised."""
    rules: tuple[QuantizationRule, ...] = ()
    """The first rule that names a matrix gives its type."""
    experts: WeightFormat | None = None
    """Routed experts that no rule names have this type in place of the usual one."""
    spared: tuple[type[Op], ...] = (Embed, LMHead, Router)
    """These operators do not get the usual type."""
    only: ModuleSet | None = None
    """Nothing outside this set is quantised."""
    rules_reach_spared: bool = True

    @property
    def quantises_weights(self) -> bool:
        """Some checkpoints quantise only their KV cache."""
        return any((self.usual, self.experts, *(rule.stored for rule in self.rules)))

    def rule_for(self, op: Op, names: list[str]) -> QuantizationRule | None:
        if isinstance(op, self.spared) and not self.rules_reach_spared:
            return None
        return next((rule for rule in self.rules if rule.modules.holds(names, _copies(op))), None)

    def format_of(self, op: Op, names: list[str], rule: QuantizationRule | None) -> WeightFormat | None:
        """Give the type of the matrix with these names, to which `rule` applies, or None if it is not quantised."""
        if self.only and not isinstance(op, LMHead) and not self.only.holds(names, _copies(op)):
            return None
        if rule:
            return rule.stored
        if isinstance(op, Experts) and self.experts:
            return self.experts
        return None if isinstance(op, self.spared) else self.usual


def skipped(settings: Config) -> list[str]:
    """Gather the skip lists, which each quantiser keeps under a key of its own."""
    return [entry for key in _SKIP_KEYS for entry in settings.texts(key)]


def skip_rule(settings: Config) -> QuantizationRule:
    return QuantizationRule(ModuleSet(skipped(settings)), None)


def rules_by_format(formats: dict[str, WeightFormat | None]) -> tuple[QuantizationRule, ...]:
    """Turn a table with a type for each module into one rule for each type."""
    return tuple(
        QuantizationRule(ModuleSet(name for name in formats if formats[name] == stored), stored)
        for stored in dict.fromkeys(formats.values())
    )


def _copies(op: Op) -> int:
    return op.experts if isinstance(op, Experts) else 1
