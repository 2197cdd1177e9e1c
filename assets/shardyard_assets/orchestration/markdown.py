"""Escape users' text for the Markdown that Dagster's UI renders."""

import re
from collections.abc import Sequence

from shardyard_store.errors.messages import Lines, one_line

_TOKEN = re.compile(r"[^\s`|\\]+|[`|\\]")
_SPECIAL = re.compile(r"[\\`*_\[\]<>&|~#!$]")
_AUTOLINK = re.compile(r"://|www\.|@[-\w]+\.", re.IGNORECASE)
_STARTS_A_BLOCK = re.compile(r"^(?=[-+=:])|^\d+(?=[.)](?:\s|$))")


def as_markdown(text: str) -> str:
    """Return Markdown that renders as `text` literally, whatever characters it contains."""
    lines = (_escape_line(line.strip()) for line in Lines(text).split("\n"))
    return "  \n".join(_STARTS_A_BLOCK.sub(r"\g<0>\\", line) for line in lines).strip()


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> str:
    """Format a table whose first `left` columns are left-aligned, and the rest right-aligned."""
    first, *rest = (
        "| " + " | ".join(_escape_line(one_line(cell)) for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join([first, "|" + ":--|" * left + "--:|" * (len(header) - left), *rest])


def python_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{Lines(code)}\n{fence}"


def _escape_line(line: str) -> str:
    return _TOKEN.sub(_escape_token, line)


def _escape_token(match: re.Match[str]) -> str:
    # Dagster links bare URLs and email addresses even when they are escaped, but not inside code.
    return f"`{match[0]}`" if _AUTOLINK.search(match[0]) else _SPECIAL.sub(r"\\\g<0>", match[0])
