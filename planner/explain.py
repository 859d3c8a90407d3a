"""A formula with its numbers, as `--explain` prints it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from waferscale.common.format import format_bytes, format_seconds

_NAME = re.compile(r"\b[A-Za-z_]\w*")


@dataclass(frozen=True)
class Formula:
    """`name` = `expression` = `value`. The expression is Python arithmetic on the names in `inputs`.

    Inputs are in base units (bytes, seconds), so that the filled line can be pasted into a calculator.
    """

    name: str
    expression: str
    inputs: Mapping[str, float] = field(hash=False)
    value: float
    unit: str = ""
    """`s` and `B` are scaled when shown; any other unit is shown as it is."""

    @property
    def filled(self) -> str:
        """Return the expression with numbers in place of names."""
        numbers = {name: f"{value:.6g}" for name, value in self.inputs.items()}
        return _NAME.sub(lambda match: numbers.get(match[0], match[0]), self.expression)

    @property
    def result(self) -> str:
        if self.unit == "s":
            return format_seconds(self.value)
        if self.unit == "B":
            return format_bytes(self.value, binary=False)
        number = f"{self.value:,.0f}" if abs(self.value) >= 1000 else f"{self.value:.4g}"
        return f"{number} {self.unit}".rstrip()

    def __str__(self) -> str:
        return f"{self.name} = {self.expression}\n{' ' * len(self.name)} = {self.filled} = {self.result}"


def formula(name: str, expression: str, known: Mapping[str, float], value: float, unit: str = "") -> Formula:
    """Make a formula whose inputs are those of `known` that it names."""
    return Formula(
        name, expression, {key: known[key] for key in _NAME.findall(expression) if key in known}, value, unit
    )
