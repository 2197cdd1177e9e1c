"""The manual's pages, their fenced blocks, and the commands in those.

A block whose first line is `# NAME.py` is that file. One that follows `<!-- not run -->` is checked
like those of the reference, but not run. One that follows `<!-- fragment -->` is skipped.
"""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    where: str
    runs: bool

    @property
    def file(self):
        match = re.match(r"# (\w+\.py)\b", self.text)
        return match and match[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def name_of(page):
    return page.relative_to(REPOSITORY).as_posix()


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks_of(page, language=None):
    tokens = tokens_of(page)
    return [
        Block(
            token.info,
            token.content,
            f"{name_of(page)}, line {token.map[0] + 1}",
            runs=before.content.strip() != "<!-- not run -->",
        )
        for before, token in pairwise(tokens)
        if token.type == "fence" and language in (None, token.info)
        if before.content.strip() != "<!-- fragment -->"
    ]


def tables_of(page):
    """Each table as its rows, the header first, with the Markdown of each cell."""
    tables = []
    for before, token in pairwise(tokens_of(page)):
        if before.type == "table_open":
            tables.append([])
        elif before.type == "tr_open":
            tables[-1].append([])
        elif before.type in ("th_open", "td_open"):
            tables[-1][-1].append(token.content)
    return tables
