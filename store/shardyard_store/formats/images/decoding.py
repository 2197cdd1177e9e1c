"""The one decoding rule for building and loading.

The format is told by content. Any mode becomes RGB, alpha is dropped, 16 bits are scaled to 8,
an animation gives its first frame, and EXIF orientation is applied.

Ordinary JPEGs go through simplejpeg, which gives Pillow's pixels and can write them straight into
a batch. Everything else goes through Pillow.
"""

import io
import re
from functools import cache

import numpy as np
import numpy.typing as npt
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from shardyard_store.errors import SampleError

Pixels = npt.NDArray[np.uint8]
"""Height, width and three channels."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF", "JPEG2000", "QOI", "TGA")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_APP1, _START_OF_SCAN = b"\xff\xe1", b"\xff\xda"
_METADATA = re.compile(rb"\xff[\xd8\xe1-\xef\xfe]")


def image_format(data: bytes) -> str | None:
    """`jpg`, `png` or `webp` by the first bytes, or None for anything else."""
    if data[:3] == b"\xff\xd8\xff":
        return "jpg"
    if data[:8] == b"\x89PNG\r\n\x1a\n":
        return "png"
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    return None


def decode_image(data: bytes, *, exif: bool = True) -> Pixels:
    """Decode every pixel, or raise SampleError with the cause."""
    return EncodedImage(data, exif=exif).decode()


def pixel_limit() -> int | None:
    """The most pixels an image may have: the count above which Pillow refuses one."""
    return None if Image.MAX_IMAGE_PIXELS is None else 2 * Image.MAX_IMAGE_PIXELS


class EncodedImage:
    """`decode_image` in two steps: making one looks at the header, and `decode` does the rest."""

    __slots__ = ("_check_as", "_data", "_exif", "_shape")

    def __init__(self, data: bytes, *, exif: bool = True) -> None:
        if not data:
            raise SampleError("the image is empty (0 bytes)")
        self._data = data
        self._exif = exif
        self._shape: tuple[int, int, int] | None = None
        """Known only for an ordinary JPEG."""
        self._check_as: str | None = None
        """For a JPEG that is left to Pillow: the colour space in which to look for damage."""
        if not data.startswith(b"\xff\xd8\xff"):
            return
        try:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        except (ValueError, KeyError):  # damaged, or subsampled in a way that it has no name for
            return
        if (limit := pixel_limit()) and height * width > limit:
            raise _too_large(f"the image of {width}x{height}")
        if colorspace in ("CMYK", "YCCK"):
            self._check_as = "CMYK"
        elif exif and _may_be_turned(data):
            self._check_as = "GRAY"
        else:
            self._shape = (height, width, 3)

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """That of an `into` which `decode` would use, if it would use any."""
        return self._shape

    def decode(self, into: Pixels | None = None, at_least: tuple[int, int] | None = None) -> Pixels:
        """The result is `into` itself if the image is an ordinary JPEG of just that shape.

        `at_least` lets such a JPEG be decoded at a half, a quarter or an eighth of its size, as
        long as that covers this height and width.
        """
        try:
            if into is not None and into.shape == self._shape:
                simplejpeg.decode_jpeg(self._data, buffer=into)
                return into
            if self._shape:
                return _decode_reduced(self._data, *self._shape[:2], at_least)
            if self._check_as:
                simplejpeg.decode_jpeg(self._data, self._check_as, min_height=1, min_width=1)
        except ValueError as error:
            if _is_damage(str(error), self._data):
                raise SampleError(f"the image is truncated or corrupt ({error})") from error
        try:
            return _decode_with_pillow(self._data, self._exif)
        except MemoryError:
            raise
        except Image.DecompressionBombError as error:
            raise _too_large("the image") from error
        except UnidentifiedImageError as error:
            raise SampleError("the image is damaged at its start, or in no known format") from error
        except Exception as error:  # Pillow's plugins raise nearly any type on damaged data
            raise SampleError(f"the image is truncated or corrupt ({error})") from error


def _too_large(what: str) -> SampleError:
    return SampleError(
        f"{what} has more than the limit of {pixel_limit():,} pixels, "
        "which is twice PIL.Image.MAX_IMAGE_PIXELS"
    )


def _decode_reduced(
    jpeg: bytes, height: int, width: int, at_least: tuple[int, int] | None
) -> Pixels:
    factor = 1
    if at_least:
        spare = min(height // at_least[0], width // at_least[1])
        factor = next((each for each in (8, 4, 2) if each <= spare), 1)
    # libjpeg takes the smallest scale that reaches these, and a tiny image reaches them at many.
    least = (-(-height // factor), -(-width // factor)) if factor > 1 else (0, 0)
    pixels: Pixels = simplejpeg.decode_jpeg(jpeg, min_height=least[0], min_width=least[1])
    return pixels


def _may_be_turned(jpeg: bytes) -> bool:
    """Only an APP1 segment can hold an orientation, so most files need no closer look."""
    # With no metadata before it, the first start of a scan is not that of some thumbnail.
    if not _METADATA.search(jpeg, 2, jpeg.find(_START_OF_SCAN)) or _APP1 not in jpeg:
        return False
    try:
        return _turn(Image.open(io.BytesIO(jpeg), formats=["JPEG"])) is not None
    except Exception:  # decoding with Pillow will name the cause
        return True


def _is_damage(complaint: str, jpeg: bytes) -> bool:
    """Whether libjpeg's complaint means wrong pixels. Pillow would pass most of these silently."""
    if stray := _STRAY_BYTES.search(complaint):
        # Cameras leave padding before the end marker. Real data left over means a lost decoder.
        count, marker = int(stray[1]), int(stray[2], 16)
        end = jpeg.rfind(b"\xff\xd9")
        in_scan = 0xD0 <= marker <= 0xD9
        return in_scan and count > 8 and any(jpeg[end - count : end])
    return "Corrupt JPEG data" in complaint or "Premature end" in complaint


def _decode_with_pillow(data: bytes, exif: bool) -> Pixels:
    if image_format(data) == "png":
        # Decoding alone does not look at the checksums.
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    return pixels_of(Image.open(io.BytesIO(data), formats=_known_formats()), exif=exif)


def pixels_of(image: Image.Image, *, exif: bool = True) -> Pixels:
    """The same rule, for an image that Pillow has opened or made."""
    image.load()
    turn = _turn(image) if exif else None
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.mode != "RGB":
        image.info.pop("transparency", None)  # dropped anyway, and Pillow would warn of it
        image = image.convert("RGB")
    return np.array(image if turn is None else image.transpose(turn))


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata is no reason to lose good pixels
        return None


@cache
def _known_formats() -> list[str]:
    """Raster formats only: for some others, Pillow would run an outside program."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def covering_size(pixels: Pixels, height: int, width: int) -> tuple[int, int]:
    """The rows and columns at which an image just covers a frame, with torchvision's rounding."""
    rows, columns = pixels.shape[:2]
    if rows * width >= columns * height:
        rows, columns = width * rows // columns, width
    else:
        rows, columns = height, height * columns // rows
    if (limit := pixel_limit()) and rows * columns > limit:
        raise SampleError(f"resized to {columns}x{rows}, it has more than {limit:,} pixels")
    return rows, columns
