"""The index of a file of records, by which one record can be read without the others.

It is an Arrow table with a row for each record. `key`, numbers and the smallest fields are in it
as they are in the records. Each other field has a list of int64 in its place: the number of its
range among all those of the file, the range's offset, size and CRC-32, and then an array's shape
or the size of each of a list's texts. That column's metadata says what the bytes are.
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
    SMALL_SHARE,
    Column,
    RecordColumns,
    column_reader,
)
from shardyard_store.formats.records.fields import BYTES, TEXT
from shardyard_store.io.arrow import integers

RECORD_INDEX = "ranges.arrow"

Read = Callable[[int, int, int, int], Any]
"""Gives the bytes of a range, from its number, offset, size and CRC-32."""

_KIND, _COUNT, _TEXTS = b"ranges_of", b"ranges", "texts"
# A field in the index saves a request for each record, but is stored twice and fetched for a whole
# shard. So small records give it up to a quarter of their bytes, and large ones very little.
_SMALL_BYTES = 512


def index_records(path: str | os.PathLike[str]) -> pa.Table:
    with pa.memory_map(os.fspath(path)) as file:
        whole = file.read_buffer()
    table = pa.ipc.open_file(whole).read_all()
    names = _large_fields(table)
    places: dict[str, list[list[int]]] = {name: [] for name in names}
    content, count = memoryview(whole), 0
    for batch in table.to_batches():
        for name in names:
            for address, size, lengths in _spans(batch[name]):
                offset = address - whole.address if size else 0
                crc = zlib.crc32(content[offset : offset + size])
                places[name].append([count, offset, size, crc, *lengths])
                count += 1
    for name in names:
        first = column_reader(table[name].chunk(0), table.field(name))(0)
        field = pa.field(name, pa.large_list(pa.int64()), metadata={_KIND: _kind_of(first)})
        column = pa.array(places[name], field.type)
        table = table.set_column(table.schema.get_field_index(name), field, column)
    return table.replace_schema_metadata({_COUNT: str(count)})


def count_ranges(index: pa.Table) -> int:
    return int(index.schema.metadata[_COUNT])


class IndexedRecords(RecordColumns):
    """The records of the file at `path`. `content` is its mapping, or reads ranges of it."""

    def __init__(self, path: str, index: pa.Table, content: memoryview | Read) -> None:
        if _COUNT not in (index.schema.metadata or {}):
            raise StoreError(f"The index of {path} is damaged. Delete it, and build it again.")
        self._places = {
            field.name: _places_reader(index[field.name].chunk(0))
            for field in index.schema
            if _KIND in (field.metadata or {})
        }

        def reader(array: pa.Array, field: pa.Field) -> Column:
            if _KIND in (field.metadata or {}):
                return _ranged_reader(array, field.metadata[_KIND].decode(), content)
            return column_reader(array, field)

        super().__init__(path, index, reader)

    def ranges(self, row: int, names: Iterable[str]) -> Iterator[Sequence[int]]:
        """What `get` will ask of `content` for these fields."""
        for name in names:
            if name in self._places and (place := self._places[name](row))[2]:
                yield place


def _large_fields(table: pa.Table) -> list[str]:
    sizes = {
        field.name: sum(size for chunk in table[field.name].chunks for _, size, _ in _spans(chunk))
        for field in table.schema
        if field.name != "key" and not pa.types.is_primitive(field.type)
    }
    total = sum(sizes.values())
    room = max(total // SMALL_SHARE, min(total // 4, _SMALL_BYTES * len(table)))
    rising = sorted(sizes, key=sizes.__getitem__)
    taken = dict(zip(rising, accumulate(sizes[name] for name in rising), strict=True))
    return [name for name in sizes if taken[name] > room]


def _spans(array: pa.Array) -> Iterator[tuple[int, int, list[int]]]:
    """Each value's address in memory and size, and the lengths by which its bytes are read."""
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


def _places_reader(array: pa.Array) -> Callable[[int], Sequence[int]]:
    bounds, numbers = integers(array), integers(array.values)
    return lambda row: numbers[bounds[row] : bounds[row] + 4].tolist()


def _ranged_reader(array: pa.Array, kind: str, content: memoryview | Read) -> Column:
    bounds, numbers = integers(array), integers(array.values)
    dtype = None if kind in (TEXT, BYTES, _TEXTS) else np.dtype(kind)
    if dtype is not None and isinstance(content, memoryview):
        # In one call, which takes half the time. Arrays of a field have one rank, so one width.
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
