"""Records in an Arrow IPC file: one row per record, with `key` and a column for each field.

An array is a struct of `data`, its values in row-major order, and `shape`. Fixed-shape and ragged
arrays are stored the same way, because one shard alone cannot tell which kind a field is. Boolean
arrays are stored as bytes and marked in the column's metadata, since Arrow's packed bits could not
be read without a copy. Arrays of bfloat16 are stored as uint16, and marked likewise.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardyard_store.errors import StoreError
from shardyard_store.formats.records.fields import (
    BFLOAT16,
    BYTES,
    TEXT,
    BFloat16,
    Field,
    FieldError,
    Fields,
    join_fields,
    stored_value,
)
from shardyard_store.io.arrow import integers, map_table

RECORDS_FILE = "records.arrow"
SMALL_FIELD_DIVISOR = 64
"""A field under 1/64 of its record's bytes is too small to be worth a read request of its own."""

_FILE_METADATA = {b"shardyard": b"records"}
_BOOLEAN_METADATA = {b"dtype": b"bool"}
BFLOAT16_METADATA = {b"dtype": b"bfloat16"}
_BATCH_BYTES = 32 << 20
_VALUE_OVERHEAD = 128  # bytes per Python object, so that tiny records also fill a batch
_MIN_WIDE_BYTES = 64 << 10
_MAX_NARROW_FIELDS = 3

Column = Callable[[int], Any]
Reader = Callable[[pa.Array, pa.Field], Column]


class RecordWriter:
    """Writes records to `file` in bounded memory. The same records give the same bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self.fields: Fields = {}
        """The fields of all records added so far."""
        self._file = file
        self._writer: Any = None
        self._first_key: str | None = None
        self._keys: list[str] = []
        self._rows: list[dict[str, Any]] = []
        self._size = 0

    def add(self, key: str, record: Mapping[str, object]) -> None:
        """Add a record. Raises FieldError if it cannot be stored, or disagrees with the others."""
        fields, row = {}, {}
        for name, value in record.items():
            if name == "key" and isinstance(value, str) and value == key:
                continue
            try:
                if not isinstance(name, str) or name == "key":
                    raise ValueError("a field's name is text, and is not 'key'. Rename it.")
                fields[name], row[name] = stored_value(value)
            except ValueError as error:
                raise FieldError(f"Cannot store the field {name!r} of '{key}': {error}") from None
        sizes = list(map(_size, row.values()))
        self._size += sum(sizes) + _VALUE_OVERHEAD * len(sizes)
        if self._first_key is None:
            self._first_key, self.fields = key, fields
        self.fields = join_fields(self.fields, fields, f"'{self._first_key}'", f"'{key}'")
        self._keys.append(key)
        self._rows.append(row)
        if self._size >= _BATCH_BYTES or _is_wide(sizes):
            self._flush()

    def finish(self) -> None:
        if self._rows or self._writer is None:
            self._flush()
        self._writer.close()

    def _flush(self) -> None:
        columns = [pa.array(self._keys, pa.large_string())]
        schema = [pa.field("key", pa.large_string())]
        for name, field in self.fields.items():
            columns.append(_to_arrow(field, [row[name] for row in self._rows]))
            marks = {"bool": _BOOLEAN_METADATA, BFLOAT16: BFLOAT16_METADATA} if field.shape else {}
            schema.append(pa.field(name, columns[-1].type, metadata=marks.get(field.dtype, {})))
        batch = pa.record_batch(columns, pa.schema(schema, _FILE_METADATA))
        self._writer = self._writer or pa.ipc.new_file(self._file, batch.schema)
        self._writer.write_batch(batch)
        self._keys, self._rows, self._size = [], [], 0


class RecordColumns:
    """Reads records by row. A lookup takes about a microsecond, and arrays are not copied."""

    def __init__(self, path: str, table: pa.Table, reader: Reader) -> None:
        self.path = path
        self._batches = table.to_batches()
        self._starts = [0, *accumulate(map(len, self._batches))]
        self._columns = [_Columns(batch, reader) for batch in self._batches]

    def __len__(self) -> int:
        return self._starts[-1]

    def get(self, name: str, row: int) -> Any:
        """One field of one record, or its `key`.

        The value is a NumPy number, a read-only array, a string, a list of strings or bytes.
        """
        batch = bisect_right(self._starts, row) - 1
        try:
            return self._columns[batch][name](row - self._starts[batch])
        except (ValueError, TypeError) as error:
            raise StoreError(
                f"{self.path} is damaged ({error}). Delete it, and run `shardyard build`."
            ) from error

    def locate(self, row: int) -> tuple[Mapping[str, Column], int]:
        """Return `(columns, offset)`, where `columns[name](offset)` equals `get(name, row)`.

        This is faster than `get` for reading many fields of one record.
        """
        batch = bisect_right(self._starts, row) - 1
        return self._columns[batch], row - self._starts[batch]

    def column(self, name: str) -> pa.ChunkedArray:
        """One field of all records, or their `key`. It is for numbers, text and lists of texts."""
        return pa.chunked_array([batch[name] for batch in self._batches])

    def keys(self) -> list[str]:
        return [key for batch in self._batches for key in batch["key"].to_pylist()]


class RecordFile(RecordColumns):
    """A memory-mapped file of records."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        table = map_table(path)
        if table.schema.metadata != _FILE_METADATA:
            raise StoreError(f"{path} is an Arrow file, but not one of Shardyard's records.")
        super().__init__(os.fspath(path), table, column_reader)

    def fields(self) -> Fields:
        """The fields' types and shapes, as the writer saw them. This reads every array's shape."""
        fields: Fields = {}
        for batch in self._batches:
            found = {name: _field_of(batch, name) for name in batch.schema.names[1:]}
            fields = join_fields(fields or found, found, self.path, self.path)
        return fields


class _Columns(dict[str, Column]):
    """The column readers of one record batch, each created on first use."""

    def __init__(self, batch: pa.RecordBatch, reader: Reader) -> None:
        self._batch = batch
        self._reader = reader

    def __missing__(self, name: str) -> Column:
        self[name] = column = self._reader(self._batch[name], self._batch.schema.field(name))
        return column


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(len(each) + _VALUE_OVERHEAD for each in value)
    return value.nbytes if isinstance(value, np.ndarray) else len(value)


def _is_wide(sizes: Sequence[int]) -> bool:
    """Whether a record with fields of these sizes has many large ones.

    Such a record gets a batch of its own, so that one range request fetches all its fields.
    """
    total = sum(sizes)
    return (
        total >= _MIN_WIDE_BYTES
        and sum(n * SMALL_FIELD_DIVISOR > total for n in sizes) > _MAX_NARROW_FIELDS
    )


def _to_arrow(field: Field, values: Sequence[Any]) -> pa.Array:
    if field.dtype == BYTES:
        return pa.array(values, pa.large_binary())
    if field.dtype == TEXT:
        text = pa.large_string()
        return pa.array(values, pa.large_list(text) if field.shape else text)
    if not field.shape:
        return pa.array(np.array(values, field.dtype))
    flat = np.concatenate([value.reshape(-1) for value in values])
    data = pa.LargeListArray.from_arrays(
        np.cumsum([0, *(value.size for value in values)], dtype=np.int64),
        pa.array(flat.view(np.uint8) if field.dtype == "bool" else flat),
    )
    lengths = np.array([value.shape for value in values], np.int64).reshape(-1)
    shapes = pa.FixedSizeListArray.from_arrays(lengths, len(field.shape))
    return pa.StructArray.from_arrays([data, shapes], ["data", "shape"])


def column_reader(array: pa.Array, field: pa.Field) -> Column:
    """Return a function from a row to the column's value there."""
    if field.metadata == BFLOAT16_METADATA:
        bits = column_reader(array, field.remove_metadata())
        return lambda row: BFloat16(bits(row)).widened()
    if pa.types.is_struct(array.type):
        data, shape = array.field("data"), array.field("shape")
        values = _numbers(data.values, as_booleans=field.metadata == _BOOLEAN_METADATA)
        bounds, lengths, rank = integers(data), integers(shape.values), shape.type.list_size
        return lambda row: values[bounds[row] : bounds[row + 1]].reshape(
            lengths[row * rank : (row + 1) * rank].tolist()
        )
    if pa.types.is_large_list(array.type):
        text, bounds = column_reader(array.values, field), integers(array)
        return lambda row: [text(each) for each in range(bounds[row], bounds[row + 1])]
    if pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type):
        content, bounds = memoryview(array.buffers()[2] or b""), integers(array)
        if pa.types.is_large_binary(array.type):
            return lambda row: bytes(content[bounds[row] : bounds[row + 1]])
        return lambda row: str(content[bounds[row] : bounds[row + 1]], "utf-8")
    return _numbers(array).__getitem__


def flat_values(table: pa.Table, name: str) -> pa.ChunkedArray:
    """One column of a records file, in which each array is the list of its values."""
    values = table[name].flatten()[0]
    if table.field(name).metadata != BFLOAT16_METADATA:
        return values
    chunks = [
        pa.LargeListArray.from_arrays(each.offsets, BFloat16(_numbers(each.values)).widened())
        for each in values.chunks
    ]
    return pa.chunked_array(chunks, pa.large_list(pa.float32()))


def _field_of(batch: pa.RecordBatch, name: str) -> Field:
    array = batch[name]
    if pa.types.is_struct(array.type):
        shapes = _numbers(array.field("shape").values).reshape(len(array), -1)
        bounds = zip(shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist(), strict=True)
        field = batch.schema.field(name)
        first = column_reader(array, field)(0)
        dtype = BFLOAT16 if field.metadata == BFLOAT16_METADATA else first.dtype.name
        return Field(dtype, tuple(low if low == high else None for low, high in bounds))
    return stored_value(column_reader(array, batch.schema.field(name))(0))[0]


def _numbers(array: pa.Array, *, as_booleans: bool = False) -> npt.NDArray[Any]:
    """View a primitive Arrow array as a NumPy array."""
    # `to_numpy` is avoided because it imports pandas if that is installed.
    buffer = array.buffers()[1] or b""
    if pa.types.is_boolean(array.type):
        bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=len(array), bitorder="little")
        return bits.view(np.bool_)
    kind = "f" if pa.types.is_floating(array.type) else str(array.type)[0]
    dtype = "?" if as_booleans else f"{kind}{array.type.byte_width}"
    return np.frombuffer(buffer, dtype, len(array))
