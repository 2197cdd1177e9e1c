"""Telling a damaged JPEG from one whose pixels are intact.

libjpeg warns of damage and carries on, and Pillow ignores its warnings. simplejpeg reports them,
but only the first, so a harmless flaw in the header would hide damage after it. A JPEG that draws a
warning is therefore stripped to what its pixels need, and checked again.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.orientation import UPRIGHT, exif_with, orientation_in

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _RESTART_INTERVAL, _JFIF, _APP1, _ADOBE, _COMMENT = 0xDA, 0xDD, 0xE0, 0xE1, 0xEE, 0xFE
_BASELINE, _JPEG_LS = 0xC0, 0xF7
_FRAMES = {*range(0xC0, 0xD0), _JPEG_LS} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL, _PROGRESSIVE, _LOSSLESS = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA), (0xC3, 0xCB)
_FIRST_ARITHMETIC = 0xC9
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_MARKER_OR_RESTART = re.compile(rb"\xff[^\x00\xff]")
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_HARMLESS_STRAY = 8
_PLAIN_JFIF = b"JFIF\0\1\1\0\0\1\0\1\0\0"


class Frame(NamedTuple):
    """A JPEG's frame header."""

    marker: int
    bits: int
    height: int
    width: int
    channels: int

    @property
    def is_lossless(self) -> bool:
        return self.marker in _LOSSLESS

    @property
    def is_jpeg_ls(self) -> bool:
        return self.marker == _JPEG_LS


class Stripped(NamedTuple):
    data: bytes
    """A JPEG with the same pixels and orientation, and no other metadata."""
    new_ending: bool
    """Whether stray bytes were cut, or the end marker was added."""


class _Segment(NamedTuple):
    marker: int
    body: bytes
    end: int


def frame_of(data: bytes) -> Frame | None:
    position = len(_START)
    while (segment := _next_segment(data, position)) and segment.marker != _SCAN:
        if segment.marker in _FRAMES and len(segment.body) >= 6:
            return Frame(segment.marker, *struct.unpack_from(">BHHB", segment.body))
        position = segment.end
    return None


def baseline_height_offset(data: bytes) -> int | None:
    """Where a JPEG stores its height, if it is a baseline one with no flaw at either end."""
    if not data.endswith(_END) or data.endswith(bytes(2) + _END):
        return None
    try:
        simplejpeg.decode_jpeg_header(data, strict=True)
    except ValueError:
        return None
    position = len(_START)
    while data[position : position + 1] == b"\xff" and data[position + 1] not in (0xFF, _SCAN):
        if data[position + 1] == _BASELINE:
            return position + 5
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    return None


def first_warning(data: bytes, frame: Frame) -> str:
    """Read every coefficient, and return libjpeg's first warning or error; '' if it has none."""
    # libjpeg cannot reduce a lossless JPEG, and would write past the end of a small buffer.
    side = 0 if frame.is_lossless else 1
    colorspace = {4: "CMYK", 3: "RGB" if frame.is_lossless else "GRAY"}.get(frame.channels, "GRAY")
    try:
        simplejpeg.decode_jpeg(data, colorspace, min_height=side, min_width=side)
    except ValueError as error:
        return str(error)
    return ""


def stripped(data: bytes, frame: Frame, *, accept_stray_bytes: bool) -> Stripped:
    """Strip a JPEG of its flaws. Raises SampleError if its pixels are damaged."""
    content, is_whole, has_end = _essentials(data, frame)
    if not has_end:
        # Zeros, as an interrupted download leaves, decode as pixels. Arithmetic coding gives no
        # warning when its data runs out.
        content = _without_padding(content)
        if (
            not is_whole
            or frame.marker >= _FIRST_ARITHMETIC
            or first_warning(content + _END, frame)
        ):
            raise damaged("Premature end of JPEG file")
        return Stripped(content + _END, new_ending=True)
    warning = first_warning(content + _END, frame)
    if _stray_at_end(warning) and content.endswith(bytes(_stray_at_end(warning))):
        # Cameras pad with zeros. But if the decoder needed some of them, they fill a hole.
        content = _without_padding(content) + bytes(2)
        warning = first_warning(content + _END, frame)
    if count := _stray_at_end(warning):
        if not accept_stray_bytes:
            raise SampleError(
                f"the JPEG ends with {count:,} stray bytes, which damage also leaves; if the "
                "picture is intact, set `accept_stray_bytes: true` in `params`"
            )
        return Stripped(content[:-count] + _END, new_ending=True)
    if stray := _STRAY.search(warning):
        count = int(stray[1])
        if count > _HARMLESS_STRAY and bytes(count) + bytes.fromhex(f"ff{stray[2]}") not in content:
            raise damaged(warning)
    elif "Corrupt JPEG data" in warning or "Premature end" in warning:
        raise damaged(warning)
    return Stripped(content + _END, new_ending=False)


def require_end(data: bytes, frame: Frame) -> None:
    """Raise SampleError if a JPEG stops before its end marker."""
    if not _essentials(data, frame)[2]:
        raise damaged("Premature end of JPEG file")


def damaged(cause: object) -> SampleError:
    return SampleError(f"the image is truncated or corrupt ({cause})")


def _stray_at_end(warning: str) -> int:
    stray = _STRAY.search(warning)
    return int(stray[1]) if stray and stray[2] == "d9" and int(stray[1]) > _HARMLESS_STRAY else 0


def _without_padding(content: bytes) -> bytes:
    content = content.rstrip(b"\0")
    return content + b"\0" * content.endswith(b"\xff")  # in a scan, 0xFF is followed by a zero


def _next_segment(data: bytes, position: int) -> _Segment | None:
    """The first segment at or after `position`, or None at the end. Other bytes are skipped."""
    if not (found := _MARKER.search(data, position)) or found[0] == _END:
        return None
    end = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2]))
    return _Segment(found[0][1], data[found.end() + 2 : end], end)


def _essentials(data: bytes, frame: Frame) -> tuple[bytes, bool, bool]:
    """Return the JPEG without its metadata and end marker; whether it has all of its scans; and
    whether it had that marker.
    """
    jfif, parts, blocks = b"", list[bytes](), dict[str, bytes]()
    finished: set[tuple[int, int]] = set()
    position, scan_end = len(_START), _MARKER_OR_RESTART
    while len(finished) < 64 * frame.channels and (segment := _next_segment(data, position)):
        marker, body, position = segment
        if marker == _SCAN:
            body = body[:-3] + b"\0\x3f\0" if frame.marker in _SEQUENTIAL else body
            finished.update(_finished_by(body, frame))
            start, following = position, scan_end.search(data, position)
            position = following.start() if following else len(data)
            parts += [_encoded(marker, body), data[start:position].rstrip(b"\xff")]
        elif marker == _JFIF and body.startswith(b"JFIF\0"):  # it implies the colour space
            jfif = _encoded(marker, _PLAIN_JFIF)
        elif marker == _ADOBE and body.startswith(b"Adobe") and len(body) >= 12:
            transform = body[11] and (2 if frame.channels == 4 else 1)  # as libjpeg assumes
            parts.append(_encoded(marker, body[:11] + bytes([transform])))
        elif marker == _APP1 and body.startswith((b"Exif\0\0", b"http://ns.adobe.com/xap/")):
            blocks.setdefault("exif" if body.startswith(b"Exif") else "xmp", body)
        elif not (_JFIF <= marker <= 0xEF or marker == _COMMENT):
            parts.append(_encoded(marker, body))
            scan_end = _MARKER if marker == _RESTART_INTERVAL else scan_end
    if (orientation := orientation_in(blocks)) != UPRIGHT:
        parts.insert(0, _encoded(_APP1, exif_with(orientation)))
    content = b"".join([_START, jfif, *parts])
    return content, len(finished) >= 64 * frame.channels, data.find(_END, position) >= 0


def _finished_by(scan: bytes, frame: Frame) -> Iterator[tuple[int, int]]:
    """Yield each (channel, coefficient) whose last bit is in the scan with this header."""
    first, last, low_bit = 0, 63, 0
    if frame.marker in _PROGRESSIVE and len(scan) >= 3:
        first, last, low_bit = scan[-3], min(scan[-2], 63), scan[-1] & 0xF
    for channel in () if low_bit else scan[1:-3:2]:
        yield from ((channel, coefficient) for coefficient in range(first, last + 1))


def _encoded(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
