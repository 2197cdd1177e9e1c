"""The base class of all datasets, which presents a `BatchReader` as a map-style torch dataset."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np
import torch
import torch.utils.data

from shardyard_loaders.arguments import whole_number
from shardyard_loaders.cache.remote_files import fetch_now, has_prefetched, use_prefetched
from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    Identity,
    Request,
    Wrapper,
    index_batch,
    random_substitutes,
)
from shardyard_loaders.sampling.order import Indices, Seeds
from shardyard_loaders.workers.buffers import FreshBuffers


class Dataset(torch.utils.data.Dataset[Batch]):
    """A fixed sequence of samples, of which `limit` keeps only the first.

    An indexed item draws its seed from torch's global generator.
    """

    def __init__(self, reader: BatchReader, limit: int | None = None) -> None:
        if limit is not None:
            limit = whole_number("limit", limit, minimum=1)
            kind, arguments = reader.info.identity
            identity = Identity(kind, arguments | {"limit": limit})
            reader = Wrapper(reader, identity=identity, length=min(reader.info.length, limit))
        self._reader = reader
        self.version = reader.info.version

    def __len__(self) -> int:
        return self._reader.info.length

    def __getitem__(self, index: SupportsIndex) -> Batch:
        reader, number = self._reader, operator.index(index)
        length = reader.info.length
        if not -length <= number < length:
            raise IndexError(f"Index {number} is outside a dataset of {length} samples.")
        request = _request(reader, np.array([number % length]), _draw_seed())
        if reader.info.remote and not has_prefetched():
            with use_prefetched(fetch_now(reader.ranges(request))):
                return index_batch(reader.read(request, FreshBuffers()), 0)
        return index_batch(reader.read(request, FreshBuffers()), 0)

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Batch]:
        """Read a batch's items for torch's DataLoader, fetching their remote bytes in parallel."""
        reader = self._reader
        if not reader.info.remote or not len(indices):
            return [self[index] for index in indices]
        with torch.random.fork_rng(devices=[]):  # each item will draw the same seed again
            seeds = np.concatenate([_draw_seed() for _ in indices])
        numbers = np.array([operator.index(index) for index in indices]) % reader.info.length
        with use_prefetched(fetch_now(reader.ranges(_request(reader, numbers, seeds)))):
            return [self[index] for index in indices]

    def __repr__(self) -> str:
        return str(self._reader.info.identity)


def reader_of(dataset: Dataset) -> BatchReader:
    """Return a dataset's reader. It is a function because every method of a dataset is public."""
    # Both are public, so a user's subclass may have changed them.
    return Wrapper(dataset._reader, version=dataset.version, length=len(dataset))


def _request(reader: BatchReader, indices: Indices, seeds: Seeds) -> Request:
    return Request(indices, seeds, random_substitutes(reader.info.length))


def _draw_seed() -> Seeds:
    return torch.empty(1, dtype=torch.int64, device="cpu").random_().numpy().astype(np.uint64)
