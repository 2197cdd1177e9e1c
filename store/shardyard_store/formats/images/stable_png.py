"""PNG whose bytes must not change from one version of Shardyard to the next.

A Python dataset may give pixels instead of files. Every build encodes them as PNG, and the hash of
that PNG enters the shard's fingerprint. Other bytes for the same pixels would rebuild the dataset.
"""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from shardyard_store.formats.images.decoding import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB, _PAETH = 2, 4
_BLOCK_BYTES = 1 << 16
"""Rows are filtered in blocks of this size, which fit the CPU's cache with their temporaries."""


def stable_png(pixels: Pixels) -> bytes:
    """Encode a colour photograph with the writer below, and any other image with Pillow."""
    if (pixels[::8, ::8, 0] != pixels[::8, ::8, 1]).mean() > 0.5:
        data = _paeth_rle_png(pixels)
        if len(data) > pixels.size // 6:
            return data
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format="PNG", compress_level=1)
    return buffer.getvalue()


def _paeth_rle_png(pixels: Pixels) -> bytes:
    """Encode with the Paeth filter on every row, and with run-length matching only."""
    height, width, _ = pixels.shape
    padded = np.zeros((height + 1, 3 * (width + 1)), np.uint8)  # pixels outside the image are 0
    padded[1:, 3:] = pixels.reshape(height, -1)
    compressor = zlib.compressobj(1, memLevel=9, strategy=zlib.Z_RLE)
    step = max(1, _BLOCK_BYTES // padded.shape[1])
    parts = [
        compressor.compress(_paeth_filter(padded[top : top + step + 1]))
        for top in range(0, height, step)
    ]
    chunks = {
        b"IHDR": struct.pack(">IIBBxxx", width, height, 8, _RGB),
        b"IDAT": b"".join([*parts, compressor.flush()]),
        b"IEND": b"",
    }
    return _SIGNATURE + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def _paeth_filter(padded: Pixels) -> bytes:
    """Apply the Paeth filter to all rows but the first, which only supplies the row above."""
    wide = padded.astype(np.int16)
    left, above, corner = wide[1:, :-3], wide[:-1, 3:], wide[:-1, :-3]
    across, down = above - corner, left - corner
    to_left, to_above, to_corner = abs(across), abs(down), abs(across + down)
    takes_left = (to_left <= to_above) & (to_left <= to_corner)
    takes_above = ~takes_left & (to_above <= to_corner)
    rows = np.full((len(left), left.shape[1] + 1), _PAETH, np.uint8)
    rows[:, 1:] = wide[1:, 3:] - (corner + down * takes_left + across * takes_above)
    return rows.tobytes()
