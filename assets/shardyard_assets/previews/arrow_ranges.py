"""Read some rows of an Arrow file by byte range, without fetching the whole file.

Arrow is given the file's real metadata, and zeroed memory in place of its data. The addresses of
the arrays that Arrow builds then show which bytes of the file to fetch. Arrow never reads the
values in that memory, so a damaged file cannot crash it.
"""

import io
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.io.folder import Folder

_PAGE_BYTES = 16 << 10
_TRAILER_BYTES = 10
_METADATA_BYTES = 64 << 10
"""Bytes fetched from the start of each Arrow message: the metadata of about 4,000 buffers."""


class RowsTooLargeError(StoreError):
    """A read would exceed the preview's byte budget."""


def read_exactly(folder: Folder, name: str, offset: int, size: int) -> bytes:
    if len(data := folder.read_range(name, offset, size)) != size:
        raise StoreError(f"{folder.where(name)} is truncated. Run `shardyard verify`.")
    return data


class ArrowRanges:
    """One record batch of an Arrow file, of which at most `budget` bytes are read.

    `fraction` picks the batch by how far through the file it is; 0 is the first.
    `row_at_fraction` is the row of that batch at the same point. `span` is the range of
    fractions that pick this batch.
    """

    def __init__(
        self, folder: Folder, name: str, size: int | None, budget: int, fraction: Fraction | int = 0
    ) -> None:
        if size is None:
            raise MissingError(folder.where(name))
        self._where = folder.where(name)
        self._file = _SparseFile(folder, name, size, budget)
        with self._reporting_damage():
            reader = pa.ipc.open_file(self._file)
            batch_index, rest = divmod(fraction * reader.num_record_batches, 1)
            self._batch = reader.get_batch(batch_index)
        count = reader.num_record_batches
        self.span = Fraction(batch_index, count), Fraction(batch_index + 1, count)
        self.row_at_fraction = int(rest * len(self._batch))
        self.schema: pa.Schema = self._batch.schema

    def __len__(self) -> int:
        return len(self._batch)

    def column(self, name: str, start: int, stop: int) -> Any:
        """Read rows of a column: numbers as a NumPy array, others as a list, structs as dicts."""
        with self._reporting_damage():
            return self._values(self._batch[name], start, min(stop, len(self)))

    def offset_of(self, name: str) -> int:
        """The byte offset in the file of a numeric column's first value."""
        return self._file.offset_of(self._batch[name].buffers()[1])

    def _values(self, array: pa.Array, start: int, stop: int) -> Any:
        if not 0 <= start <= stop <= len(array):
            raise ValueError("an offset is out of range")
        values = self._values_ignoring_nulls(array, start, stop) if start < stop else []
        if not array.null_count or start == stop:
            return values
        valid = self._bits(array.buffers()[0], start, stop)
        return [value if ok else None for value, ok in zip(values, valid, strict=True)]

    def _values_ignoring_nulls(self, array: pa.Array, start: int, stop: int) -> Any:
        kind, types = array.type, pa.types
        if types.is_dictionary(kind):
            codes = (int(code or 0) for code in self._values(array.indices, start, stop))
            return [self._values(array.dictionary, code, code + 1)[0] for code in codes]
        if types.is_struct(kind):
            names = [field.name for field in kind]
            columns = [self._values(array.field(name), start, stop) for name in names]
            return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        if types.is_fixed_size_list(kind):
            bounds = [kind.list_size * row for row in range(start, stop + 1)]
            return _split(self._values(array.values, bounds[0], bounds[-1]), bounds)
        if types.is_boolean(kind):
            return self._bits(array.buffers()[1], start, stop)
        if types.is_integer(kind) or types.is_floating(kind):
            code = "f" if types.is_floating(kind) else str(kind)[0]
            return self._numbers(array.buffers()[1], f"{code}{kind.byte_width}", start, stop)
        name = str(kind).removeprefix("large_").partition("<")[0]
        if name not in ("list", "string", "binary"):
            return [f"({kind})"] * (stop - start)
        width = "i8" if str(kind).startswith("large_") else "i4"
        bounds = self._numbers(array.buffers()[1], width, start, stop + 1).tolist()
        if name == "list":
            return _split(self._values(array.values, bounds[0], bounds[-1]), bounds)
        pieces = _split(self._file.fetch(array.buffers()[2], bounds[0], bounds[-1]), bounds)
        return pieces if name == "binary" else [each.decode(errors="replace") for each in pieces]

    def _numbers(self, buffer: pa.Buffer, dtype: str, start: int, stop: int) -> Any:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self._file.fetch(buffer, start * width, stop * width), dtype)

    def _bits(self, buffer: pa.Buffer, start: int, stop: int) -> Any:
        packed = self._numbers(buffer, "u1", start // 8, -(-stop // 8))
        return np.unpackbits(packed, bitorder="little")[start % 8 :][: stop - start].view(bool)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, pa.ArrowException) as error:
            raise StoreError(
                f"{self._where} is damaged ({error}). Run `shardyard verify`."
            ) from error


def _split(values: Any, bounds: Sequence[int]) -> list[Any]:
    return [values[low - bounds[0] : high - bounds[0]] for low, high in pairwise(bounds)]


class _SparseFile(io.RawIOBase):
    """A file whose large reads return real bytes only at the start, where the metadata is."""

    def __init__(self, folder: Folder, name: str, size: int, budget: int) -> None:
        self._folder, self._name, self._size, self._budget = folder, name, size, budget
        self._position = 0
        self._pages: dict[int, bytes] = {}
        self._regions: list[tuple[pa.Buffer, int]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start, size = self._position, min(size, self._size - self._position)
        if size <= 0:
            return b""
        # The footer is all metadata, and a small batch is cheaper to fetch in one request.
        whole = start + size >= self._size - _TRAILER_BYTES or size <= min(
            self._budget // 8, 1 << 20
        )
        head = self._bytes(start, start + (size if whole else min(size, _METADATA_BYTES)))
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # untouched pages cost nothing
        memory.write(head)
        self._regions.append((pa.py_buffer(memory), start))
        self._position += size
        return self._regions[-1][0]

    def offset_of(self, buffer: pa.Buffer) -> int:
        for region, offset in self._regions:
            if 0 <= (inside := int(buffer.address - region.address)) <= region.size - buffer.size:
                return offset + inside
        raise ValueError("it is compressed")

    def fetch(self, buffer: pa.Buffer | None, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        if buffer is None or not 0 <= start < stop <= buffer.size:
            raise ValueError("an offset is out of range")
        offset = self.offset_of(buffer)
        return self._bytes(offset + start, offset + stop)

    def _bytes(self, start: int, stop: int) -> bytes:
        if stop - start > self._budget + len(self._pages) * _PAGE_BYTES:
            raise self._too_large()
        pages = range(start // _PAGE_BYTES, -(-stop // _PAGE_BYTES))
        if missing := [page for page in pages if page not in self._pages]:
            low, high = missing[0] * _PAGE_BYTES, min(self._size, (missing[-1] + 1) * _PAGE_BYTES)
            if self._size <= 2 * _METADATA_BYTES:
                low, high = 0, self._size
            if high - low > self._budget:
                raise self._too_large()
            self._budget -= high - low
            data = read_exactly(self._folder, self._name, low, high - low)
            for offset in range(0, len(data), _PAGE_BYTES):
                self._pages[(low + offset) // _PAGE_BYTES] = data[offset : offset + _PAGE_BYTES]
        return b"".join(self._pages[page] for page in pages)[start % _PAGE_BYTES :][: stop - start]

    def _too_large(self) -> RowsTooLargeError:
        return RowsTooLargeError(f"{self._folder.where(self._name)} has rows too large to preview.")
