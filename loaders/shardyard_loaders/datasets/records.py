"""Records of numbers, arrays and text, read from Arrow files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Batch, Dataset, Identity, Request
from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.transforms import borrowed_generators, transformed_item
from shardyard_loaders.sampling.order import Indices, Seeds
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.base import Row, is_ref, released_records
from shardyard_loaders.storage.records.in_place import records_in_place
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.formats.records.fields import Field
from shardyard_store.releases.release import open_release


class Records(Dataset):
    """The records that a `records` recipe, or one of your own, has built.

    A batch has `key` and each field. Numbers, and arrays that have one shape throughout the
    release, are stacked. Ragged arrays are lists of tensors. Text and bytes are lists.

    Args:
        data: A REF, or the path or glob of Arrow files of records.
        limit: Use only the first so many records.
        columns: The fields to read. The others' bytes are never touched.
        transform: Gets a dict of `key` and one record's fields, and gives a dict. What it makes is
            stacked if its shapes agree. It may raise SampleError for `on_error` to handle.
    """

    def __init__(
        self,
        data: Location,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> None:
        if is_ref(data):
            storage = released_records(open_release(str(data), store), split)
        else:
            storage = records_in_place(data, split)
        self._storage = storage
        self._fields: dict[str, Field] = {}
        names = [columns] if isinstance(columns, str) else columns
        for name in storage.fields if names is None else names:
            if name in storage.fields:
                self._fields[name] = storage.fields[name]
            elif name != "key":
                hint = nearest_hint(str(name), storage.fields)
                raise UsageError(f"{storage.title} has no field '{name}'. {hint}")
        identity = Identity("Records", storage.arguments)
        super().__init__(
            identity,
            storage.version,
            len(storage),
            limit=limit,
            transform=transform,
            remote=storage.remote,
        )

    def _ranges(self, indices: Indices, seeds: Seeds) -> list[Range]:
        return self._storage.ranges(indices, self._fields)

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        if self._transform:
            return self._read_transformed(request, buffers)
        rows = self._storage.rows(request.indices)
        batch: Batch = {"key": [row.key for row in rows]}
        for name, field in self._fields.items():
            values = [row.get(name) for row in rows]
            batch[name] = stack(values, field, buffers) if field.stacks else [*map(_own, values)]
        return batch

    def _origin(self, index: int) -> Origin:
        return self._storage.origin(index)

    def _read_transformed(self, request: Request, buffers: Buffers) -> Batch:
        with borrowed_generators(self._transform):
            items, untouched = zip(*request.each(self._storage.row, self._transformed), strict=True)
        keys = [item["key"] for item in items]
        batch = {}
        for name in {name: None for item in items for name in item}:
            values = [item.get(name) for item in items]
            shapes = {getattr(value, "shape", ()) for value in values}
            ragged = len(shapes) > 1 or all(name in names for names in untouched)
            batch[name] = values if ragged else collate(name, values, keys, buffers)
        return batch

    def _transformed(self, _: int, row: Row, seed: int) -> tuple[dict[str, Any], set[str]]:
        """The item, and the names of the ragged fields that came back as they went in."""
        assert self._transform is not None
        fields = {name: _own(row.get(name)) for name in self._fields}
        result = transformed_item(self._transform, {"key": row.key, **fields}, seed, row)
        ragged = (name for name, field in self._fields.items() if not field.stacks)
        return result, {n for n in ragged if result.get(n) is fields[n]}


def stack(values: Sequence[Any], field: Field, buffers: Buffers) -> torch.Tensor:
    """Stored values of one shape, copied once into a tensor of the field's type."""
    stacked = buffers.empty((len(values), *values[0].shape), getattr(torch, field.dtype))
    if field.shape:
        rows = stacked.numpy()
        for number, value in enumerate(values):
            rows[number] = value
    else:
        stacked.numpy()[:] = values
    return stacked


def _own(value: Any) -> Any:
    """A tensor that its holder may change, for a number or a mapped array."""
    return torch.from_numpy(np.array(value)) if hasattr(value, "dtype") else value
