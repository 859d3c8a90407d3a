"""The lessons in order, and the way that each one is taken."""

import inspect
import shlex
from importlib import import_module
from typing import Protocol, cast

from waferscale.lessons.kit import Change, Exercise, ask, say, show

MODULES = (
    "one_core",
    "message",
    "matvec",
    "reductions",
    "jams",
    "placement",
    "too_many_cores",
    "one_token",
    "kv_cache",
    "two_ways",
)


class Lesson(Protocol):
    """A module, whose docstring is its title."""

    CHANGE: Change

    def teach(self, changed: int | str = ..., /) -> None: ...

    def exercise(self) -> Exercise: ...


def lesson(number: int) -> Lesson:
    return cast(Lesson, import_module(f"waferscale.lessons.{MODULES[number - 1]}"))


def source(number: int) -> str:
    return inspect.getsource(lesson(number))  # type: ignore[arg-type]


def contents() -> None:
    say("Lessons", "bold")
    show(*(f"{number:>2}  {lesson(number).__doc__}" for number in range(1, len(MODULES) + 1)))
    say("Start with: waferscale learn 1")


def take(number: int, changed: str | None) -> None:
    taken, command = lesson(number), f"waferscale learn {number}"
    change = taken.CHANGE
    values = () if changed is None else (change.read(changed),)
    say(f"Lesson {number}. {taken.__doc__}", "bold underline")
    taken.teach(*values)

    def again(text: str) -> bool:
        taken.teach(change.read(text))
        return True

    say(f"Change one thing: {change.question}", "bold cyan")
    show(f"{command} --change {shlex.quote(str(change.example))}")
    while ask(f"Or try it now: {change.name}", again):
        pass

    exercise = taken.exercise()
    say(f"Exercise: {exercise.question}", "bold cyan")
    while (right := ask("Your answer", exercise.is_right)) is not None:
        if mark(exercise, right):
            break
    else:
        show(f"Check an answer:   {command} --answer NUMBER", f"Or see it worked:  {command} --solution")
    following = f" Next: waferscale learn {number + 1}." if number < len(MODULES) else ""
    say(f"This lesson is a short program: {command} --source.{following}", "dim")


def mark(exercise: Exercise, right: bool) -> bool:
    if right:
        say(f"Right. {exercise.solution}", "green")
    else:
        say(f"Not yet. Hint: {exercise.hint}", "yellow")
    return right
