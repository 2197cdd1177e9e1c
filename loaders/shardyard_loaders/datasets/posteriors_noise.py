"""Drawing from posteriors, with noise that follows from each sample's own seed."""

from collections.abc import Sequence

import numpy as np

from shardyard_loaders.order import Seeds, draw_many
from shardyard_store.formats.posteriors import Floats


def resample_into(
    out: Floats, means: Sequence[Floats], logvars: Sequence[Floats], seeds: Seeds
) -> None:
    """Fill each row of `out` with a draw in float32, and then with zeros."""
    bits = np.random.SFC64(0)
    generator, state = np.random.Generator(bits), bits.state
    words = draw_many(seeds[:, None], np.arange(4))
    for row, (mean, logvar) in enumerate(zip(means, logvars, strict=True)):
        state["state"]["state"] = words[row]
        bits.state = state
        draw = out[row, : len(mean)]
        generator.standard_normal(dtype=np.float32, out=draw)
        scale = np.multiply(logvar, 0.5, dtype=np.float32)
        draw *= np.exp(scale, out=scale)
        draw += mean
        out[row, len(mean) :] = 0
