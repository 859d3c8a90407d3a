"""Run the commands in the docs' `console` blocks, and put their output there.

python scripts/example_outputs.py [PAGE]...

A block that ends with a line of `...` keeps as many paragraphs as it has now.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from waferscale.common.files import write_atomic

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```console\n\$ (waferscale .*?)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WIDTH = 120


def rerun(block: re.Match[str]) -> str:
    command, shown = block.groups()
    print(command, flush=True)
    words = [sys.executable, "-c", "from waferscale.cli import main; main()", *shlex.split(command, comments=True)[1:]]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"COLUMNS": str(WIDTH)}
        done = subprocess.run(words, capture_output=True, encoding="utf-8", cwd=folder, env=environment)
    if not done.stdout:
        sys.exit(done.stderr)
    lines = [line.rstrip() for line in done.stdout.splitlines()]
    lines = [textwrap.shorten(line, WIDTH, placeholder=" ...") if len(line) > WIDTH else line for line in lines]
    output = "\n".join(lines).rstrip()
    if shown.splitlines()[-1:] == ["..."]:
        output = "\n\n".join(output.split("\n\n")[: shown.count("\n\n") + 1]) + "\n..."
    return f"```console\n$ {command}\n{output}\n```"


if __name__ == "__main__":
    for page in [*map(Path, sys.argv[1:])] or [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        write_atomic(page, BLOCK.sub(rerun, page.read_text(encoding="utf-8")))
