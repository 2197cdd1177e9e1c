"""Stripping a PNG or WebP to the chunks that its pixels need, so that flawed metadata drops out."""

import struct
import zlib
from collections.abc import Iterator

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.orientation import orientation_in

MAX_METADATA = 64 << 20
"""The most bytes that a PNG's EXIF and XMP may unpack to. No other metadata is unpacked."""

_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_TEXT_WITH_ORIENTATION = {
    b"XML:com.adobe.xmp": "xmp",
    b"Raw profile type exif": "Raw profile type exif",
    b"exif": "exif",
}
_WEBP_PIXELS = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF")


def stripped_png(data: bytes) -> tuple[bytes, int]:
    """Return a PNG of the same pixels, and their orientation. Raises ValueError for damage."""
    parts, blocks = [data[:8]], dict[str, bytes | str]()
    room, previous, has_pixels = MAX_METADATA, b"", False
    for name, chunk in _png_chunks(data):
        body = chunk[8:-4]
        if name in (b"IHDR", b"PLTE", b"IDAT"):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise ValueError(f"its {name.decode()} chunk does not match its checksum")
            if has_pixels and previous != b"IDAT":
                raise ValueError("its pixels are interrupted by another chunk")
            has_pixels |= name == b"IDAT"
            parts.append(chunk)
        elif name == b"eXIf":
            blocks["exif"] = body
        elif name in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, rest = body.partition(b"\0")
            if kind := _TEXT_WITH_ORIENTATION.get(keyword):
                room -= len(text := _png_text(name, rest, room))
                blocks[kind] = text.decode("latin-1") if kind.startswith("Raw") else text
        previous = name
    return b"".join([*parts, _PNG_END]), orientation_in(blocks)


def stripped_webp(data: bytes) -> tuple[bytes, int]:
    """Return a WebP of the same pixels, and their orientation. Raises ValueError for damage."""
    parts, blocks, position = [b"WEBP"], dict[str, bytes](), 12
    while position + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, position)
        chunk = data[position : position + 8 + size]
        if name in _WEBP_PIXELS:
            if len(chunk) < 8 + size:
                raise ValueError("its pixels are cut short")
            parts += [chunk, bytes(size % 2)]
        elif name in (b"EXIF", b"XMP "):
            blocks[name.decode().strip().lower()] = chunk[8:]
        position += 8 + size + size % 2
    content = b"".join(parts)
    return b"RIFF" + struct.pack("<I", len(content)) + content, orientation_in(blocks)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and all bytes of each chunk before the end marker. The last may be short."""
    position = 8
    while position + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, position)
        if name == b"IEND" or not name.isalnum():
            return
        yield name, data[position : (position := position + 12 + size)]


def _png_text(chunk: bytes, after_keyword: bytes, room: int) -> bytes:
    """The text of a chunk, or b"" if it cannot be unpacked."""
    if chunk == b"tEXt":
        text, is_packed = after_keyword, False
    elif chunk == b"zTXt":
        text, is_packed = after_keyword[1:], True
    else:  # a flag, a method, a language and a translated keyword come first
        text, is_packed = after_keyword[2:].split(b"\0", 2)[-1], any(after_keyword[:1])
    try:
        text = zlib.decompressobj().decompress(text, room + 1) if is_packed else text
    except zlib.error:
        return b""
    if len(text) > room:
        raise SampleError(
            f"the image's EXIF and XMP metadata unpack to more than the limit of "
            f"{MAX_METADATA >> 20} MiB; save it without them"
        )
    return text
