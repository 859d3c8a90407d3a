"""What a lesson asks of a student: a prediction, one thing to change, and an exercise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.names import choose
from waferscale.common.units import parse_count
from waferscale.lessons.answers import amount, read_choice, read_number
from waferscale.lessons.screen import ask, say

_CLOSE = 0.1


@dataclass(frozen=True)
class Change:
    """The one thing to change: the argument of a lesson's `teach`. With no `among`, it is any text."""

    name: str
    among: range | Sequence[str] | None
    example: int | str
    question: str

    def read(self, text: str) -> int | str:
        text = text.removeprefix(f"{self.name}=")
        if not text.strip():
            raise InputError(f"{self.name} is empty: give one such as {excerpt(self.example)}.")
        if not isinstance(self.among, range):
            return choose(text, self.among, self.name) if self.among else text
        value = parse_count(text, self.name, least=self.among[0], most=self.among[-1])
        if value not in self.among:
            raise InputError(f"{self.name}: {excerpt(text)} is not a multiple of {self.among.step}.")
        return value


@dataclass(frozen=True)
class Exercise:
    question: str
    answer: float
    unit: str
    hint: str
    """It is given for a wrong answer that nothing below explains."""
    working: str
    tolerance: float = 0.0
    """The tolerance is a fraction of the answer."""
    mistakes: Sequence[tuple[float, str]] = ()
    """Each is the number that a common mistake leads to, and the hint for it."""
    objection: Callable[[float], str | None] = lambda _: None
    """It tries a number out, and says why it fails. That overrules the tolerance."""
    ties: Sequence[float] = ()
    """These answers are as good."""

    def hint_for(self, text: str) -> str | None:
        """Return the hint that answers the student's mistake, or None if the answer is right."""
        given = read_number(text, self.unit)

        def near(value: float) -> bool:
            return abs(given - value) <= max(self.tolerance, 1e-9) * value

        for value, hint in sorted(self.mistakes, key=lambda mistake: abs(given - mistake[0])):
            if near(value) and abs(given - value) < abs(given - self.answer):
                return hint
        if objection := self.objection(given):
            return objection
        if any(map(near, (self.answer, *self.ties))):
            return None
        return f"that is too {'high' if given > self.answer else 'low'}. {self.hint}"

    @property
    def solution(self) -> str:
        return f"{self.working} The answer is {amount(self.answer, self.unit)}."


@dataclass(frozen=True)
class Prediction:
    guess: float | str | None
    unit: str

    def reveal(self, actual: float | str) -> None:
        line = f"The run says: {amount(actual, self.unit)}."
        if self.guess is not None:
            line += f" You said {amount(self.guess, self.unit)}"
            if isinstance(actual, str) or isinstance(self.guess, str):
                line += ": right." if self.guess == actual else "."
            else:
                close = abs(self.guess - actual) <= _CLOSE * abs(actual)
                line += ": close." if close else ": too high." if self.guess > actual else ": too low."
        say(line, "bold")


def predict(question: str, unit: str = "", choices: Sequence[str] = ()) -> Prediction:
    """Ask for a guess, on a terminal. Otherwise only pose the question."""
    say(f"Predict: {question}", "bold cyan")
    return Prediction(ask("Your guess", lambda t: read_choice(t, choices) if choices else read_number(t, unit)), unit)
