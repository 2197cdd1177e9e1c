"""Parsing a text file that has one URL on each line, with an optional checksum before or after."""

import re
from pathlib import Path

from shardyard_assets.inputs.walking import read_text
from shardyard_store.errors import SourceError
from shardyard_store.io.braces import expand_braces

SUFFIXES = (".txt", ".urls", ".csv", ".tsv")

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}
_CHECKSUM = r"\"?(?:(?:md5|sha-?\d+)[:=])?([0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128})\"?"
_SEPARATOR = r"[\s,;]+"
_LINE = re.compile(
    rf"(?:{_CHECKSUM}{_SEPARATOR}\*?)?\"?([a-z][a-z0-9+]*://[^\s\"]+?)\"?(?:{_SEPARATOR}{_CHECKSUM})?[\s,;]*",
    re.IGNORECASE,
)
_HEADER = re.compile(
    rf"(\"?(urls?|links?|checksum|hash|md5|sha-?\d+)\"?({_SEPARATOR}|$))+", re.IGNORECASE
)
_HEAD = 1_000_000
"""How many characters tell whether a file lists URLs. It may be a listing of millions of images."""


def is_url_list(path: Path) -> bool:
    try:
        lines = _lines(read_text(path)[:_HEAD])[:5]  # a title may come first
    except SourceError:
        return False
    return any(
        re.match(rf"({_CHECKSUM}{_SEPARATOR}\*?)?\"?\w+://", line, re.IGNORECASE)
        for _, line in lines
    )


def read_url_list(path: Path) -> dict[str, str]:
    """Map each URL to its checksum as `ALGORITHM:HEX`, or to "" if it has none."""
    urls: dict[str, str] = {}
    for number, line in _lines(read_text(path)):
        match = _LINE.fullmatch(line)
        if not match or (match[1] and match[3]) or _has_unquoted_separator(match):
            raise SourceError(
                f"{path}, line {number}: this should be a URL, in quotes if it has a comma, "
                "and perhaps its MD5, SHA-1, SHA-256 or SHA-512 in hexadecimal. "
                "For a table of images' URLs, set `url_column`."
            )
        digits = (match[1] or match[3] or "").lower()
        checksum = digits and f"{_ALGORITHMS[len(digits)]}:{digits}"
        for url in expand_braces(match[2]):
            if urls.setdefault(url, checksum) != checksum:
                raise SourceError(f"{path}, line {number}: this URL has another checksum above.")
    return urls


def _has_unquoted_separator(match: re.Match[str]) -> bool:
    """Whether an unquoted URL has a comma or semicolon, which may precede a mistyped checksum."""
    is_quoted = match.string[: match.start(2)].endswith('"')
    return not is_quoted and bool(re.search("[,;]", re.sub(r"\{.*?\}", "", match[2])))


def _lines(text: str) -> list[tuple[int, str]]:
    lines = [
        (number, re.sub(r"(^|\s)#.*", "", line).strip().strip(",;"))
        for number, line in enumerate(text.splitlines(), 1)
    ]
    return [(number, line) for number, line in lines if line and not _HEADER.fullmatch(line)]
