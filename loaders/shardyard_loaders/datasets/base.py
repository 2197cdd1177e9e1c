"""The base class of all datasets, and the way from any map-style dataset to its `BatchReader`."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import pyarrow as pa
import torch
import torch.utils.data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from shardyard_loaders.arguments import whole_number
from shardyard_loaders.cache.remote_files import fetch_now, has_prefetched, use_prefetched
from shardyard_loaders.datasets.collate import is_plain
from shardyard_loaders.datasets.reader import Batch, BatchReader, Identity, Request, Wrapper
from shardyard_loaders.datasets.tables import KeyIndex, table_of
from shardyard_loaders.datasets.transforms import ItemTransform, draw_item_seed
from shardyard_loaders.datasets.wrappers.by_item import (
    FOREIGN,
    ByItem,
    Concatenated,
    Numbered,
    NumberedKeys,
    TensorRows,
    foreign_columns,
)
from shardyard_loaders.datasets.wrappers.mapping import Mapped
from shardyard_loaders.datasets.wrappers.selection import (
    Rows,
    parse_rows,
    selected,
    version_of_rows,
)
from shardyard_loaders.sampling.order import Indices
from shardyard_store.errors import UsageError


class Dataset(torch.utils.data.Dataset[Batch]):
    """A fixed sequence of samples, of which `limit` keeps only the first.

    An indexed item draws its seed from torch's global generator, and is never replaced by another.
    """

    def __init__(self, reader: BatchReader, limit: int | None = None) -> None:
        if limit is not None:
            limit = whole_number("limit", limit, minimum=1)
            kind, arguments = reader.info.identity
            identity = Identity(kind, arguments | {"limit": limit})
            reader = Wrapper(reader, identity=identity, length=min(reader.info.length, limit))
        self._reader = reader
        self._key_index: KeyIndex | None = None
        self.version = reader.info.version

    def __len__(self) -> int:
        return self._reader.info.length

    def __getitem__(self, index: SupportsIndex) -> Batch:
        reader, number = self._reader, operator.index(index)
        length = reader.info.length
        if not -length <= number < length:
            raise IndexError(f"Index {number} is outside a dataset of {length} samples.")
        request = _request([number % length])
        items: list[Batch]
        if reader.info.remote and not has_prefetched():
            with use_prefetched(fetch_now(reader.ranges(request))):
                items = reader.items(request)
        else:
            items = reader.items(request)
        return items[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Batch]:
        """Read a batch's items for torch's DataLoader, fetching their remote bytes in parallel."""
        reader = self._reader
        if not reader.info.remote or not len(indices) or has_prefetched():
            return [self[index] for index in indices]
        with torch.random.fork_rng(devices=[]):  # each item will draw the same seed again
            request = _request([operator.index(index) % reader.info.length for index in indices])
        with use_prefetched(fetch_now(reader.ranges(request))):
            return [self[index] for index in indices]

    def __repr__(self) -> str:
        return str(self._reader.info.identity)

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return a table whose row i describes `self[i]`: all its columns, or those named."""
        return table_of(reader_of(self), columns)

    def by_key(self, key: str) -> Batch:
        """Return the item that has this key. The first call reads all keys."""
        if not isinstance(key, str):
            raise UsageError(f"by_key takes a key as text, not {key!r}. For an index, use [].")
        reader = reader_of(self)
        self._key_index = self._key_index or KeyIndex(reader)
        return self[self._key_index.find(key, reader)]

    def select(self, rows: Iterable[Any]) -> "Dataset":
        """Return a dataset of some samples, in this one's order. Its `version` covers them.

        Args:
            rows: Indices, keys, or a boolean for each sample.
        """
        reader = reader_of(self)
        return _Derived(self, selected(reader, parse_rows(reader, rows)))

    def map(self, function: ItemTransform) -> "Dataset":
        """Return a dataset whose items are `function(item)`, from a dict to a dict.

        The function runs in the loader's workers, with the global generators seeded from the
        sample's place. If it raises SkipSample, the loader replaces the sample and counts it.
        """
        if not callable(function):
            raise UsageError(f"map takes a function from an item to a dict, not {function!r}.")
        return _Derived(self, Mapped(reader_of(self), function))


class _Derived(Dataset):
    """The result of `select` or `map`. It has its parent's attributes, such as `classes`."""

    def __init__(self, parent: Dataset, reader: BatchReader) -> None:
        self._parent = parent
        super().__init__(reader)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(self._parent, name)


def reader_of(dataset: Any) -> BatchReader:
    """Return the reader of any map-style dataset.

    It is a function because every method of a dataset is public.
    """
    _require_map_style(dataset)
    if not len(dataset):
        raise UsageError(f"The dataset, a {type(dataset).__name__}, has no samples.")
    return _reader(dataset)


def _reader(dataset: Any) -> BatchReader:
    described = _description(dataset)
    if _is_read_in_batches(dataset):
        return described
    return ByItem(dataset, described, batched=_has_own_getitems(dataset))


def _description(dataset: Any) -> BatchReader:
    """Return a reader that knows a dataset's keys, table, buckets and remote bytes."""
    kind, length = FOREIGN + type(dataset).__name__, len(dataset)
    if isinstance(dataset, Dataset):
        # Both are public, so a user's subclass may have changed them.
        version = str(dataset.version)
        # With its own items and another length, a subclass probably renumbers the samples.
        if length == dataset._reader.info.length or _is_read_in_batches(dataset):
            return Wrapper(dataset._reader, version=version, length=length)
        return Wrapper(Numbered(kind, version, length), torch_collated=False)
    described: BatchReader
    if type(dataset) is Subset:
        inner = _description(dataset.dataset)
        rows = _subset_rows(dataset, inner.info.length)
        identity, version = Identity(kind, {}), version_of_rows(inner, rows)
        described = Rows(inner, rows, identity=identity, version=version)
    elif type(dataset) is ConcatDataset:
        described = Concatenated(kind, list(map(_description, dataset.datasets)))
    else:
        own = getattr(dataset, "version", None)
        version = "" if own is None or callable(own) else str(own)
        if _is_read_in_batches(dataset):
            return TensorRows(kind, version, dataset)
        return Numbered(kind, version, length, partial(foreign_columns, dataset))
    return NumberedKeys(described) if described.info.torch_collated else described


def _is_read_in_batches(dataset: Any) -> bool:
    """Whether no code of the user's makes the items, so that a Shardyard reader can read them."""
    if type(dataset) is Subset:
        return _is_read_in_batches(dataset.dataset)
    if type(dataset) is TensorDataset:
        return all(map(is_plain, dataset.tensors))
    return (
        isinstance(dataset, Dataset)
        and len(dataset) <= dataset._reader.info.length
        and _is_ours(dataset.__getitem__)
        and _is_ours(dataset.__getitems__)
    )


def _has_own_getitems(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _has_own_getitems(dataset.dataset)
    method = getattr(dataset, "__getitems__", None)
    if not callable(method) or _is_ours(method):
        return False
    # An inherited `__getitems__` may pass over a subclass's `__getitem__`, as that of Subset does.
    names = {"__getitem__", "__getitems__"}
    return "__getitems__" in next(vars(c) for c in type(dataset).__mro__ if names & vars(c).keys())


def _is_ours(method: Any) -> bool:
    # `functools.wraps` copies `__module__`, but not the function's globals.
    module = getattr(method, "__globals__", {}).get("__name__", "")
    return bool(module.startswith("shardyard_loaders."))


def _subset_rows(subset: Subset[Any], length: int) -> Indices:
    rows = np.asarray(subset.indices)
    if len(rows) and (rows.ndim != 1 or rows.dtype.kind not in "iu"):
        raise UsageError(f"A Subset's indices must be whole numbers, not {subset.indices!r:.60}.")
    if len(outside := rows[(rows < -length) | (rows >= length)]):
        raise UsageError(
            f"The Subset has the index {outside[0]}, but its dataset has {length:,} samples."
        )
    return rows.astype(np.int64) % max(1, length)


def _require_map_style(dataset: Any) -> None:
    name = type(dataset).__name__
    if isinstance(dataset, str | bytes | os.PathLike):
        raise UsageError(f"{dataset!r} is no dataset. Open it first, as in Images({dataset!r}).")
    if isinstance(dataset, Mapping):
        raise UsageError(
            f"A {name} is no dataset. Pick one of its values, or combine them with Mix or Join."
        )
    if isinstance(dataset, DataLoader):
        raise UsageError("Loader takes the place of a DataLoader. Pass its `dataset`.")
    getter = getattr(type(dataset), "__getitem__", torch.utils.data.Dataset.__getitem__)
    if isinstance(dataset, type):
        raise UsageError(f"{dataset.__name__} is a class. Pass a dataset that is made from it.")
    if (
        isinstance(dataset, IterableDataset)
        or getter is torch.utils.data.Dataset.__getitem__
        or not hasattr(dataset, "__len__")
    ):
        what = "can only be iterated" if isinstance(dataset, Iterable) else "is not map-style"
        raise UsageError(
            f"The dataset, a {name}, {what}, and an exact order needs samples by index. Give it "
            "__len__ and __getitem__. For WebDataset tars, use Images or Samples."
        )


def _request(indices: Sequence[int]) -> Request:
    seeds = np.array([draw_item_seed() for _ in indices], np.uint64)
    return Request(np.array(indices), seeds, None)
