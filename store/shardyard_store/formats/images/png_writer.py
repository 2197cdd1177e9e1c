"""PNG for photographs. Pillow spends half its time trying five filters on each row, for nothing."""

import struct
import zlib

import numpy as np

from shardyard_store.formats.images.decoding import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB, _PAETH = 2, 4
_BYTES_AT_ONCE = 1 << 16
"""So many, with their temporaries, stay in the CPU's cache."""


def photograph_as_png(pixels: Pixels) -> bytes:
    """Every row takes Paeth's filter, and the compressor looks for no repeats but runs."""
    height, width, _ = pixels.shape
    padded = np.zeros((height + 1, 3 * (width + 1)), np.uint8)  # what lies outside counts as 0
    padded[1:, 3:] = pixels.reshape(height, -1)
    compressor = zlib.compressobj(1, memLevel=9, strategy=zlib.Z_RLE)
    step = max(1, _BYTES_AT_ONCE // padded.shape[1])
    parts = [
        compressor.compress(_filtered(padded[top : top + step + 1]))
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


def _filtered(padded: Pixels) -> bytes:
    """All rows but the first, each less the neighbour nearest to left + above - corner."""
    wide = padded.astype(np.int16)
    left, above, corner = wide[1:, :-3], wide[:-1, 3:], wide[:-1, :-3]
    across, down = above - corner, left - corner
    to_left, to_above, to_corner = abs(across), abs(down), abs(across + down)
    takes_left = (to_left <= to_above) & (to_left <= to_corner)
    takes_above = ~takes_left & (to_above <= to_corner)
    rows = np.full((len(left), left.shape[1] + 1), _PAETH, np.uint8)
    rows[:, 1:] = wide[1:, 3:] - (corner + down * takes_left + across * takes_above)
    return rows.tobytes()
