"""The order of samples and their randomness, as pure functions of the seed and a position.

Saved states rely on these exact values: a change here needs a new `state.FORMAT`.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]
Seeds = npt.NDArray[np.uint64]
Shuffle = bool | Literal["blocks"]

_MASK = (1 << 64) - 1
# The constants of SplitMix64, whose n-th value can be computed without those before it.
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_SORTED_UP_TO = 4096
_ROUNDS = 4
# A run of this many photos is a request of a few MB, past which object stores gain little, while
# longer runs would keep successive batches alike for longer. Sizes in bytes play no part: a run is
# read forwards, so one of large samples can be fetched piece by piece.
_LONGEST_RUN = 32
# Runs are shorter in a small dataset, so that those being read are at most a sixteenth of it.
_FEWEST_RUNS = 16


def derive(*parts: int | str) -> int:
    """A 64-bit key. The parts are hashed together, so (1, 0) and (0, 1) have nothing in common."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def draw(key: int, counter: int) -> int:
    """The value number `counter` of the 64-bit random sequence that `key` names."""
    value = (key + (counter + 1) * _GAMMA) & _MASK
    value = ((value ^ value >> 30) * _FIRST) & _MASK
    value = ((value ^ value >> 27) * _SECOND) & _MASK
    return value ^ value >> 31


def draw_many(keys: int | Seeds, counters: int | Indices | Seeds) -> Seeds:
    """`draw` over an array of keys, or of counters."""
    values = (np.array(counters, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(_GAMMA)
    values = values + np.asarray(keys, np.uint64)
    values ^= values >> np.uint64(30)
    values *= np.uint64(_FIRST)
    values ^= values >> np.uint64(27)
    values *= np.uint64(_SECOND)
    values ^= values >> np.uint64(31)
    return values


def permute(positions: Indices, size: int, key: int) -> Indices:
    """The values at `positions` of a random permutation of `range(size)`, in constant memory."""
    if size <= _SORTED_UP_TO:
        # A Feistel network over only a few bits would favour some orders.
        return np.argsort(draw_many(key, np.arange(size)), kind="stable")[positions]
    values = _feistel(positions.astype(np.uint64), size, key)
    # The network's range is a little larger than `size`. Going on along its cycle leads back in.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], size, key)
    return values.astype(np.int64)


def _feistel(values: Seeds, size: int, key: int) -> Seeds:
    """Permute a square of at least `size` cells, shifting its rows and its columns by turns."""
    side = np.uint64(math.isqrt(size - 1) + 1)
    row, column = np.divmod(values, side)
    for turn in range(2 * _ROUNDS):
        shift = (draw_many(draw(key, turn), column) >> np.uint64(32)) * side >> np.uint64(32)
        row, column = column, (row + shift) % side
    cells: Seeds = row * side + column
    return cells


def run_length(size: int, places: int) -> int:
    return max(1, min(_LONGEST_RUN, size // (places * _FEWEST_RUNS)))


def permute_runs(positions: Indices, size: int, places: int, key: int) -> Indices:
    """As `permute`, but positions that are `places` apart mostly give neighbouring values.

    `range(size)` is cut into runs, starting anywhere, and these are shuffled and laid end to end.
    Each place in the batch then reads its own stretch of that line.
    """
    length = run_length(size, places)
    step, place = np.divmod(positions, places)
    each, extra = divmod(size, places)
    stretch = each + (place < extra)
    start = place * each + np.minimum(place, extra)
    # Each place starts a little way in, and reads what it left out last. So the places take turns
    # to begin a run, which evens out both the requests and the change from batch to batch.
    along = (step + (place - start) % length) % stretch
    run, within = np.divmod(start + along, length)
    whole_runs = size // length
    whole = run < whole_runs  # a shorter one may be left, at the end of the line
    run[whole] = permute(run[whole], whole_runs, draw(key, 0))
    values: Indices = (run * length + within + draw(key, 1) % size) % size
    return values


@dataclass(frozen=True)
class Stream:
    """One dataset's samples without end: pass after pass, each in an order of its own."""

    name: str
    size: int
    seed: int
    shuffle: Shuffle
    global_batch: int = 1
    """Only the order of "blocks" depends on it."""

    def at(self, position: int, offsets: Indices) -> tuple[Indices, Seeds]:
        """The sample, and the seed of its randomness, at each of `position + offsets`."""
        first_pass, start = divmod(position, self.size)
        passes, indices = np.divmod(start + offsets, self.size)
        seeds = np.empty(len(offsets), np.uint64)
        for later in range(int(passes.max()) + 1):
            here = passes == later
            key = derive(self.seed, self.name, first_pass + later)
            seeds[here] = draw_many(draw(key, 0), indices[here])
            if self.shuffle:
                indices[here] = self._permute(indices[here], draw(key, 1))
        return indices, seeds

    def _permute(self, positions: Indices, key: int) -> Indices:
        if self.shuffle == "blocks":
            return permute_runs(positions, self.size, self.global_batch, key)
        return permute(positions, self.size, key)
