"""Checking a source image, and encoding it for storage in a tar."""

from dataclasses import dataclass
from typing import Literal

from shardyard_assets.recipes.decoding.pixels import decode_source, framed
from shardyard_store.formats.images.any_format import (
    DEFAULT_OPTIONS,
    DecodeOptions,
)
from shardyard_store.formats.images.decoding import EncodedImage
from shardyard_store.formats.images.encoding import encode_pixels
from shardyard_store.formats.images.signatures import image_format as suffix_of

ImageFormat = Literal["keep", "webp", "png", "jpg", "raw"]


@dataclass(frozen=True)
class Encoded:
    suffix: str
    data: bytes
    width: int
    height: int
    assumed_max: int | None = None
    """The source's value that was taken for white, if that was a guess."""


def encode_image(
    data: bytes,
    image_format: ImageFormat,
    frame: tuple[int, int] | None = None,
    options: DecodeOptions = DEFAULT_OPTIONS,
) -> Encoded:
    """Check the image by decoding it, resize and crop it to `frame` (height, width), and encode it.

    With `keep`, the original bytes are kept if WebDataset readers get the same pixels from them and
    no pixel had to change.
    """
    if (
        image_format == "keep"
        and (shape := (image := EncodedImage(data)).shape)
        and frame in (None, shape[:2])
        # Decoding at 1/8 scale still reads every coefficient, so it finds any corruption.
        and image.decode_ordinary(at_least=(1, 1)) is not None
    ):
        return Encoded("jpg", data, shape[1], shape[0])
    decoded = decode_source(data, options)
    pixels = framed(decoded.pixels, frame)
    kept = decoded.portable if image_format == "keep" and pixels is decoded.pixels else None
    if kept and (suffix := suffix_of(kept)):
        data = kept
    else:
        suffix, data = encode_pixels(pixels, "png" if image_format == "keep" else image_format)
    return Encoded(suffix, data, pixels.shape[1], pixels.shape[0], decoded.assumed_max)
