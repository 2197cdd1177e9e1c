"""A font for each text: Pillow's own if it has the letters, else one of the system's."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont
_USUAL = ("DejaVuSans.ttf", "Arial Unicode.ttf")
_NO_LETTER = "\U0010ffff"
_PROBE_SIZE = 16


@lru_cache(4096)
def set_in_font(text: str, size: int) -> tuple[str, Font]:
    """The text, with Python's escape for each letter that no font here has, and its font."""
    letters = {letter for letter in text if not letter.isascii()}
    best, lacking = None, {letter for letter in letters if not _has(None, letter)}
    for path in _candidates(letters) if lacking else ():
        if len(left := {each for each in letters if not _has(path, each)}) < len(lacking):
            best, lacking = path, left
        if not lacking:
            break
    shown = "".join(ascii(letter)[1:-1] if letter in lacking else letter for letter in text)
    font = _font(best, size)
    assert font is not None
    return shown, font


def _candidates(letters: set[str]) -> Iterator[str]:
    yield from _USUAL
    # The highest letter is the likeliest to be of the text's own script, unless it is an emoji.
    for letter in sorted(letters, key=lambda each: (each.isalpha(), each), reverse=True)[:2]:
        yield from _fonts_with(letter)


@lru_cache(4096)
def _fonts_with(letter: str) -> list[str]:
    if program := shutil.which("fc-list"):
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            command = [program, "--format=%{file}\n", f":charset={ord(letter):x}:outline=true"]
            listed = subprocess.run(command, capture_output=True, text=True, timeout=5).stdout
            # The plain weight of a family has the shortest name, or says so.
            paths = set(listed.splitlines())
            return sorted(paths, key=lambda p: ("Sans" not in p, "Regular" not in p, len(p), p))[:4]
    return []


@cache
def _font(path: str | None, size: int, layout: ImageFont.Layout | None = None) -> Font | None:
    if path is None:
        font = ImageFont.load_default(size)
        return font if isinstance(font, Font) else None
    try:
        return ImageFont.truetype(path, size, layout_engine=layout)
    except OSError:
        return None


@lru_cache(1 << 16)
def _has(path: str | None, letter: str) -> bool:
    """A font draws the same box for every letter that it lacks."""
    font = _font(path, _PROBE_SIZE, ImageFont.Layout.BASIC)  # shaping would adorn a lone accent
    return font is not None and bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))
