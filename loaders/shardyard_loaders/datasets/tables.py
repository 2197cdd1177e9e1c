"""Reading a dataset's table, and finding samples in it by key."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_loaders.datasets.reader import BatchReader
from shardyard_loaders.sampling.order import Indices
from shardyard_store.errors import UsageError, nearest_hint


def table_of(reader: BatchReader, columns: Sequence[str] | str | None = None) -> pa.Table:
    """Return exactly these columns, or all, with a row for each sample."""
    if columns is None:
        return reader.table(None)
    names = [columns] if isinstance(columns, str) else columns
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"columns must be a list of column names, not {columns!r}.")
    table = reader.table(names := list(names))
    for name in names:
        if name not in table.column_names:
            hint = nearest_hint(name, reader.table(None).column_names)
            raise UsageError(f"{reader.info.identity} has no column '{name}'. {hint}")
    return table.select(names)


def keys_of(reader: BatchReader) -> pa.ChunkedArray:
    # All keys together may exceed the 2 GB of a `string` array.
    return reader.table(["key"])["key"].cast(pa.large_string())


def take(column: pa.ChunkedArray, rows: npt.NDArray[np.integer[Any]]) -> pa.ChunkedArray:
    """Take rows of a column. Ascending rows are taken chunk by chunk, which copies nothing else."""
    if column.num_chunks < 2 or (rows[1:] < rows[:-1]).any():
        return column.take(rows)
    starts = np.cumsum([0, *map(len, column.chunks)])
    bounds = np.searchsorted(rows, starts)
    chunks = [
        chunk.take(rows[bounds[number] : bounds[number + 1]] - int(starts[number]))
        for number, chunk in enumerate(column.chunks)
    ]
    return pa.chunked_array(chunks, column.type)


def find_keys(reader: BatchReader, keys: Sequence[str]) -> Indices:
    """Return the index of each key's first sample, or -1 for a key that the dataset lacks."""
    return positions(pa.array(keys, pa.large_string()), keys_of(reader))


def rows_of_keys(reader: BatchReader, keys: Sequence[str], argument: str) -> Indices:
    """Return the sorted indices of all samples with these keys. `argument` names them in errors."""
    own, wanted = keys_of(reader), pa.array(keys, pa.large_string())
    # This hashes the wanted keys, which are usually far fewer than the dataset's.
    rows = np.flatnonzero(positions(own, wanted) >= 0)
    if len(unknown := np.flatnonzero(positions(wanted, take(own, rows)) < 0)):
        more = f", nor {len(unknown) - 1:,} more of them" if len(unknown) > 1 else ""
        raise UsageError(
            f"{argument}: {reader.info.identity} has no key {wanted[unknown[0]].as_py()!r}{more}. "
            f"Its keys look like {own[0].as_py()!r}. Check the split, and the table's column `key`."
        )
    return rows


class KeyIndex:
    """Finds single keys by bisection. It is left out of a pickle, where it becomes None."""

    def __init__(self, reader: BatchReader) -> None:
        self._keys = keys_of(reader).combine_chunks()
        self._order = np.asarray(pc.sort_indices(self._keys))

    def find(self, key: str, reader: BatchReader) -> int:
        def key_at(index: int) -> bytes:
            return bytes(self._keys[index].as_buffer())  # Arrow sorts text by its bytes

        wanted = key.encode(errors="backslashreplace")
        first = bisect_left(self._order, wanted, key=key_at)
        rows = [int(row) for row in self._order[first : first + 2] if key_at(row) == wanted]
        if not rows:
            near = self._keys[self._order[min(first, len(self._order) - 1)]].as_py()
            raise UsageError(
                f"{reader.info.identity} has no key {key!r}. Its keys look like {near!r}. "
                "Check the split, and the table's column `key`."
            )
        if len(rows) > 1:
            raise UsageError(
                f"{reader.info.identity} has the key {key!r} at both {rows[0]} and {rows[1]}. "
                "Use one of these indices."
            )
        return rows[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def positions(keys: pa.Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> Indices:
    """Return where each of `keys` first occurs in `among`, or -1."""
    return np.asarray(pc.index_in(keys, value_set=among).fill_null(-1), np.int64)
