"""Shard boundaries that stay in place when samples are added or removed."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise


def stable_runs(
    keys: Iterable[str], sizes: Iterable[int], max_count: int, max_size: int
) -> list[slice]:
    """Cut sorted `keys` into runs within both limits. An oversized sample gets a run of its own.

    A run over a limit is cut before the key with the smallest hash. A cut therefore depends on the
    nearby keys and not on a count from the start, so a new key changes only the runs around it.

    So a key starts a run if a limit is exceeded between the nearest keys with smaller hashes on its
    two sides. One pass finds those, with a stack of the keys that still lack the second.
    """
    cuts, count, total = [], 0, 0
    stack = [(b"", 0, 0)]  # a key's hash, its index, and the size of all keys before it

    def close(smaller: bytes) -> None:
        while stack[-1][0] > smaller:
            (_, index, _), (_, start, before) = stack.pop(), stack[-1]
            if count - start > max_count or total - before > max_size:
                cuts.append(index)

    for key, size in zip(keys, sizes, strict=True):
        if count:
            close(hashed := _hash(key))
            stack.append((hashed, count, total))
        count, total = count + 1, total + size
    close(b"")
    return [slice(start, stop) for start, stop in pairwise([0, *sorted(cuts), count]) if count]


def shard_id(split: str, first_key: str) -> str:
    """The id of the shard that starts with `first_key`. It is also its Dagster partition key."""
    return f"{split}-{_hash(first_key).hex()[4:]}"


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()[:8]
