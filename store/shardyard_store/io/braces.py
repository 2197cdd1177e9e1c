"""The `{000..009}` ranges and `{a,b}` choices that a path or URL may hold."""

import re

from shardyard_store.errors import UsageError

BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST = 1_000_000


def expand_braces(pattern: str) -> list[str]:
    """As a shell would: a range keeps the width of a bound that starts with a zero."""
    names = [""]
    position = 0
    for match in BRACES.finditer(pattern):
        first, last, choices = match.groups()
        if choices is not None:
            options = choices.split(",")
        elif not 0 <= int(last) - int(first) < _MOST:
            raise UsageError(f"The range {match[0]} in a source runs backwards, or is too long.")
        else:
            padded = any(len(bound) > 1 and bound[0] == "0" for bound in (first, last))
            width = max(len(first), len(last)) if padded else 0
            options = [f"{number:0{width}d}" for number in range(int(first), int(last) + 1)]
        if len(names) * len(options) > _MOST:
            raise UsageError(f"A source's ranges name more than {_MOST:,} files.")
        between = pattern[position : match.start()]
        names = [name + between + option for name in names for option in options]
        position = match.end()
    return list(dict.fromkeys(name + pattern[position:] for name in names))
