"""Records of numbers, arrays and text, read from Arrow files."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardyard_loaders.arguments import check_callable
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.reader import Batch, BatchReader, DatasetInfo, Identity, Request
from shardyard_loaders.datasets.transforms import ItemTransform, isolated_generators, transform_item
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.storage import (
    RecordStorage,
    Row,
    is_ref,
    records_in_place,
    released_records,
)
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.formats.records.fields import Field
from shardyard_store.releases.release import open_release


class Records(Dataset):
    """The records built by the `records` recipe, or by a recipe of your own.

    A batch has `key` and each field. Numbers, and arrays that have one shape throughout the
    release, are stacked. Ragged arrays are lists of tensors. Text and bytes are lists.

    Args:
        data: A REF, or the path or glob of Arrow files of records.
        limit: Use only the first `limit` records.
        columns: The fields to read. The bytes of other fields are never touched.
        transform: Takes a dict of `key` and one record's fields, and returns a dict. Its values are
            stacked if their shapes agree. It may raise SampleError for `on_error` to handle.
    """

    def __init__(
        self,
        data: Location,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        columns: Sequence[str] | None = None,
        transform: ItemTransform | None = None,
    ) -> None:
        check_callable("transform", transform)
        if is_ref(data):
            storage = released_records(open_release(str(data), store), split)
        else:
            storage = records_in_place(data, split)
        fields = {}
        names = [columns] if isinstance(columns, str) else columns
        for name in storage.fields if names is None else names:
            if name in storage.fields:
                fields[name] = storage.fields[name]
            elif name != "key":
                hint = nearest_hint(str(name), storage.fields)
                raise UsageError(f"{storage.title} has no field '{name}'. {hint}")
        super().__init__(_RecordsReader(storage, fields, transform), limit)


class _RecordsReader(BatchReader):
    def __init__(
        self, storage: RecordStorage, fields: Mapping[str, Field], transform: ItemTransform | None
    ) -> None:
        self._storage = storage
        self._fields = fields
        self._transform = transform
        self.info = DatasetInfo(
            Identity("Records", storage.arguments),
            storage.version,
            len(storage),
            storage.remote,
            functions=int(transform is not None),
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        if self._transform:
            return self._read_transformed(request, buffers)
        rows = self._storage.rows(request.indices)
        batch: Batch = {"key": [row.key for row in rows]}
        for name, field in self._fields.items():
            values = [row.get(name) for row in rows]
            batch[name] = _stack(values, field, buffers) if field.stacks else [*map(_copy, values)]
        return batch

    def ranges(self, request: Request) -> list[Range]:
        return self._storage.ranges(request.indices, self._fields)

    def origin(self, index: int) -> Origin:
        return self._storage.origin(index)

    def _read_transformed(self, request: Request, buffers: Buffers) -> Batch:
        with isolated_generators(self._transform):
            results = request.map_rows(self._storage.row, self._transform_row)
        items, unchanged = zip(*results, strict=True)
        keys = [item["key"] for item in items]
        batch = {}
        for name in {name: None for item in items for name in item}:
            values = [item.get(name) for item in items]
            shapes = {getattr(value, "shape", ()) for value in values}
            ragged = len(shapes) > 1 or all(name in names for names in unchanged)
            batch[name] = values if ragged else collate(name, values, keys, buffers)
        return batch

    def _transform_row(self, _: int, row: Row, seed: int) -> tuple[dict[str, Any], set[str]]:
        """Return the transformed item, and the ragged fields that the transform left unchanged."""
        assert self._transform is not None
        fields = {name: _copy(row.get(name)) for name in self._fields}
        result = transform_item(self._transform, {"key": row.key, **fields}, seed, row)
        ragged = (name for name, field in self._fields.items() if not field.stacks)
        return result, {n for n in ragged if result.get(n) is fields[n]}


def _stack(values: Sequence[Any], field: Field, buffers: Buffers) -> torch.Tensor:
    """Copy stored values of one shape straight into a tensor of the field's dtype."""
    stacked = buffers.empty((len(values), *values[0].shape), getattr(torch, field.dtype))
    if field.shape:
        rows = stacked.numpy()
        for number, value in enumerate(values):
            rows[number] = value
    else:
        stacked.numpy()[:] = values
    return stacked


def _copy(value: Any) -> Any:
    """Copy a number or a memory-mapped array into a writable tensor. Return other values as is."""
    return torch.from_numpy(np.array(value)) if hasattr(value, "dtype") else value
