"""Drawing from posteriors, with noise that follows from each sample's own seed.

Seeding a generator for each sample costs more than a short sample's noise does. There a value is a
function of its seed and its place, so many samples' noise is computed at once.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardyard_loaders.sampling.order import Indices, Seeds, draw_many
from shardyard_store.formats.posteriors.record import Floats

_AT_ONCE = 1 << 15
"""About so many values, with their temporaries, stay in the CPU's cache."""
_LONG = 1 << 11
"""From so many values on, a generator of the sample's own is the quicker way."""
_FILLER = np.zeros(1, np.float32)
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
"""SplitMix64's, between the keys of a sample's pairs."""


def resampled(means: Sequence[Floats], logvars: Sequence[Floats], seeds: Seeds) -> Iterator[Floats]:
    """Each sample's mean + exp(logvar / 2) * noise, flat and in float32."""
    short = [at for at, mean in enumerate(means) if mean.size < _LONG]
    if len(short) == len(means):
        return _together(means, logvars, seeds)
    draws = _together([means[at] for at in short], [logvars[at] for at in short], seeds[short])
    return (
        next(draws) if mean.size < _LONG else _alone(mean, logvar, seed)
        for mean, logvar, seed in zip(means, logvars, seeds.tolist(), strict=True)
    )


def _alone(mean: Floats, logvar: Floats, seed: int) -> Floats:
    # Twice as fast as torch's generator, which also drops the upper half of a seed.
    pairs = (mean.size + 1) // 2
    noise = _top_bits(np.random.SFC64(seed).random_raw(pairs)).astype(np.float32)
    _box_muller(noise[:pairs], noise[pairs:], out=(noise[:pairs], noise[pairs:]))
    draw = np.multiply(logvar, 0.5, dtype=np.float32).ravel()
    np.exp(draw, out=draw)
    draw *= noise[: draw.size]
    draw += mean.ravel()
    return draw


def _together(means: Sequence[Floats], logvars: Sequence[Floats], seeds: Seeds) -> Iterator[Floats]:
    all_sizes = [mean.size for mean in means]
    step = max(1, _AT_ONCE * len(means) // sum(all_sizes))
    for first in range(0, len(means), step):
        some = slice(first, first + step)
        sizes = all_sizes[some]
        odd = any(size % 2 for size in sizes)
        pairs = (np.array(sizes) + 1) // 2
        starts = pairs.cumsum() - pairs
        draws = _joined(logvars[some], odd)
        draws *= 0.5
        np.exp(draws, out=draws)
        draws *= _normal_pairs(seeds[some], pairs, starts)
        draws += _joined(means[some], odd)
        for start, size in zip((2 * starts).tolist(), sizes, strict=True):
            yield draws[start : start + size]


def _joined(arrays: Sequence[Floats], any_odd: bool) -> Floats:
    """Flat, with each filled up to a whole number of pairs."""
    if any_odd:
        arrays = [part for each in arrays for part in (each.ravel(), _FILLER[: each.size % 2])]
    return np.concatenate(arrays, dtype=np.float32).ravel()


@lru_cache(maxsize=8)
def _strides(bits: int) -> Seeds:
    return np.arange(1 << bits, dtype=np.uint64) * _STRIDE


def _normal_pairs(seeds: Seeds, pairs: Indices, starts: Indices) -> Floats:
    # A pair's key is its sample's seed plus its place in that sample times the stride.
    keys = (seeds - starts.astype(np.uint64) * _STRIDE).repeat(pairs)
    keys += _strides(len(keys).bit_length())[: len(keys)]
    bits = _top_bits(draw_many(keys, 0))
    noise = np.empty(len(bits), np.float32)
    radius, angle = (bits[first::2].astype(np.float32) for first in (0, 1))
    _box_muller(radius, angle, out=(noise[0::2], noise[1::2]))
    return noise


def _top_bits(words: Seeds) -> NDArray[np.int32]:
    """24 from each half of a word, in its memory. torch draws float32 from as many."""
    halves = words.view(np.uint32)
    halves >>= np.uint32(8)
    return halves.view(np.int32)


def _box_muller(radius: Floats, angle: Floats, out: tuple[Floats, Floats]) -> None:
    """From two arrays of uniform 24-bit numbers, which it overwrites, to two of normal ones."""
    radius += 1
    radius *= 2.0**-24
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= 2 * np.pi * 2.0**-24
    cosine = np.cos(angle)
    np.multiply(radius, np.sin(angle, out=angle), out=out[1])
    np.multiply(radius, cosine, out=out[0])
