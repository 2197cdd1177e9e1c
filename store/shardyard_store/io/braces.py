"""Expanding the `{000..009}` ranges and `{a,b}` choices in a path or URL."""

import glob
import re
from itertools import product
from math import prod

from braceexpand import braceexpand

from shardyard_store.errors import UsageError

BRACES = re.compile(r"(\{(?:\d+\.\.\d+|[^{}]*,[^{}]*)\})")
_MAX_NAMES = 1_000_000


def is_pattern(text: str) -> bool:
    """Whether a path or URL has a glob's wildcard, a range or a choice."""
    return glob.has_magic(text) or bool(BRACES.search(text))


def expand_braces(pattern: str) -> list[str]:
    """Expand ranges and choices as bash does, and drop duplicates. Other text stays as it is.

    braceexpand gets one group at a time. Given a whole path, it would refuse a stray brace in a
    file's name, and would build every range in memory before its size could be checked.
    """
    parts = BRACES.split(pattern)  # text, group, text, ...
    if prod(map(_count, parts[1::2])) > _MAX_NAMES:
        raise UsageError(f"A source's ranges name more than {_MAX_NAMES:,} files.")
    options = [braceexpand(p, escape=False) if i % 2 else [p] for i, p in enumerate(parts)]
    return list(dict.fromkeys(map("".join, product(*options))))


def _count(group: str) -> int:
    if "," in group:
        return group.count(",") + 1
    first, last = map(int, group[1:-1].split(".."))
    if last < first:
        raise UsageError(f"The range {group} in a source runs backwards.")
    return last - first + 1
