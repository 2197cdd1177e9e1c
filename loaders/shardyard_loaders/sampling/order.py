"""Random numbers and permutations, as pure functions of a key and a position.

Saved states rely on these exact values, so a change here needs a new `state.FORMAT`.
"""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]
Seeds = npt.NDArray[np.uint64]
Floats = npt.NDArray[np.float64]
Shuffle = bool | Literal["blocks"]

_MASK = (1 << 64) - 1
# The constants of SplitMix64, whose n-th value can be computed without those before it.
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MAX_SORTED_SIZE, _MAX_SORTED_AMONG_MANY = 4096, 128
_ROUNDS = 8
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


def uniform(values: Seeds) -> Floats:
    """Turn 64-bit random values into floats in [0, 1)."""
    return (values >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Look up `positions` in a random permutation of `range(size)`, in constant memory."""
    if size <= _MAX_SORTED_SIZE:
        # A Feistel network over only a few bits would favour some orders.
        return np.argsort(draw_many(key, np.arange(size)), kind="stable")[positions]
    side = np.uint64(math.isqrt(size - 1) + 1)

    def noise(round_number: int, column: Seeds) -> Seeds:
        return draw_many(draw(key, round_number), column)

    values = _feistel(positions.astype(np.uint64), side, noise)
    # Cycle walking: the network's range is a little larger than `size`, so apply it again until
    # each value is in range.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], side, noise)
    return values.astype(np.int64)


def permute_each(positions: Indices, sizes: Indices, keys: Seeds, permutations: int) -> Indices:
    """Like `permute`, but each position has its own size and key. One key implies one size.

    Args:
        permutations: How many keys there are, asked for or not. One call may need all of them, so
            the more there are, the smaller are those that are shuffled by sorting.
    """
    values = positions.copy()
    max_sorted = min(
        max(_MAX_SORTED_AMONG_MANY, 2 * _MAX_SORTED_SIZE // permutations), _MAX_SORTED_SIZE
    )
    if (small := sizes <= max_sorted).any():
        values[small] = _sort_each(positions[small], sizes[small], keys[small])
    todo = np.flatnonzero(~small)
    while len(todo):  # cycle walking, as in `permute`
        sides = np.ceil(np.sqrt(sizes[todo])).astype(np.uint64)
        cells = _feistel(values[todo].astype(np.uint64), sides, partial(_noise, keys[todo]))
        values[todo] = cells
        todo = todo[values[todo] >= sizes[todo]]
    return values


def _sort_each(positions: Indices, sizes: Indices, keys: Seeds) -> Indices:
    """Shuffle the whole range of each distinct key, with one sort for all of them."""
    distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
    counts = sizes[first]
    starts = np.cumsum(counts) - counts
    owner = np.repeat(np.arange(len(distinct)), counts)
    within = np.arange(len(owner)) - starts[owner]
    noise = (draw_many(distinct[owner], within) >> np.uint64(32)).astype(np.int64)
    # Sorting plain numbers is several times as fast as `argsort`, and these are never equal.
    ranked = np.sort((owner << 32 | noise) * _MAX_SORTED_SIZE + within)
    values: Indices = ranked[starts[which] + positions] % _MAX_SORTED_SIZE
    return values


def _noise(keys: Seeds, round_number: int, column: Seeds) -> Seeds:
    return draw_many(keys, column + np.uint64(round_number << 32))


def _feistel(values: Seeds, side: np.uint64 | Seeds, noise: Callable[[int, Seeds], Seeds]) -> Seeds:
    """Permute the cells of a square, by shifting its rows and columns alternately."""
    row, column = np.divmod(values, side)
    half = np.uint64(32)
    for round_number in range(_ROUNDS):
        shift = (noise(round_number, column) >> half) * side >> half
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
