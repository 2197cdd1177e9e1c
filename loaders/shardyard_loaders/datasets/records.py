"""Records of numbers, arrays and text, read from Arrow files."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from shardyard_loaders.arguments import check_callable
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.collate import keep_listed
from shardyard_loaders.datasets.reader import Batch, DatasetInfo, Identity, Request
from shardyard_loaders.datasets.stored import StoredReader
from shardyard_loaders.datasets.transforms import ItemTransform
from shardyard_loaders.datasets.wrappers.mapping import Mapped
from shardyard_loaders.datasets.wrappers.view import ViewField, view_columns, viewed
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.storage import (
    RecordStorage,
    is_ref,
    records_in_place,
    released_records,
)
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.formats.records.fields import BFLOAT16, Field
from shardyard_store.releases.release import open_release
from shardyard_store.releases.views import ROLE_MEMBERS, caption_fields, superseded_fields


class Records(Dataset):
    """The records built by the `records` or the `features` recipe, or by a recipe of your own.

    A batch has `key` and each field. Numbers, and arrays that have one shape throughout the
    release, are stacked. Ragged arrays are lists of tensors. Text and bytes are lists.

    Args:
        data: A REF, or the path or glob of Arrow files of records.
        limit: Use only the first `limit` records.
        columns: The fields, and a view's columns, to read. Other fields are never touched.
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
        own = view_columns(storage.split)
        names = [columns] if isinstance(columns, str) else columns
        if names is None:
            names = [*storage.fields, *(name for name in own if name in ROLE_MEMBERS)]
        fields, replaced = {}, {}
        for name in names:
            if name in own:
                replaced[name] = ViewField(name)
            elif name in superseded_fields(own, storage.fields):
                replaced[name] = ViewField("text", partial(_caption_field, name))
            elif name in storage.fields:
                fields[name] = storage.fields[name]
            elif name != "key":
                hint = nearest_hint(str(name), [*storage.fields, *own])
                raise UsageError(f"{storage.title} has no field '{name}'. {hint}")
        reader = viewed(_RecordsReader(storage, fields), storage.split, replaced)
        super().__init__(Mapped(reader, transform, "The transform") if transform else reader, limit)


class _RecordsReader(StoredReader):
    _storage: RecordStorage

    def __init__(self, storage: RecordStorage, fields: Mapping[str, Field]) -> None:
        self._storage = storage
        self._fields = fields
        identity = Identity("Records", storage.arguments)
        self.info = DatasetInfo(identity, storage.version, len(storage), storage.remote)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        rows = self._storage.rows(request.indices)
        batch: Batch = {"key": [row.key for row in rows]}
        for name, field in self._fields.items():
            values = [row.get(name) for row in rows]
            if field.stacks:
                batch[name] = _stack(values, field, buffers)
            else:
                batch[name] = [_copy(value, field) for value in values]
        return batch

    def items(self, request: Request) -> list[Any]:
        items = [
            {"key": row.key} | {n: _copy(row.get(n), field) for n, field in self._fields.items()}
            for row in self._storage.rows(request.indices)
        ]
        for name in (name for name, field in self._fields.items() if not field.stacks):
            for item in items:
                keep_listed(item[name])
        return items

    def ranges(self, request: Request) -> list[Range]:
        return self._storage.ranges(request.indices, self._fields)


def _caption_field(name: str, text: str) -> list[str]:
    return caption_fields(text)[name]


def _stack(values: Sequence[Any], field: Field, buffers: Buffers) -> torch.Tensor:
    """Copy stored values of one shape straight into a tensor of the field's dtype."""
    stacked = buffers.empty((len(values), *values[0].shape), getattr(torch, field.dtype))
    if field.dtype == BFLOAT16:
        stacked.copy_(torch.from_numpy(np.stack(values)))
    elif field.shape:
        rows = stacked.numpy()
        for number, value in enumerate(values):
            rows[number] = value
    else:
        stacked.numpy()[:] = values
    return stacked


def _copy(value: Any, field: Field) -> Any:
    """Copy a number or a memory-mapped array into a writable tensor. Return other values as is."""
    if field.dtype == BFLOAT16:
        return torch.from_numpy(value).to(torch.bfloat16)
    return torch.from_numpy(np.array(value)) if hasattr(value, "dtype") else value
