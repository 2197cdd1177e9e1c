"""Shard boundaries that stay in place when samples are added or removed."""

import hashlib
from collections.abc import Sequence

import numpy as np


def stable_runs(
    keys: Sequence[str], sizes: Sequence[int], max_count: int, max_size: int
) -> list[slice]:
    """Cut sorted `keys` into runs within both limits. An oversized sample gets a run of its own.

    A run over a limit is cut before the key with the smallest hash. A cut therefore depends on the
    nearby keys and not on a count from the start, so a new key changes only the runs around it.
    """
    hashes = np.frombuffer(b"".join(map(_hash, keys)), dtype=">u8").astype(np.uint64)
    ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    runs = []
    pending = [(0, len(keys))] if keys else []
    while pending:
        start, stop = pending.pop()
        count = stop - start
        if count == 1 or (count <= max_count and ends[stop] - ends[start] <= max_size):
            runs.append(slice(start, stop))
        else:
            cut = start + 1 + int(hashes[start + 1 : stop].argmin())
            pending += [(cut, stop), (start, cut)]
    return runs


def shard_id(split: str, first_key: str) -> str:
    """The id of the shard that starts with `first_key`. It is also its Dagster partition key."""
    return f"{split}-{_hash(first_key).hex()[4:]}"


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()[:8]
