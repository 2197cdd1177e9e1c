"""Reading a view: its rows of its base's samples, with its columns in place of theirs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy.typing as npt
import pyarrow as pa

from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.reader import Batch, BatchReader, Request
from shardyard_loaders.datasets.wrappers.selection import Renumbered
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.released_split import ReleasedSplit
from shardyard_loaders.storage.view_rows import ViewRows
from shardyard_loaders.workers.buffers import Buffers, FreshBuffers
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.releases.views import ROLE_MEMBERS, with_view_columns

_FRESH = FreshBuffers()


class ViewField(NamedTuple):
    """A field of a batch that comes from one of a view's columns."""

    column: str
    convert: Callable[[Any], Any] | None = None


def view_columns(split: ReleasedSplit | None) -> Sequence[str]:
    return split.view_column_names if split else ()


def view_fields(split: ReleasedSplit | None, columns: Iterable[str] | None) -> dict[str, ViewField]:
    """Return the view's `label` and `text`, and the further `columns` that a user asked for."""
    own = view_columns(split)
    names = [columns] if isinstance(columns, str) else list(columns or ())
    for name in names:
        if name not in own:
            raise UsageError(
                f"columns: {split.ref if split else 'Data in place'} has no view column '{name}'. "
                f"{nearest_hint(str(name), own)} A view declares them in `params.columns`."
            )
    return {name: ViewField(name) for name in own if name in ROLE_MEMBERS or name in names}


def viewed(
    base: BatchReader, split: ReleasedSplit | None, fields: Mapping[str, ViewField]
) -> BatchReader:
    """Apply a view to the reader of its base shards. Any other reader is returned as it is."""
    return _View(base, split, fields) if split and split.is_view else base


class _View(Renumbered):
    def __init__(
        self, base: BatchReader, split: ReleasedSplit, fields: Mapping[str, ViewField]
    ) -> None:
        super().__init__(base, length=split.totals.samples)
        self._split = split
        self._view = ViewRows(split)
        self._fields = fields

    @property
    def rows(self) -> npt.NDArray[Any]:
        return self._view.all_base_indices()

    def inner_indices(self, indices: Indices) -> Indices:
        return self._view.base_indices(indices)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        if not self._fields:
            return super().read(request, buffers)
        watched, delivered = _watching(request)
        batch = super().read(watched, buffers)
        for name, values in self._values(delivered()).items():
            # A column with nulls is always listed, so that its type does not vary by batch.
            has_nulls = self._view.has_nulls(self._fields[name].column)
            batch[name] = values if has_nulls else collate(name, values, batch["key"], buffers)
        return batch

    def items(self, request: Request) -> list[Any]:
        if not self._fields:
            return super().items(request)
        watched, delivered = _watching(request)
        items = super().items(watched)
        for name, values in self._values(delivered()).items():
            has_nulls = self._view.has_nulls(self._fields[name].column)
            for item, value in zip(items, values, strict=True):
                item[name] = value if has_nulls else collate(name, [value], [""], _FRESH)[0]
        return items

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        own = self._split.view_column_names
        inherited = columns and [name for name in columns if name not in own]
        return with_view_columns(super().table(inherited), self._split.view_columns())

    def _values(self, indices: Sequence[int]) -> dict[str, list[Any]]:
        by_column: dict[str, list[Any]] = {}
        fields = {}
        for name, (column, convert) in self._fields.items():
            if column not in by_column:
                by_column[column] = self._view.values(column, indices)
            fields[name] = list(map(convert, by_column[column]) if convert else by_column[column])
        return fields


def _watching(request: Request) -> tuple[Request, Callable[[], list[int]]]:
    """Return a copy of `request`, and a function that tells which samples were read for it."""
    if (draw := request.substitutes) is None:
        return request, request.indices.tolist
    last_drawn: dict[int, int] = {}

    def substitutes(seed: int, attempt: int) -> int:
        last_drawn[seed] = draw(seed, attempt)
        return last_drawn[seed]

    def delivered() -> list[int]:
        return list(map(last_drawn.get, request.seeds.tolist(), request.indices.tolist()))

    return replace(request, substitutes=substitutes), delivered
