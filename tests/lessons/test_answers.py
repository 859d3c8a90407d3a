import pytest

from waferscale import InputError
from waferscale.lessons.answers import amount, read_choice, read_number


@pytest.mark.parametrize(
    ("text", "unit", "number"),
    [
        ("1536", "", 1536),
        ("about 1,536 cycles.", "", 1536),
        ("~356 450", "", 356_450),
        ("1.5 KiB", "bytes", 1536),
        ("1536 B", "bytes", 1536),
        ("356k", "", 356_000),
        ("0.36 Million cores", "", 360_000),
        ("3.5e5", "", 350_000),
        ("1/16", "", 0.0625),
        (".0625", "", 0.0625),
        ("0,0625", "", 0.0625),
        ("0,125", "", 0.125),
        ("3,5x", "times", 3.5),
        ("6.25%", "", 0.0625),
        ("6.25 %", "%", 6.25),
        ("$7.49", "", 7.49),
        ("Four times", "", 4),
        ("one hundred", "", 100),
        ("128x128", "", 128),
        ("128²", "cores a side", 128),
        ("252x252", "cores", 63_504),
        ("a square of 1,000 by 1,000 cores", "cores", 1e6),
        ("8 × 4 = 32", "cores", 32),
        ("252^2", "cores", 63_504),
        ("-3", "", -3),
    ],
)
def test_numbers_as_people_type_them(text, unit, number):
    assert read_number(text, unit) == pytest.approx(number)


@pytest.mark.parametrize("text", ["", "no idea", "3 or 4", "1/0", "1e999", "nan", "88*512", "one or two", "1.2.3"])
def test_anything_else_is_asked_again(text):
    with pytest.raises(InputError, match="not one number"):
        read_number(text)


def test_numbers_are_printed_without_exponents():
    assert [amount(value) for value in (0, 2e-5, 0.0625, 99.96, 100, 3.47535e10, -1.5)] == [
        *("0", "0.00002", "0.0625", "100", "100", "34,753,500,000", "-1.5")
    ]


def test_choices_as_people_type_them():
    choices = ("chain", "tree", "two-phase")
    assert [read_choice(text, choices) for text in ("C", "the Tree.", "two phase")] == list(choices)
    for text in ("t", "chain or tree", "?"):
        with pytest.raises(InputError, match="Choose from"):
            read_choice(text, choices)
