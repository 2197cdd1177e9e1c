"""Reading the values that Pillow cannot read, or would cut to 8 bits, mostly with imagecodecs."""

import io
import mmap
import re
from dataclasses import dataclass
from typing import Self

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from shardyard_store.errors import SampleError
from shardyard_store.formats.images import signatures
from shardyard_store.formats.images.depth import Values
from shardyard_store.formats.images.limits import pixel_limit, require_within_limit, too_large

_Tag = ExifTags.Base
_UNSIGNED = 1
_BLACK_IS_ZERO, _RGB = 1, 2
_NETPBM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*)++(\d++)){3}\s")
_JPEG_2000_SIZES = b"\xff\x4f\xff\x51"


def decode_with(codec: str, name: str, data: bytes, **options: object) -> Values:
    """Decode with one of imagecodecs' codecs. `name` is the format's, for messages."""
    # The codec refuses a buffer that is too small, before it decodes. Unused pages cost nothing.
    buffer = mmap.mmap(-1, 3 * limit, mmap.MAP_PRIVATE) if (limit := pixel_limit()) else None
    decode = getattr(imagecodecs, f"{codec}_decode")
    try:
        values: Values = decode(data, out=buffer, **options)
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        if "buffer is smaller" in str(error):
            raise too_large("the image") from error
        raise SampleError(f"the image is truncated or corrupt ({name}: {error})") from error
    require_within_limit(*values.shape[:2])
    return values.copy()


@dataclass(frozen=True)
class Tiff:
    """What the tags of a TIFF's first page say about its values."""

    bits: int
    channels: int
    photometric: int
    is_unsigned: bool
    is_planar: bool
    is_big_endian: bool
    orientation: int

    @classmethod
    def of(cls, data: bytes) -> Self:
        """Raises SampleError for camera raw, whose first page is only a preview."""
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
        (file := io.BytesIO(data)).seek(tags.next)
        tags.load(file)
        is_preview = tags.get(_Tag.NewSubfileType, 0) == 1 and _Tag.SubIFDs in tags
        if is_preview or _Tag.DNGVersion in tags:
            raise SampleError(signatures.RAW_IN_TIFF)
        require_within_limit(tags[_Tag.ImageLength], tags[_Tag.ImageWidth])
        channels = tags.get(_Tag.SamplesPerPixel, 1)
        return cls(
            bits=tags.get(_Tag.BitsPerSample, (1,))[0],
            channels=channels,
            photometric=tags.get(_Tag.PhotometricInterpretation, 0),
            is_unsigned=tags.get(_Tag.SampleFormat, (_UNSIGNED,))[0] == _UNSIGNED,
            is_planar=channels > 1 and tags.get(_Tag.PlanarConfiguration) == 2,
            is_big_endian=data.startswith(b"MM"),
            orientation=tags.get(_Tag.Orientation, 1),
        )

    @property
    def is_deep(self) -> bool:
        return self.bits > 8 or not self.is_unsigned

    @property
    def is_grey_or_rgb(self) -> bool:
        if self.photometric == _RGB:
            return self.channels >= 3
        return self.photometric == _BLACK_IS_ZERO and self.channels <= 2

    @property
    def suits_pillow(self) -> bool:
        """False where Pillow would give wrong values without an error."""
        if not self.is_deep or not self.is_grey_or_rgb:
            return True
        if self.is_unsigned:
            return self.bits <= 16 and not self.is_planar
        return self.bits > 8 and not self.is_big_endian

    def values(self, data: bytes) -> Values:
        if not self.is_grey_or_rgb:
            raise SampleError(
                f"the image is a TIFF with {self.channels} bands of {self.bits} bits, which are "
                "neither grey nor RGB; save the bands that you need as one of those"
            )
        values = decode_with("tiff", "this TIFF", data)
        return np.moveaxis(values, 0, 2) if self.is_planar else values


def jpeg_2000_depth(data: bytes) -> tuple[int, bool]:
    """The bits of a JPEG 2000's first channel, and whether it is signed."""
    field = data[data.index(_JPEG_2000_SIZES) + 42]
    return (field & 0x7F) + 1, field > 0x7F


def netpbm_max(data: bytes) -> int:
    """The value that stands for white in a PGM or PPM; 0 for any other file."""
    return int(header[2]) if (header := _NETPBM_HEADER.match(data)) else 0


def netpbm_values(data: bytes, image: Image.Image) -> Values:
    """The values of a PGM or PPM of more than 8 bits."""
    header = _NETPBM_HEADER.match(data)
    assert header
    shape = (image.height, image.width, 3 if header[1] in b"36" else 1)
    count = shape[0] * shape[1] * shape[2]
    if header[1] in b"56":
        return np.frombuffer(data, ">u2", count, header.end()).reshape(shape)
    numbers = re.sub(rb"#[^\r\n]*", b"", data[header.end() :]).split()[:count]
    return np.array(list(map(int, numbers)), np.uint16).reshape(shape)
