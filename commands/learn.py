"""`waferscale learn`."""

import click

_WRONG_ANSWER = 1
_EXAMPLES = """\b
Examples:
  waferscale learn
  waferscale learn 2
  waferscale learn 2 --change 1000
  waferscale learn 2 --answer "2,802 cycles"
  waferscale learn 3 --source > mine.py
"""


@click.command("learn", epilog=_EXAMPLES, short_help="Take a short lesson on how a wafer works.")
@click.argument("number", metavar="[N]", required=False)
@click.option("--change", metavar="VALUE", help="Take the lesson with its one thing changed.")
@click.option("--answer", metavar="NUMBER", help="Check an answer to the exercise. A wrong one exits with status 1.")
@click.option("--solution", is_flag=True, help="Show the exercise worked out.")
@click.option("--source", is_flag=True, help="Print the lesson's program, to read, edit and run.")
def command(number: str | None, change: str | None, answer: str | None, solution: bool, source: bool) -> None:
    """Take lesson N, or list the lessons. Each works offline, and asks questions only on a terminal."""
    from waferscale.lessons.course import learn

    if learn(number, change=change, answer=answer, solution=solution, source=source) is False:
        raise click.exceptions.Exit(_WRONG_ANSWER)
