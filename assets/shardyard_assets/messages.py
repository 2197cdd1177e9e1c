"""Shortening long lists in messages."""

from collections.abc import Sequence

from shardyard_store.errors.messages import Lines, as_lines

MAX_LISTED = 5


def listed(heading: str, lines: Sequence[str], total: int = 0) -> Lines:
    """Put the first `MAX_LISTED` lines below `heading`, indented, followed by "and N more".

    Pass `total` if `lines` holds only the start of the list.
    """
    total = total or len(lines)
    more = [f"and {total - MAX_LISTED:,} more"] if total > MAX_LISTED else []
    return as_lines(
        heading, *(as_lines(line, indent="  ") for line in [*lines[:MAX_LISTED], *more])
    )
