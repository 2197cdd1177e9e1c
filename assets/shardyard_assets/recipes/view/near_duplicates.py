"""Grouping hashes and embeddings that are close to each other, without comparing all pairs.

A group is everything that a chain of close pairs connects. Each function returns, for each row,
the smallest row of its group. The searches are seeded, so the same input gives the same groups.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

HASH_BYTES = 32
Rows = NDArray[np.int64]

_HASH_BITS = 8 * HASH_BYTES
_MISS_RATE = 0.005
"""The chance of missing a pair of hashes at the greatest distance. A closer one's is far less."""
_QUERIES = 1024
"""How many rows are searched at once. It bounds the pairs in memory when a group is huge."""
_CELL_SIZE = 1000
_PROBES = 16
"""The number of cells in which the neighbours of an embedding are looked for."""


class Groups:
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
    groups = Groups(len(hashes))
    groups.connect(np.arange(len(hashes)), firsts[inverse])
    if distance and len(firsts) > 1:
        for first, second in _close_hashes(hashes[firsts], distance):
            groups.connect(firsts[first], firsts[second])
    return groups.all_roots()


def _close_hashes(hashes: NDArray[np.uint8], distance: int) -> Iterator[tuple[Rows, Rows]]:
    """Yield pairs from hash tables whose keys are random bits of the hashes.

    Two hashes share a bucket if they agree in all the bits of some table's key. Keys grow with the
    number of hashes, so that buckets stay small. Tables are added until few pairs are missed.
    """
    import faiss

    key_bits = max(8, len(hashes).bit_length())
    agree = math.comb(_HASH_BITS - distance, key_bits) / math.comb(_HASH_BITS, key_bits)
    tables = math.ceil(math.log(_MISS_RATE) / math.log1p(-agree))
    per_index = _HASH_BITS // key_bits
    random = np.random.default_rng(0)
    for _ in range(0, tables, per_index):
        # The index takes its keys from consecutive bits, so each pass shuffles the bits.
        order = random.permutation(_HASH_BITS)
        codes = np.concatenate(
            [
                np.packbits(
                    np.unpackbits(hashes[start : start + _QUERIES], axis=1)[:, order], axis=1
                )
                for start in range(0, len(hashes), _QUERIES)
            ]
        )
        index = faiss.IndexBinaryMultiHash(_HASH_BITS, per_index, key_bits)
        index.add(codes)
        for start in range(0, len(codes), _QUERIES):
            ends, _, found = index.range_search(codes[start : start + _QUERIES], distance + 1)
            counts = np.diff(ends).astype(np.int64)
            yield start + np.repeat(np.arange(len(counts)), counts), found


def group_embeddings(vectors: NDArray[np.float32], similarity: float) -> Rows:
    """Group unit vectors, (N, D), whose cosine similarity is at least `similarity`.

    This is an inverted file that holds one cell in memory at a time, so `vectors` may be mapped.
    """
    import faiss

    groups = Groups(len(vectors))
    cells = _nearest_cells(vectors)
    members = _rows_by_value(cells[:, 0], int(cells.max()) + 1)
    visitors = _rows_by_value(cells.ravel(), len(members))
    for rows, visits in zip(members, visitors, strict=True):
        index = faiss.IndexFlatIP(vectors.shape[1])
        index.add(vectors[rows])
        for start in range(0, len(visits), _QUERIES):
            queries = visits[start : start + _QUERIES] // cells.shape[1]
            # The margin covers rounding, so that equal vectors match at a similarity of 1.
            ends, _, found = index.range_search(vectors[queries], similarity - 1e-5)
            groups.connect(np.repeat(queries, np.diff(ends).astype(np.int64)), rows[found])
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
