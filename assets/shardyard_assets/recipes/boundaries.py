"""Shard boundaries that stay where they are when samples come and go."""

import hashlib
from collections.abc import Sequence

import numpy as np


def stable_runs(
    keys: Sequence[str], sizes: Sequence[int], max_count: int, max_size: int
) -> list[slice]:
    """Cut sorted `keys` into runs within both limits. One oversized sample is a run of its own.

    A run that is over a limit is cut before its key with the smallest hash. Since a cut depends on
    the keys around it and not on a count from the start, a new key disturbs only its neighbours.
    """
    hashes = np.frombuffer(b"".join(map(_hash, keys)), dtype=">u8").astype(np.uint64)
    ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    runs = []
    waiting = [(0, len(keys))] if keys else []
    while waiting:
        start, stop = waiting.pop()
        count = stop - start
        if count == 1 or (count <= max_count and ends[stop] - ends[start] <= max_size):
            runs.append(slice(start, stop))
        else:
            cut = start + 1 + int(hashes[start + 1 : stop].argmin())
            waiting += [(cut, stop), (start, cut)]
    return runs


def shard_id(split: str, first_key: str) -> str:
    """Also the shard's partition key in Dagster."""
    return f"{split}-{_hash(first_key).hex()[4:]}"


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()[:8]
