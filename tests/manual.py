"""The project's pages and their code blocks. CONTRIBUTING.md says how each kind is tested."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *ROOT.glob("bench/*.md"), *sorted(DOCS.rglob("*.md"))]
FENCED = re.compile(r"^(?: *<!-- ([^\n]*) -->\n+)? *```([^\n]*)\n(.*?)^ *```$", re.M | re.S)


class Block(NamedTuple):
    page: Path
    number: int
    note: str  # the comment before its fence
    language: str
    code: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}-{self.number}"

    @property
    def file_name(self):
        named = re.match(r"(?:#|//) ([\w-]+\.\w+)\n", self.code)
        return named and named[1]


BLOCKS = [
    Block(page, number, note, language, textwrap.dedent(code))
    for page in PAGES
    for number, (note, language, code) in enumerate(FENCED.findall(page.read_text("utf-8")), 1)
]


def blocks_for(test_file, language):
    """The code that the pages say is tested by this file."""
    note = f"tested by {Path(test_file).resolve().relative_to(ROOT)}"
    found = [block.code for block in BLOCKS if (block.note, block.language) == (note, language)]
    assert found, f"no {language} block follows <!-- {note} -->"
    return found


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))
