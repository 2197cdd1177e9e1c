"""Grouping hashes and embeddings that are close to each other, without comparing all pairs.

A group is everything that a chain of close pairs connects. Each function returns, for each row,
the smallest row of its group. The searches are seeded, so the same input gives the same groups.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

HASH_BYTES = 32
Rows = NDArray[np.int64]

_HASH_BITS = 8 * HASH_BYTES
_MISS_RATE = 0.005
"""The chance of missing a pair of hashes at the greatest distance. A closer one's is far less."""
_QUERIES = 2048
"""How many rows are searched at once. It bounds the pairs in memory when a group is huge."""
_CELL_SIZE = 1000
_PROBES = 16
"""The number of cells in which the neighbours of an embedding are looked for."""


class UnionFind:
    """A union-find over rows, which takes pairs as arrays."""

    def __init__(self, count: int) -> None:
        self._parents = np.arange(count)

    def connect(self, first: Rows, second: Rows) -> None:
        while len(first):
            first, second = self.roots(first), self.roots(second)
            apart = first != second
            first, second = first[apart], second[apart]
            np.minimum.at(self._parents, np.maximum(first, second), np.minimum(first, second))

    def roots(self, rows: Rows) -> Rows:
        found = self._parents[rows]
        while ((above := self._parents[found]) != found).any():
            found = self._parents[rows] = self._parents[above]
        return found

    def all_roots(self) -> Rows:
        return self.roots(np.arange(len(self._parents)))


def group_hashes(hashes: NDArray[np.uint8], distance: int) -> Rows:
    """Group 256-bit hashes, (N, 32), that differ in at most `distance` bits."""
    # Equal hashes are merged first: a placeholder image may come a million times.
    whole = np.ascontiguousarray(hashes).view(f"V{HASH_BYTES}").ravel()
    _, firsts, inverse = np.unique(whole, return_index=True, return_inverse=True)
    groups = UnionFind(len(hashes))
    groups.connect(np.arange(len(hashes)), firsts[inverse])
    if distance and len(firsts) > 1:
        for first, second in _close_hashes(hashes[firsts], distance):
            groups.connect(firsts[first], firsts[second])
    return groups.all_roots()


def _close_hashes(hashes: NDArray[np.uint8], distance: int) -> Iterator[tuple[Rows, Rows]]:
    """Yield the close pairs that share a bucket in any of several hash tables.

    A table's key is some bits of the hash, chosen at random. Keys grow with the number of hashes,
    so that buckets stay small. There are enough tables that few pairs share no bucket.
    """
    import faiss

    key_bits = max(14, len(hashes).bit_length() - 6)
    agree = math.comb(_HASH_BITS - distance, key_bits) / math.comb(_HASH_BITS, key_bits)
    by_byte, random = np.ascontiguousarray(hashes.T), np.random.default_rng(0)
    for _ in range(math.ceil(math.log(_MISS_RATE) / math.log1p(-agree))):
        keys = np.zeros(len(hashes), np.min_scalar_type((1 << key_bits) - 1))
        for bit in random.choice(_HASH_BITS, key_bits, replace=False).tolist():
            keys = keys << 1 | (by_byte[bit // 8] >> bit % 8 & 1)
        rows = np.argsort(keys, kind="stable")
        keys = keys[rows]
        # A few buckets at a time fit the processor's cache.
        for part in np.split(np.arange(len(rows)), np.unique(keys.searchsorted(keys[::_QUERIES]))):
            # faiss takes a code's first bits as its key. In a bucket, they add no distance.
            codes = np.hstack([keys[part, None].astype("<u8").view(np.uint8), hashes[rows[part]]])
            index = faiss.IndexBinaryHash(8 * codes.shape[1], key_bits)
            index.add(codes)
            for first, second in _search(index, codes, distance + 1):
                yield rows[part[first[first < second]]], rows[part[second[first < second]]]


def _search(index: Any, queries: NDArray[Any], radius: float) -> Iterator[tuple[Rows, Rows]]:
    """Yield pairs of a row of `queries` and a row of a faiss index that are within `radius`."""
    for start in range(0, len(queries), _QUERIES):
        ends, _, found = index.range_search(queries[start : start + _QUERIES], radius)
        counts = np.diff(ends).astype(np.int64)
        yield start + np.repeat(np.arange(len(counts)), counts), found


def group_embeddings(vectors: NDArray[np.float32], similarity: float) -> Rows:
    """Group unit vectors, (N, D), whose cosine similarity is at least `similarity`.

    This is an inverted file that holds one cell in memory at a time, so `vectors` may be mapped.
    """
    import faiss

    groups = UnionFind(len(vectors))
    cells = _nearest_cells(vectors)
    members = _rows_by_value(cells[:, 0], int(cells.max()) + 1)
    visitors = _rows_by_value(cells.ravel(), len(members))
    for rows, visits in zip(members, visitors, strict=True):
        index = faiss.IndexFlatIP(vectors.shape[1])
        index.add(vectors[rows])
        queries = visits // cells.shape[1]
        # The margin covers rounding, so that equal vectors match at a similarity of 1.
        for first, second in _search(index, vectors[queries], similarity - 1e-5):
            groups.connect(queries[first], rows[second])
    return groups.all_roots()


def _nearest_cells(vectors: NDArray[np.float32]) -> NDArray[np.int32]:
    """Divide the space into cells by k-means, and return the nearest cells of each vector."""
    import faiss

    count = min(len(vectors) // _CELL_SIZE, 4 * math.isqrt(len(vectors)))
    if count <= _PROBES:
        return np.zeros((len(vectors), 1), np.int32)
    chosen = np.random.default_rng(0).choice(len(vectors), 64 * count, replace=False)
    means = faiss.Kmeans(vectors.shape[1], count, niter=10, spherical=True, seed=0)
    means.train(vectors[np.sort(chosen)])
    batches = (vectors[start : start + (1 << 16)] for start in range(0, len(vectors), 1 << 16))
    return np.concatenate([means.index.search(b, _PROBES)[1].astype(np.int32) for b in batches])


def _rows_by_value(values: NDArray[np.int32], count: int) -> list[Rows]:
    ends = np.cumsum(np.bincount(values, minlength=count))
    return np.split(np.argsort(values, kind="stable"), ends[:-1])
