"""Users' text in the Markdown that Dagster shows."""

import re
from collections.abc import Sequence

from shardyard_assets.printable import printable, printable_line

_WORD_OR_MARK = re.compile(r"[^\s`|\\]+|[`|\\]")
_MARK = re.compile(r"[\\`*_\[\]<>&|~#!$]")
_ADDRESS = re.compile(r"://|www\.|@[-\w]+\.", re.IGNORECASE)
_STARTS_A_BLOCK = re.compile(r"^(?=[-+=:])|^\d+(?=[.)](?:\s|$))")


def as_markdown(text: str) -> str:
    """Markdown that shows `text` as it is, whatever the file names in it hold."""
    lines = (_inline(line.strip()) for line in printable(text).split("\n"))
    return "  \n".join(_STARTS_A_BLOCK.sub(r"\g<0>\\", line) for line in lines).strip()


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are aligned to the left, the others to the right."""
    first, *rest = (
        "| " + " | ".join(_inline(printable_line(cell)) for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join([first, "|" + ":--|" * left + "--:|" * (len(header) - left), *rest])


def python_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{printable(code)}\n{fence}"


def _inline(line: str) -> str:
    return _WORD_OR_MARK.sub(_word, line)


def _word(match: re.Match[str]) -> str:
    # Dagster looks for bare addresses after it has undone all escapes, but it leaves code alone.
    return f"`{match[0]}`" if _ADDRESS.search(match[0]) else _MARK.sub(r"\\\g<0>", match[0])
