"""The index of a records file, with which one record can be read without the others.

The index is an Arrow table with a row for each record. It holds copies of `key`, the numbers and
the smallest fields. For every other field it holds a list of int64 that locates the value: the
number of its byte range within the file, the range's offset, size and CRC-32, and then an array's
shape or the size of each string in a list. That column's metadata gives the value's type.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_store.errors import StoreError
from shardyard_store.formats.records.arrow_file import (
    BFLOAT16_METADATA,
    SMALL_FIELD_DIVISOR,
    Column,
    RecordColumns,
    column_reader,
)
from shardyard_store.formats.records.fields import BFLOAT16, BYTES, TEXT, BFloat16
from shardyard_store.io.arrow import integers

RECORD_INDEX = "ranges.arrow"

ReadRange = Callable[[int, int, int, int], Any]
"""Reads a byte range, given its number, offset, size and CRC-32."""

_KIND, _COUNT, _TEXTS = b"ranges_of", b"ranges", "texts"
# Copying a field into the index saves a request per record, but it is then stored twice and fetched
# for the whole shard. So the index takes this many bytes of a record, up to a quarter of it; or
# 1/64 of the record if that is more.
_INLINE_BYTES_PER_RECORD = 512


def index_records(path: str | os.PathLike[str]) -> pa.Table:
    """Build the index of the records file at `path`."""
    with pa.memory_map(os.fspath(path)) as file:
        mapped = file.read_buffer()
    table = pa.ipc.open_file(mapped).read_all()
    names = _large_fields(table)
    entries: dict[str, list[list[int]]] = {name: [] for name in names}
    content, count = memoryview(mapped), 0
    for batch in table.to_batches():
        for name in names:
            for address, size, lengths in _spans(batch[name]):
                offset = address - mapped.address if size else 0
                crc = zlib.crc32(content[offset : offset + size])
                entries[name].append([count, offset, size, crc, *lengths])
                count += 1
    for name in names:
        first = column_reader(table[name].chunk(0), table.field(name))(0)
        kind = BFLOAT16 if table.field(name).metadata == BFLOAT16_METADATA else _kind_of(first)
        field = pa.field(name, pa.large_list(pa.int64()), metadata={_KIND: kind})
        column = pa.array(entries[name], field.type)
        table = table.set_column(table.schema.get_field_index(name), field, column)
    return table.replace_schema_metadata({_COUNT: str(count)})


def count_ranges(index: pa.Table) -> int:
    return int(index.schema.metadata[_COUNT])


class IndexedRecords(RecordColumns):
    """Reads the records file at `path` through its index.

    `content` is the memory-mapped file, or a function that reads byte ranges of it.
    """

    def __init__(self, path: str, index: pa.Table, content: memoryview | ReadRange) -> None:
        if _COUNT not in (index.schema.metadata or {}):
            raise StoreError(f"The index of {path} is damaged. Delete it, and build it again.")
        self._range_readers = {
            field.name: _range_reader(index[field.name].chunk(0))
            for field in index.schema
            if _KIND in (field.metadata or {})
        }

        def reader(array: pa.Array, field: pa.Field) -> Column:
            if _KIND in (field.metadata or {}):
                return _value_reader(array, field.metadata[_KIND].decode(), content)
            return column_reader(array, field)

        super().__init__(path, index, reader)

    def column(self, name: str) -> pa.ChunkedArray:
        if name not in self._range_readers:
            return super().column(name)
        values = [self.get(name, row) for row in range(len(self))]
        text = pa.large_string()
        return pa.chunked_array(
            [values], text if isinstance(values[0], str) else pa.large_list(text)
        )

    def ranges(self, row: int, names: Iterable[str]) -> Iterator[Sequence[int]]:
        """The (number, offset, size, CRC-32) of each range that `get` reads for these fields."""
        for name in names:
            if name in self._range_readers and (entry := self._range_readers[name](row))[2]:
                yield entry


def _large_fields(table: pa.Table) -> list[str]:
    """The fields that are too large to copy into the index."""
    sizes = {
        field.name: sum(size for chunk in table[field.name].chunks for _, size, _ in _spans(chunk))
        for field in table.schema
        if field.name != "key" and not pa.types.is_primitive(field.type)
    }
    total = sum(sizes.values())
    budget = max(
        total // SMALL_FIELD_DIVISOR, min(total // 4, _INLINE_BYTES_PER_RECORD * len(table))
    )
    by_size = sorted(sizes, key=sizes.__getitem__)
    cumulative = dict(zip(by_size, accumulate(sizes[name] for name in by_size), strict=True))
    return [name for name in sizes if cumulative[name] > budget]


def _spans(array: pa.Array) -> Iterator[tuple[int, int, list[int]]]:
    """For each value: its address in memory, its size in bytes, and its shape or string sizes."""
    lengths: list[list[int]]
    if pa.types.is_struct(array.type):
        data, shapes = array.field("data"), array.field("shape")
        buffer, lengths = data.values.buffers()[1], shapes.to_pylist()
        bounds = [each * data.type.value_type.byte_width for each in data.offsets.to_pylist()]
    elif pa.types.is_large_list(array.type):
        buffer, ends, firsts = array.values.buffers()[2], integers(array.values), integers(array)
        lengths = [
            [ends[text + 1] - ends[text] for text in range(firsts[row], firsts[row + 1])]
            for row in range(len(array))
        ]
        bounds = [0, *accumulate(map(sum, lengths))]
    else:
        buffer, lengths = array.buffers()[2], [[]] * len(array)
        bounds = integers(array)[: len(array) + 1].tolist()
    address = buffer.address if buffer else 0
    for (start, end), each in zip(pairwise(bounds), lengths, strict=True):
        yield address + start, end - start, each


def _kind_of(value: Any) -> str:
    kinds: dict[type, str] = {str: TEXT, bytes: BYTES, list: _TEXTS}
    return kinds.get(type(value)) or str(value.dtype.name)


def _range_reader(array: pa.Array) -> Callable[[int], Sequence[int]]:
    bounds, numbers = integers(array), integers(array.values)
    return lambda row: numbers[bounds[row] : bounds[row] + 4].tolist()


def _value_reader(array: pa.Array, kind: str, content: memoryview | ReadRange) -> Column:
    """Return a function from a row to a value that the index locates in `content`."""
    if kind == BFLOAT16:
        bits = _value_reader(array, "uint16", content)
        return lambda row: BFloat16(bits(row)).widened()
    bounds, numbers = integers(array), integers(array.values)
    dtype = None if kind in (TEXT, BYTES, _TEXTS) else np.dtype(kind)
    if dtype is not None and isinstance(content, memoryview):
        # One NumPy call takes half the time of slicing and reshaping. All arrays of a field have
        # the same rank, so their index entries have the same width.
        width = bounds[1]
        return lambda row: np.ndarray(
            numbers[row * width + 4 : (row + 1) * width].tolist(),
            dtype,
            content,
            numbers[row * width + 1],
        )

    def value(row: int) -> Any:
        number, offset, size, crc, *lengths = numbers[bounds[row] : bounds[row + 1]].tolist()
        if isinstance(content, memoryview):
            data: Any = content[offset : offset + size]
        else:
            data = content(number, offset, size, crc) if size else b""
        if dtype is not None:
            return np.frombuffer(data, dtype).reshape(lengths)
        if kind == _TEXTS:
            return [str(data[a:b], "utf-8") for a, b in pairwise([0, *accumulate(lengths)])]
        return str(data, "utf-8") if kind == TEXT else bytes(data)

    return value
