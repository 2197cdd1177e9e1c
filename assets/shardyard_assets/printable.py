"""Users' text with nothing in it that a terminal or a browser would obey."""

import re
from collections.abc import Sequence

# Control codes, line separators, the marks that reorder the text around them, and lone surrogates.
_OBEYED = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT, _IN_LINE = re.compile(f"[{_OBEYED}]"), re.compile(rf"[\t\n{_OBEYED}]")
MAX_LISTED = 5


def printable(text: str) -> str:
    """Each such character is written as Python escapes it. Tabs and newlines stay."""
    return _IN_TEXT.sub(_escaped, text)


def printable_line(text: str, most: int | None = None) -> str:
    """Tabs and newlines are escaped too, and the text is cut after `most` characters."""
    cut = most is not None and len(text) > most
    return _IN_LINE.sub(_escaped, text[:most]) + "..." * cut


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def listed(lines: Sequence[str], total: int = 0) -> str:
    """`total` is their number, if `lines` holds only the first."""
    total = total or len(lines)
    more = [f"and {total - MAX_LISTED:,} more"] if total > MAX_LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:MAX_LISTED], *more])
