"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """(language, code) of each fenced block."""
    return _BLOCK.findall(page.read_text())


def prose(page):
    return _BLOCK.sub("", page.read_text())


def nybble_commands(script):
    """The arguments of each `nybble` in a shell script, up to any redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        found = re.search(r"(?:^|=\S+ |-m |\)\" )nybble (.*?)(?: > .*)?$", line)
        if found:
            yield shlex.split(found[1], comments=True)
