"""Image decoding, with the same rules for building and for loading.

The format is detected from the content. Every mode is converted to RGB, alpha is dropped, 16-bit
values are scaled to 8 bits, an animation gives its first frame, and EXIF orientation is applied.

Ordinary JPEGs (not CMYK, and with no orientation to apply) are decoded by simplejpeg, which gives
the same pixels as Pillow and can write them straight into a batch. Pillow decodes all the rest.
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
"""An RGB image of shape (height, width, 3)."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF", "JPEG2000", "QOI", "TGA")
_TRANSPOSE_BY_ORIENTATION = {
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
    """Detect `jpg`, `png` or `webp` from the first bytes. Returns None for anything else."""
    if data[:3] == b"\xff\xd8\xff":
        return "jpg"
    if data[:8] == b"\x89PNG\r\n\x1a\n":
        return "png"
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    return None


def decode_image(data: bytes, *, exif: bool = True) -> Pixels:
    """Decode the whole image. Raises SampleError if it cannot be decoded."""
    return EncodedImage(data, exif=exif).decode()


def pixel_limit() -> int | None:
    """The maximum number of pixels in an image, which is where Pillow starts to refuse them."""
    return None if Image.MAX_IMAGE_PIXELS is None else 2 * Image.MAX_IMAGE_PIXELS


class EncodedImage:
    """An image whose header has been parsed, and whose pixels `decode` decodes."""

    __slots__ = ("_check_colorspace", "_data", "_exif", "_shape")

    def __init__(self, data: bytes, *, exif: bool = True) -> None:
        if not data:
            raise SampleError("the image is empty (0 bytes)")
        self._data = data
        self._exif = exif
        self._shape: tuple[int, int, int] | None = None
        """Known only for an ordinary JPEG."""
        self._check_colorspace: str | None = None
        """For a JPEG that Pillow decodes: the colour space of simplejpeg's check for damage."""
        if not data.startswith(b"\xff\xd8\xff"):
            return
        try:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        except (ValueError, KeyError):  # damaged, or a subsampling that simplejpeg does not know
            return
        if (limit := pixel_limit()) and height * width > limit:
            raise _too_large(f"the image of {width}x{height}")
        if colorspace in ("CMYK", "YCCK"):
            self._check_colorspace = "CMYK"
        elif exif and _may_have_orientation(data):
            self._check_colorspace = "GRAY"
        else:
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
        try:
            if into is not None and into.shape == self._shape:
                simplejpeg.decode_jpeg(self._data, buffer=into)
                return into
            if self._shape:
                return _decode_reduced(self._data, *self._shape[:2], at_least)
            if self._check_colorspace:
                simplejpeg.decode_jpeg(
                    self._data, self._check_colorspace, min_height=1, min_width=1
                )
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
        return _orientation_transpose(Image.open(io.BytesIO(jpeg), formats=["JPEG"])) is not None
    except Exception:  # decoding with Pillow will report the cause
        return True


def _is_damage(message: str, jpeg: bytes) -> bool:
    """Whether libjpeg's error means wrong pixels. Pillow would silently accept most of these."""
    if stray := _STRAY_BYTES.search(message):
        # Cameras leave padding before the end marker, which is harmless. Leftover data that is not
        # zero means that the decoder lost sync.
        count, marker = int(stray[1]), int(stray[2], 16)
        end = jpeg.rfind(b"\xff\xd9")
        in_scan = 0xD0 <= marker <= 0xD9
        return in_scan and count > 8 and any(jpeg[end - count : end])
    return "Corrupt JPEG data" in message or "Premature end" in message


def _decode_with_pillow(data: bytes, exif: bool) -> Pixels:
    if image_format(data) == "png":
        # Decoding does not verify the checksums.
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    return pixels_of(Image.open(io.BytesIO(data), formats=_known_formats()), exif=exif)


def pixels_of(image: Image.Image, *, exif: bool = True) -> Pixels:
    """Convert an image that Pillow has opened or created, by this module's rules."""
    image.load()
    method = _orientation_transpose(image) if exif else None
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.mode != "RGB":
        image.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn
        image = image.convert("RGB")
    return np.array(image if method is None else image.transpose(method))


def _orientation_transpose(image: Image.Image) -> Image.Transpose | None:
    """The transpose that makes an image upright, or None if it needs none."""
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata is no reason to lose good pixels
        return None


@cache
def _known_formats() -> list[str]:
    """The formats to try. Only raster formats: for some others, Pillow runs an external program."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def covering_size(pixels: Pixels, height: int, width: int) -> tuple[int, int]:
    """The smallest (rows, columns) to resize an image to so that it covers `height` by `width`.

    The aspect ratio is kept, with torchvision's rounding.
    """
    rows, columns = pixels.shape[:2]
    if rows * width >= columns * height:
        rows, columns = width * rows // columns, width
    else:
        rows, columns = height, height * columns // rows
    if (limit := pixel_limit()) and rows * columns > limit:
        raise SampleError(f"resized to {columns}x{rows}, it has more than {limit:,} pixels")
    return rows, columns
