"""Resampling posteriors, with noise that depends only on each sample's seed.

For a short sample, seeding a generator costs more than drawing the noise. So each noise value of a
short sample is a function of the seed and the value's index, which lets many samples be drawn at
once.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardyard_loaders.sampling.order import Indices, Seeds, draw_many
from shardyard_store.formats.posteriors.record import Floats

_CHUNK_VALUES = 1 << 15
"""Short samples are drawn about this many values at a time, which stay in the CPU's cache."""
_LONG_SAMPLE_VALUES = 1 << 11
"""A sample with at least this many values is drawn faster by a generator of its own."""
_PADDING = np.zeros(1, np.float32)
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
"""SplitMix64's increment: the distance between the keys of consecutive pairs of values."""


def resampled(means: Sequence[Floats], logvars: Sequence[Floats], seeds: Seeds) -> Iterator[Floats]:
    """Yield mean + exp(logvar / 2) * noise for each sample, flattened and in float32."""
    short = [at for at, mean in enumerate(means) if mean.size < _LONG_SAMPLE_VALUES]
    if len(short) == len(means):
        return _resample_many(means, logvars, seeds)
    draws = _resample_many([means[at] for at in short], [logvars[at] for at in short], seeds[short])
    return (
        next(draws) if mean.size < _LONG_SAMPLE_VALUES else _resample_one(mean, logvar, seed)
        for mean, logvar, seed in zip(means, logvars, seeds.tolist(), strict=True)
    )


def _resample_one(mean: Floats, logvar: Floats, seed: int) -> Floats:
    # NumPy's generator is twice as fast as torch's, which also ignores the upper half of a seed.
    pairs = (mean.size + 1) // 2
    noise = _top_bits(np.random.SFC64(seed).random_raw(pairs)).astype(np.float32)
    _box_muller(noise[:pairs], noise[pairs:], out=(noise[:pairs], noise[pairs:]))
    draw = np.multiply(logvar, 0.5, dtype=np.float32).ravel()
    np.exp(draw, out=draw)
    draw *= noise[: draw.size]
    draw += mean.ravel()
    return draw


def _resample_many(
    means: Sequence[Floats], logvars: Sequence[Floats], seeds: Seeds
) -> Iterator[Floats]:
    all_sizes = [mean.size for mean in means]
    step = max(1, _CHUNK_VALUES * len(means) // sum(all_sizes))
    for first in range(0, len(means), step):
        chunk = slice(first, first + step)
        sizes = all_sizes[chunk]
        odd = any(size % 2 for size in sizes)
        pairs = (np.array(sizes) + 1) // 2
        starts = pairs.cumsum() - pairs
        draws = _concatenate(logvars[chunk], odd)
        draws *= 0.5
        np.exp(draws, out=draws)
        draws *= _normal_pairs(seeds[chunk], pairs, starts)
        draws += _concatenate(means[chunk], odd)
        for start, size in zip((2 * starts).tolist(), sizes, strict=True):
            yield draws[start : start + size]


def _concatenate(arrays: Sequence[Floats], any_odd: bool) -> Floats:
    """Flatten and concatenate arrays, each padded to an even size."""
    if any_odd:
        arrays = [part for each in arrays for part in (each.ravel(), _PADDING[: each.size % 2])]
    return np.concatenate(arrays, dtype=np.float32).ravel()


@lru_cache(maxsize=8)
def _strides(bits: int) -> Seeds:
    return np.arange(1 << bits, dtype=np.uint64) * _STRIDE


def _normal_pairs(seeds: Seeds, pairs: Indices, starts: Indices) -> Floats:
    # A pair's key is its sample's seed, plus its index in that sample times the stride.
    keys = (seeds - starts.astype(np.uint64) * _STRIDE).repeat(pairs)
    keys += _strides(len(keys).bit_length())[: len(keys)]
    bits = _top_bits(draw_many(keys, 0))
    noise = np.empty(len(bits), np.float32)
    radius, angle = (bits[first::2].astype(np.float32) for first in (0, 1))
    _box_muller(radius, angle, out=(noise[0::2], noise[1::2]))
    return noise


def _top_bits(words: Seeds) -> NDArray[np.int32]:
    """Keep the top 24 bits of each 32-bit half, in place. torch also draws float32 from 24 bits."""
    halves = words.view(np.uint32)
    halves >>= np.uint32(8)
    return halves.view(np.int32)


def _box_muller(radius: Floats, angle: Floats, out: tuple[Floats, Floats]) -> None:
    """Turn two arrays of uniform 24-bit numbers into two of normal ones. Overwrites its inputs."""
    radius += 1
    radius *= 2.0**-24
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= 2 * np.pi * 2.0**-24
    cosine = np.cos(angle)
    np.multiply(radius, np.sin(angle, out=angle), out=out[1])
    np.multiply(radius, cosine, out=out[0])
