"""Decoding an image of any format, depth and mode, and with any flaw that leaves its pixels intact.

The format is detected from the content. Every mode is converted to RGB, alpha is dropped, an
animation gives its first frame, and EXIF orientation is applied.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import numpy.typing as npt
from PIL import Image, UnidentifiedImageError

from shardyard_store.errors import SampleError, ShardyardError
from shardyard_store.formats.images import chunks, jpeg, signatures
from shardyard_store.formats.images.depth import DARK, PixelRange, Values, to_8_bits
from shardyard_store.formats.images.limits import require_within_limit, too_large
from shardyard_store.formats.images.orientation import UPRIGHT, orientation_of, upright
from shardyard_store.formats.images.stored_values import (
    Tiff,
    decode_with,
    jpeg_2000_depth,
    netpbm_max,
    netpbm_values,
)

Pixels = npt.NDArray[np.uint8]
"""An RGB image of shape (height, width, 3)."""

# Only raster formats: for some others, Pillow runs an external program. TGA, PCX and DIB have
# little or no signature, so they come last.
_PILLOW_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF", "JPEG2000", "QOI"),
    *("PSD", "DDS", "SUN", "ICO", "TGA", "PCX", "DIB"),
)


@dataclass(frozen=True)
class DecodeOptions:
    """What only the user can know about some images."""

    pixel_range: PixelRange | None = None
    """The range of images of more than 8 bits. None has it guessed for each image."""
    accept_stray_bytes: bool = False
    """Whether to take bytes between a JPEG's last pixel and its end marker for harmless."""


DEFAULT_OPTIONS = DecodeOptions()


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    assumed_max: int | None = None
    """The value that was taken for white, if that was a guess."""
    portable: bytes | None = None
    """A file from which other programs get these pixels too: the original, or a repaired JPEG."""


def decode_any(data: bytes, options: DecodeOptions, *, exif: bool = True) -> Decoded:
    """Decode an image. Raises SampleError, with the cause, if it cannot be decoded."""
    try:
        return _Decoder(options, exif).decode(data)
    except (MemoryError, ShardyardError):
        raise
    except Image.DecompressionBombError as error:
        raise too_large("the image") from error
    except UnidentifiedImageError as error:
        raise SampleError("the image is damaged at its start, or in no known format") from error
    except Exception as error:  # Pillow's plugins raise nearly any type on damaged data
        raise jpeg.damaged(error) from error


def from_values(values: Values, options: DecodeOptions, orientation: int = UPRIGHT) -> Decoded:
    """Convert an array of grey or RGB values, with or without alpha."""
    if values.ndim == 3:
        values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    if values.dtype == np.bool_:
        values = values * np.uint8(255)
    scaled, assumed_max = to_8_bits(values, options.pixel_range)
    return Decoded(_as_rgb(Image.fromarray(np.ascontiguousarray(scaled)), orientation), assumed_max)


def values_of(image: Image.Image, *, exif: bool = True) -> Values:
    """The upright values of an image that Pillow has opened or created: deep grey, or `Pixels`."""
    image.load()
    orientation = orientation_of(image) if exif else UPRIGHT
    if _is_deep_grey(image):
        return np.asarray(upright(image, orientation))
    return _as_rgb(image, orientation)


class _Decoder:
    def __init__(self, options: DecodeOptions, exif: bool) -> None:
        self._options = options
        self._exif = exif

    def decode(self, data: bytes) -> Decoded:
        kind = signatures.image_format(data)
        if kind == "jpg":
            return self._jpeg(data)
        if kind:
            return self._png_or_webp(data, kind)
        if reason := signatures.unreadable_reason(data):
            raise SampleError(reason)
        if signatures.is_tiff(data):
            return self._tiff(data)
        if signatures.is_jpeg_xl(data):
            keep = not self._exif
            values = decode_with("jpegxl", "JPEG XL", data, index=0, keeporientation=keep)
            return from_values(values, self._options)
        if signatures.is_avif(data) and "AVIF" not in _installed_formats():
            return from_values(decode_with("avif", "AVIF", data, index=0), self._options)
        if signatures.is_jpeg_2000(data):
            return self._jpeg_2000(data)
        image = _open(data)
        if (white := netpbm_max(data)) > 255:
            return self._rescaled(image, white, lambda: netpbm_values(data, image))
        return self._with_pillow(image)

    def _jpeg(self, data: bytes) -> Decoded:
        if (frame := jpeg.frame_of(data)) is None:
            raise UnidentifiedImageError
        require_within_limit(frame.height, frame.width)
        if frame.is_jpeg_ls:
            return from_values(decode_with("jpegls", "JPEG-LS", data), self._options)
        if frame.bits != 8:
            jpeg.require_end(data, frame)
            values = decode_with("jpeg8", f"a JPEG of {frame.bits} bits", data)
            return from_values(values, self._options)
        accept = self._options.accept_stray_bytes
        warning = jpeg.first_warning(data, frame)
        clean = jpeg.stripped(data, frame, accept_stray_bytes=accept) if warning else None
        if not clean or not (clean.new_ending or "ICC" in warning):
            with suppress(OSError, SyntaxError, ValueError):  # Pillow parses all metadata
                return replace(self._with_pillow(_open(data)), portable=data)
        clean = clean or jpeg.stripped(data, frame, accept_stray_bytes=accept)
        return replace(self._with_pillow(_open(clean.data)), portable=clean.data)

    def _png_or_webp(self, data: bytes, kind: str) -> Decoded:
        portable: bytes | None = data
        try:
            if kind == "png":
                _open(data).verify()  # decoding does not verify the checksums
            (image := _open(data)).load()
            orientation = orientation_of(image)
        except (MemoryError, Image.DecompressionBombError):
            raise
        except Exception as error:
            if reason := signatures.unreadable_reason(data):
                raise SampleError(reason) from error
            strip = chunks.stripped_png if kind == "png" else chunks.stripped_webp
            data, orientation = strip(data)
            image, portable = _open(data), None
        orientation = orientation if self._exif else UPRIGHT
        if _is_deep_grey(image):  # other programs clip its values at 255
            return from_values(np.asarray(image), self._options, orientation)
        decoded = Decoded(_as_rgb(image, orientation), portable=portable)
        if signatures.is_16_bit_png(data) and self._needs_all_bits(decoded):
            values = decode_with("png", "a dark PNG of 16 bits", chunks.stripped_png(data)[0])
            exact = from_values(values, self._options, orientation)
            return exact if exact.assumed_max or self._options.pixel_range else decoded
        return decoded

    def _tiff(self, data: bytes) -> Decoded:
        try:
            tiff = Tiff.of(data)
        except SampleError:
            raise
        except Exception:  # Pillow names the damage, or copes with it
            return self._with_pillow(_open(data))
        if tiff.suits_pillow:
            with suppress(UnidentifiedImageError):
                decoded = self._with_pillow(image := _open(data))
                is_cut = tiff.is_deep and tiff.is_grey_or_rgb and not _is_deep_grey(image)
                if not (is_cut and self._needs_all_bits(decoded)):
                    return decoded
        # Pillow always turns a TIFF upright.
        return from_values(tiff.values(data), self._options, tiff.orientation)

    def _jpeg_2000(self, data: bytes) -> Decoded:
        image = _open(data)
        bits, is_signed = jpeg_2000_depth(data)
        read = partial(decode_with, "jpeg2k", "this JPEG 2000", data)
        if is_signed:
            return from_values(read(), self._options)
        return self._rescaled(image, 2**bits - 1, read) if bits > 8 else self._with_pillow(image)

    def _rescaled(self, image: Image.Image, white: int, read: Callable[[], Values]) -> Decoded:
        """Decode a deep image that Pillow scales by the `white` in its header.

        A white below the full 16 bits was chosen on purpose, and so is trusted.
        """
        decoded = self._with_pillow(image, DecodeOptions(pixel_range=(0, 0xFFFF)))
        if self._options.pixel_range or (white >= 0xFFFF and self._needs_all_bits(decoded)):
            return from_values(read(), self._options)
        return decoded

    def _with_pillow(self, image: Image.Image, options: DecodeOptions | None = None) -> Decoded:
        values = values_of(image, exif=self._exif)
        return (
            Decoded(values) if values.ndim == 3 else from_values(values, options or self._options)
        )

    def _needs_all_bits(self, decoded: Decoded) -> bool:
        """Whether a deep image that Pillow has scaled must be scaled again from its own values."""
        return bool(self._options.pixel_range) or int(decoded.pixels.max()) <= DARK


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _as_rgb(image: Image.Image, orientation: int) -> Pixels:
    if image.mode != "RGB":
        image.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn
        image = image.convert("RGB")
    return np.array(upright(image, orientation))


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_installed_formats())


@cache
def _installed_formats() -> list[str]:
    Image.init()
    return [name for name in _PILLOW_FORMATS if name in Image.OPEN]
