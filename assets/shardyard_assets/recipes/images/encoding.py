"""From a source's image to the member that a tar holds."""

import io
from dataclasses import dataclass

from PIL import Image

from shardyard_store.formats.images import decode_image, image_format


@dataclass(frozen=True)
class Encoded:
    suffix: str
    data: bytes
    width: int
    height: int


def encode_image(data: bytes) -> Encoded:
    """Decode every pixel as the check, then keep the bytes if WebDataset's readers know them."""
    pixels = decode_image(data)
    suffix = image_format(data)
    if suffix is None or _is_16_bit_png(data):
        suffix, buffer = "png", io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
        data = buffer.getvalue()
    return Encoded(suffix, data, pixels.shape[1], pixels.shape[0])


def _is_16_bit_png(data: bytes) -> bool:
    """Grey, that is: other readers turn its values above 255 white."""
    return image_format(data) == "png" and data[24:26] == b"\x10\x00"
