"""Imports go one way, and the public names are what the package says they are."""

import ast
from pathlib import Path

import pytest

import waferscale

ROOT = Path(__file__).parent.parent
BELOW = {
    "common": set(),
    "models": {"common"},
    "wafer": {"common"},
    "mapper": {"common", "models", "wafer"},
    "planner": {"common", "models", "wafer", "mapper"},
    "api": {"common", "models", "wafer", "mapper", "planner"},
    "report": {"common", "models", "wafer", "mapper", "planner", "api"},
    "lessons": {"common", "report"},
    "commands": {"common", "models", "api", "report", "lessons"},
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("waferscale."))


@pytest.mark.parametrize("package", BELOW)
def test_a_package_imports_only_those_below_it(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for path in files:
        assert set(imported_packages(path)) & BELOW.keys() <= BELOW[package] | {package}, path


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in waferscale.__all__:
        assert getattr(waferscale, name).__name__ == name
        assert f"`{name}" in page
