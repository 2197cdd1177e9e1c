"""A 256-bit perceptual hash: which of the lowest 16 by 16 frequencies exceed their median."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from shardyard_assets.recipes.model_step.samples import Values
from shardyard_store.formats.images.decoding import Pixels

_FREQUENCIES, _SIDE = 16, 64
_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
"""The first rows of the DCT-II matrix."""
_BLANK_DEVIATION = 0.5
"""An image whose grey levels deviate less is blank: its hash would come from noise alone."""


def perceptual_hash(pixels: Pixels) -> str:
    """Return 64 hexadecimal digits. They are all zeros for a blank image."""
    small = Image.fromarray(pixels).convert("L").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS)
    grey = np.asarray(small, np.float64)
    if grey.std() < _BLANK_DEVIATION:
        return "0" * (_FREQUENCIES**2 // 4)
    # A symmetric image has many zeros, whose rounding errors would differ between machines.
    low = np.round(_COSINES @ grey @ _COSINES.T, 4)
    return np.packbits(low > np.median(low)).tobytes().hex()


class PerceptualHash:
    """The model `phash`. All its work is done in the decoding threads, and it needs no torch."""

    def prepare(self, inputs: Values) -> Values:
        return {"phash": perceptual_hash(inputs["image"])}

    def group(self, inputs: Values) -> object:
        return None

    def run(self, keys: Sequence[str], samples: Sequence[Values]) -> list[Values]:
        return list(samples)
