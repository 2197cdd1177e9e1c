"""The lines of a HumanML3D caption file: `caption#tokens#from#to`."""

import math
import re
from typing import NamedTuple

from shardyard_store.formats.posteriors.record import Caption

_TOKEN = re.compile(r"(\S*)/[^\s/#]+")
_SECONDS = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-0\.?0*|nan", re.ASCII | re.IGNORECASE)


class CaptionLine(NamedTuple):
    caption: Caption
    start: float
    end: float
    """`start` and `end` are in seconds. If both are zero, the caption is for the whole clip."""


def split_lines(text: str) -> list[str]:
    """Split at CR and LF only, not at the other Unicode separators that a caption may hold."""
    return re.split(r"\r\n|\r|\n", text)


def parse_line(line: str) -> CaptionLine:
    """Parse one line. Raises ValueError, with the cause, if it is malformed."""
    if line.count("#") < 3:
        raise ValueError("it should be caption#tokens#from#to")
    text, start, end = line.rsplit("#", 2)
    return CaptionLine(_caption(text), _seconds(start), _seconds(end))


def _caption(text: str) -> Caption:
    """Split `caption#tokens`. A token may contain `#` only if its word occurs in the caption."""
    for separator in re.finditer("#", text):
        caption, tokens = text[: separator.start()], text[separator.end() :].split()
        if all(_is_token_of(caption, token) for token in tokens):
            if not caption.strip():
                raise ValueError("its caption is empty")
            return Caption(caption.strip(), tokens)
    raise ValueError("its tokens should be word/POS, with spaces between them")


def _is_token_of(caption: str, token: str) -> bool:
    match = _TOKEN.fullmatch(token)
    return match is not None and ("#" not in token or match[1].lower() in caption.lower())


def _seconds(text: str) -> float:
    if not _SECONDS.fullmatch(text.strip()) or float(text) > 1e9:
        raise ValueError(f"'{text}' is no time in seconds")
    return 0.0 if math.isnan(seconds := float(text)) else seconds
