"""The order of samples and their randomness, as pure functions of the seed and a position.

Saved states rely on these exact values, so a change here needs a new `state.FORMAT`.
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
_MAX_SORTED_SIZE = 4096
_ROUNDS = 4
# A run of this many photos is a request of a few MB. Object stores gain little from larger ones,
# and longer runs would keep successive batches similar for longer. The samples' size in bytes does
# not matter: a run is read forwards, so a run of large samples can be fetched in several requests.
_MAX_RUN_LENGTH = 32
# A small dataset gets shorter runs, so that the runs being read cover at most a sixteenth of it.
_MIN_RUNS_PER_SLOT = 16


def derive(*parts: int | str) -> int:
    """Hash `parts` into a 64-bit key. Similar parts, such as (1, 0) and (0, 1), are unrelated."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def draw(key: int, counter: int) -> int:
    """Return value number `counter` of the 64-bit random sequence with the seed `key`."""
    value = (key + (counter + 1) * _GAMMA) & _MASK
    value = ((value ^ value >> 30) * _FIRST) & _MASK
    value = ((value ^ value >> 27) * _SECOND) & _MASK
    return value ^ value >> 31


def draw_many(keys: int | Seeds, counters: int | Indices | Seeds) -> Seeds:
    """Vectorised `draw`, over an array of keys or of counters."""
    values = (np.array(counters, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(_GAMMA)
    values = values + np.asarray(keys, np.uint64)
    values ^= values >> np.uint64(30)
    values *= np.uint64(_FIRST)
    values ^= values >> np.uint64(27)
    values *= np.uint64(_SECOND)
    values ^= values >> np.uint64(31)
    return values


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Look up `positions` in a random permutation of `range(size)`, in constant memory."""
    if size <= _MAX_SORTED_SIZE:
        # A Feistel network over only a few bits would favour some orders.
        return np.argsort(draw_many(key, np.arange(size)), kind="stable")[positions]
    values = _feistel(positions.astype(np.uint64), size, key)
    # Cycle walking: the network's range is a little larger than `size`, so apply it again until
    # each value is in range.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], size, key)
    return values.astype(np.int64)


def _feistel(values: Seeds, size: int, key: int) -> Seeds:
    """Permute a square of at least `size` cells, by shifting its rows and columns alternately."""
    side = np.uint64(math.isqrt(size - 1) + 1)
    row, column = np.divmod(values, side)
    for round_number in range(2 * _ROUNDS):
        shift = (draw_many(draw(key, round_number), column) >> np.uint64(32)) * side >> np.uint64(
            32
        )
        row, column = column, (row + shift) % side
    cells: Seeds = row * side + column
    return cells


def run_length(size: int, slots: int) -> int:
    """Return the number of neighbouring samples in a run, for a global batch of `slots`."""
    return max(1, min(_MAX_RUN_LENGTH, size // (slots * _MIN_RUNS_PER_SLOT)))


def permute_runs(positions: Indices, size: int, slots: int, key: int) -> Indices:
    """Like `permute`, but positions that are `slots` apart mostly give neighbouring values.

    `range(size)` is cut into runs, starting at a random value, and the runs are shuffled and
    concatenated. Each slot of the global batch then reads its own segment of that sequence.
    """
    length = run_length(size, slots)
    step, slot = np.divmod(positions, slots)
    each, extra = divmod(size, slots)
    slot_size = each + (slot < extra)
    start = slot * each + np.minimum(slot, extra)
    # Each slot starts at another offset into its segment, and reads the part it skipped last. So
    # the slots begin new runs at different steps, which evens out both the requests and the change
    # from batch to batch.
    offset = (step + (slot - start) % length) % slot_size
    run, within = np.divmod(start + offset, length)
    whole_runs = size // length
    whole = run < whole_runs  # the last run may be shorter, and is not shuffled
    run[whole] = permute(run[whole], whole_runs, draw(key, 0))
    values: Indices = (run * length + within + draw(key, 1) % size) % size
    return values


@dataclass(frozen=True)
class Stream:
    """An endless sequence of one dataset's samples: pass after pass, each in its own order."""

    name: str
    size: int
    seed: int
    shuffle: Shuffle
    global_batch: int = 1
    """Only the order of shuffle="blocks" depends on this."""

    def at(self, position: int, offsets: Indices) -> tuple[Indices, Seeds]:
        """Return the sample index and the sample's seed at each of `position + offsets`."""
        first_pass, start = divmod(position, self.size)
        passes, indices = np.divmod(start + offsets, self.size)
        seeds = np.empty(len(offsets), np.uint64)
        for number in range(int(passes.max()) + 1):
            in_pass = passes == number
            key = derive(self.seed, self.name, first_pass + number)
            seeds[in_pass] = draw_many(draw(key, 0), indices[in_pass])
            if self.shuffle:
                indices[in_pass] = self._permute(indices[in_pass], draw(key, 1))
        return indices, seeds

    def _permute(self, positions: Indices, key: int) -> Indices:
        if self.shuffle == "blocks":
            return permute_runs(positions, self.size, self.global_batch, key)
        return permute(positions, self.size, key)
