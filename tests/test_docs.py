"""The commands and programs that the docs show are run, page by page, and their links are followed."""

import re
import shlex
from pathlib import Path

import pytest
from command_line import call

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
        if language == "python":
            yield block
        elif language in ("sh", "console"):
            start = "$ waferscale" if language == "console" else "waferscale"
            for line in block.splitlines():
                if line.startswith(start) and "# downloads" not in line:
                    yield shlex.split(line.removeprefix("$ ").partition(" > ")[0], comments=True)[1:]


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        else:
            done = call(*example)
            assert done.status == 0, example
            assert done.out or done.err, example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_shows_what_run_prints():
    block = re.search(r"```console\n\$ waferscale run\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S)[1]
    printed = " ".join(call("run").out.split())
    for line in block.splitlines():
        assert " ".join(line.removesuffix("...").split()) in printed
