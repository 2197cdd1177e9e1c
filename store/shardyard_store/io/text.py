"""Decoding text files: Unicode, or else a legacy encoding."""

import math
import re
import warnings
from typing import NamedTuple

from charset_normalizer import from_bytes

from shardyard_store.errors.messages import one_line

_UNICODE = ("utf_8", "utf_16", "utf_32")
_DEFAULT_LEGACY = "cp1252"
_MAX_CHAOS = 0.5
"""The library's own limit, 0.2, refuses short Western text such as `¡Hola!` or `20 °C`."""
_OTHER_ALPHABET = re.compile("[À-ÿ]{4}")
"""How a Cyrillic or Greek word looks in Windows-1252. The library sees no chaos in a short text."""


class DecodedText(NamedTuple):
    text: str
    legacy_encoding: str | None
    """The encoding that was used, or None if the text is Unicode."""


def decode(data: bytes, encoding: str | None = None) -> DecodedText:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte-order mark, or else a legacy encoding.

    The legacy encoding is `encoding`, or by default Windows-1252 if the result is plausible.
    Otherwise this raises ValueError, with a message that can follow a file's name.
    """
    if b"\x1b$B" in data:  # the switch to kanji, after which the bytes still pass for ASCII
        raise ValueError("it is in ISO-2022-JP; save it as UTF-8")
    # With no threshold, every encoding that can decode the data is returned. The library's ranking
    # is not used, because it prefers Windows-1252 for some valid UTF-8, such as `with ½`.
    matches = from_bytes(
        data,
        cp_isolation=[*_UNICODE, _DEFAULT_LEGACY],
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    match = min(matches, key=lambda each: each.encoding not in _UNICODE, default=None)
    text = "" if match is None else str(match)
    if match is not None and match.encoding in _UNICODE and "\0" not in text:
        return DecodedText(text, None)
    if encoding:
        text = data.decode(encoding)
    # The messages below become reasons for rejects, which are part of a shard's fingerprint.
    if "\0" in text:
        raise ValueError("it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    if encoding or (match and match.chaos < _MAX_CHAOS and not _OTHER_ALPHABET.search(text)):
        return DecodedText(text, encoding or _DEFAULT_LEGACY)
    line = next((n for n, each in enumerate(data.split(b"\n"), 1) if not each.isascii()), 1)
    raise ValueError(f"line {line} is not UTF-8, and its encoding is unclear; save it as UTF-8")


def decode_text(data: bytes, encoding: str | None = None, *, where: object = None) -> str:
    """`decode`, for callers that need only the text.

    Given `where`, the file's name, it warns if the text is not Unicode. A dataset's source leaves
    that out, since a build warns once for all of its files.
    """
    text, assumed = decode(data, encoding)
    if assumed and where:
        message = f"{where} is not Unicode, and was read as {assumed}. Save it as UTF-8."
        warnings.warn(one_line(message), stacklevel=1)
    return text
