"""Prepare text for messages: escape control characters, and shorten long lists."""

import re
from collections.abc import Sequence

# Control codes, line separators, bidirectional marks and lone surrogates.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_UNSAFE_IN_LINE = re.compile(rf"[\t\n{_UNSAFE}]")
MAX_LISTED = 5


def printable(text: str) -> str:
    """Escape the characters that a terminal or browser would act on, except tabs and newlines."""
    return _UNSAFE_IN_TEXT.sub(_escape, text)


def printable_line(text: str, max_length: int | None = None) -> str:
    """Like `printable`, but also escape tabs and newlines, and truncate to `max_length`."""
    is_truncated = max_length is not None and len(text) > max_length
    return _UNSAFE_IN_LINE.sub(_escape, text[:max_length]) + "..." * is_truncated


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def listed(lines: Sequence[str], total: int = 0) -> str:
    """Format the first `MAX_LISTED` lines as an indented list, followed by "and N more".

    Pass `total` if `lines` holds only the start of the list.
    """
    total = total or len(lines)
    more = [f"and {total - MAX_LISTED:,} more"] if total > MAX_LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:MAX_LISTED], *more])
