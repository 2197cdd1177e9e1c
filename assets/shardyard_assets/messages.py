"""Shortening long lists in messages."""

import heapq
import re
from collections.abc import Collection, Mapping, Sequence

from shardyard_store.errors.messages import Lines, as_lines

MAX_LISTED = 5
_QUOTED = re.compile(r"(?<!\w)('[^']*')(?!\w)")


def first_few(names: Sequence[str], limit: int, total: int = 0) -> str:
    """Join the first `limit` names, as in "a, b and 3 more". `total` is as for `listed`."""
    more = (total or len(names)) - limit
    return ", ".join(names[:limit]) + (f" and {more:,} more" if more > 0 else "")


def some_of(names: Collection[str], limit: int = MAX_LISTED) -> str:
    """Like `first_few`, for names in any order. It gives the first in sorted order."""
    return first_few(heapq.nsmallest(limit, names), limit, len(names))


def listed(heading: str, lines: Sequence[str], total: int = 0) -> Lines:
    """Put the first `MAX_LISTED` lines below `heading`, indented, followed by "and N more".

    Pass `total` if `lines` holds only the start of the list.
    """
    total = total or len(lines)
    more = [f"and {total - MAX_LISTED:,} more"] if total > MAX_LISTED else []
    return as_lines(
        heading, *(as_lines(line, indent="  ") for line in [*lines[:MAX_LISTED], *more])
    )


def by_cause(failures: Mapping[str, str]) -> list[str]:
    """Give a line for each cause in `failures`, which maps shards' ids to their messages.

    Messages that differ in one quoted name only, such as a sample's key, have the same cause.
    """
    similar: dict[tuple[str, ...], list[str]] = {}
    for shard, message in sorted(failures.items()):
        similar.setdefault(tuple(_QUOTED.split(message)[::2]), []).append(shard)
    lines = []
    for shards in similar.values():
        names = zip(*(_QUOTED.findall(failures[shard]) for shard in shards), strict=True)
        varying = [list(dict.fromkeys(each)) for each in names if len(set(each)) > 1]
        if len(varying) > 1:
            equal: dict[str, list[str]] = {}
            for shard in shards:
                equal.setdefault(failures[shard], []).append(shard)
            lines += [f"{first_few(own, 1)}: " + message for message, own in equal.items()]
        else:
            others = f" The same for {first_few(varying[0][1:], MAX_LISTED)}." if varying else ""
            lines.append(f"{first_few(shards, 1)}: " + failures[shards[0]] + others)
    return lines
