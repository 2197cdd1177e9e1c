"""Image decoding, with the same rules for building and for loading.

Ordinary JPEGs (not CMYK, with no orientation to apply, and with no flaw) are decoded by simplejpeg,
which gives the same pixels as Pillow and can write them straight into a batch. `any_format` decodes
all the rest.
"""

import io
import logging
import re
from functools import cache

import imagecodecs
import simplejpeg
from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import DEFAULT_OPTIONS, DecodeOptions, decode_any
from shardyard_store.formats.images.any_format import Pixels as Pixels
from shardyard_store.formats.images.jpeg import baseline_height_offset, frame_of
from shardyard_store.formats.images.limits import pixel_limit, require_within_limit
from shardyard_store.formats.images.orientation import UPRIGHT, orientation_of
from shardyard_store.formats.images.signatures import image_format as image_format

_APP1, _START_OF_SCAN = b"\xff\xe1", b"\xff\xda"
_METADATA = re.compile(rb"\xff[\xd8\xe1-\xef\xfe]")


def decode_image(data: bytes, *, exif: bool = True) -> Pixels:
    """Decode the whole image. Raises SampleError if it cannot be decoded."""
    return EncodedImage(data, exif=exif).decode()


class EncodedImage:
    """An image whose header has been parsed, and whose pixels `decode` decodes."""

    __slots__ = ("_colorspace", "_data", "_exif", "_options", "_shape", "checksum")

    def __init__(
        self, data: bytes, *, exif: bool = True, options: DecodeOptions = DEFAULT_OPTIONS
    ) -> None:
        if not data:
            raise SampleError("the image is empty (0 bytes)")
        self._data = data
        self._exif = exif
        self._options = options
        self.checksum: int | None = None
        """The CRC-32 that these bytes had when a build decoded them, if the caller knows it."""
        self._shape: tuple[int, int, int] | None = None
        """Known only for a JPEG whose header is ordinary."""
        if not data.startswith(b"\xff\xd8\xff"):
            return
        try:
            height, width, self._colorspace, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        except (ValueError, KeyError):  # damaged, or a subsampling that simplejpeg does not know
            return
        require_within_limit(height, width)
        if self._colorspace not in ("CMYK", "YCCK") and not (exif and _may_have_orientation(data)):
            self._shape = (height, width, 3)

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """The shape that `into` must have for `decode` to use it; None if it cannot use one."""
        return self._shape

    def decode(self, into: Pixels | None = None, at_least: tuple[int, int] | None = None) -> Pixels:
        """Decode the pixels, into `into` if this is an ordinary JPEG of exactly that shape.

        With `at_least`, a (height, width), an ordinary JPEG may be decoded at a half, a quarter or
        an eighth of its size, provided that the result is no smaller than that.
        """
        if (pixels := self.decode_ordinary(into, at_least)) is None:
            decoded = decode_any(self._data, self._options, exif=self._exif)
            if decoded.assumed_max:
                warn_of_guessed_range(decoded.assumed_max)
            return decoded.pixels
        return pixels

    def decode_ordinary(
        self, into: Pixels | None = None, at_least: tuple[int, int] | None = None
    ) -> Pixels | None:
        """Like `decode` for an ordinary JPEG. Returns None for any other image."""
        if self._shape is None:
            return None
        try:
            if into is not None and into.shape == self._shape:
                simplejpeg.decode_jpeg(self._data, buffer=into)
                return into
            if at_least and self._colorspace != "YCbCr" and _may_be_lossless(self._data):
                at_least = None
            return _decode_reduced(self._data, *self._shape[:2], at_least)
        except ValueError:
            return None

    def decode_top(self, rows: int) -> Pixels:
        """Decode at least the first `rows` rows, with the pixels that `decode` gives them.

        Most damage shows only at a JPEG's end, so the rest is left out only if a build has decoded
        the same bytes. Rows above a crop cannot be left out: each is coded after the one before.
        """
        height = rows + 2  # colour is interpolated from the row below
        if self._shape and height < self._shape[0] and (offset := self._checked_height_offset()):
            # libjpeg stops at the declared height, and only warns of the data that follows.
            shorter = bytearray(self._data)
            shorter[offset : offset + 2] = height.to_bytes(2)
            pixels: Pixels = simplejpeg.decode_jpeg(shorter, strict=False)
            return pixels
        return self.decode()

    def intact_baseline(self) -> bytes | None:
        """Return the bytes of an ordinary baseline JPEG with no damage; None for any other image.

        Unless a build has decoded the same bytes, finding out takes over half the time of decoding.
        """
        if self._shape is None or self._colorspace not in ("YCbCr", "Gray"):
            return None
        if self._checked_height_offset() or (
            baseline_height_offset(self._data) and self.decode_ordinary(at_least=(1, 1)) is not None
        ):
            return self._data
        return None

    def _checked_height_offset(self) -> int | None:
        # libdeflate's CRC-32 takes a fifth of zlib's time.
        if self.checksum is None or imagecodecs.deflate_crc32(self._data) != self.checksum:
            return None
        return baseline_height_offset(self._data)


@cache
def warn_of_guessed_range(white: int) -> None:
    """Log a guess that no build reports, once in each process."""
    logging.getLogger("shardyard").warning(
        "An image of more than 8 bits was taken to range over 0..%d, a guess from its own values. "
        "To give all images one scale, build the dataset with `pixel_range` in its `params`.",
        white,
    )


def _decode_reduced(
    jpeg: bytes, height: int, width: int, at_least: tuple[int, int] | None
) -> Pixels:
    factor = 1
    if at_least:
        max_factor = min(height // at_least[0], width // at_least[1])
        factor = next((each for each in (8, 4, 2) if each <= max_factor), 1)
    # libjpeg picks the smallest scale that reaches this size. For full size pass zeros, because a
    # tiny image also rounds up to its own size at smaller scales.
    min_size = (-(-height // factor), -(-width // factor)) if factor > 1 else (0, 0)
    pixels: Pixels = simplejpeg.decode_jpeg(jpeg, min_height=min_size[0], min_width=min_size[1])
    return pixels


def _may_have_orientation(jpeg: bytes) -> bool:
    """Whether a JPEG may have an EXIF orientation. Most files are ruled out by a byte search.

    Only an APP1 segment can hold an orientation.
    """
    # If no metadata comes before the first start-of-scan marker, that marker cannot belong to an
    # embedded thumbnail, so it ends the header.
    if not _METADATA.search(jpeg, 2, jpeg.find(_START_OF_SCAN)) or _APP1 not in jpeg:
        return False
    try:
        return orientation_of(Image.open(io.BytesIO(jpeg), formats=["JPEG"])) != UPRIGHT
    except Exception:  # `decode_any` will cope, or report the cause
        return True


def _may_be_lossless(jpeg: bytes) -> bool:
    """libjpeg cannot reduce a lossless JPEG, and would write past the end of the small buffer.

    It refuses one in YCbCr before it writes anything.
    """
    frame = frame_of(jpeg)
    return frame is None or frame.is_lossless


def covering_size(pixels: Pixels, height: int, width: int) -> tuple[int, int]:
    return covering_shape(pixels.shape[:2], height, width)


def covering_shape(shape: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    """The smallest (rows, columns) to resize an image to so that it covers `height` by `width`.

    The aspect ratio is kept, with torchvision's rounding.
    """
    rows, columns = shape
    if rows * width >= columns * height:
        rows, columns = width * rows // columns, width
    else:
        rows, columns = height, height * columns // rows
    if (limit := pixel_limit()) and rows * columns > limit:
        raise SampleError(f"resized to {columns}x{rows}, it has more than {limit:,} pixels")
    return rows, columns
