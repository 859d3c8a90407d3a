"""Each example checks its own result against NumPy, so running it is the test."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_agrees_with_its_twin_and_reports_its_cycles(example, capsys):
    assert "assert" in example.read_text(encoding="utf-8")
    runpy.run_path(str(example))
    assert "cycles" in capsys.readouterr().out
