"""A hash partition that spills to disk, for grouping and joining more rows than memory holds."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardyard_store.errors import StoreError

Scratch = Callable[[], AbstractContextManager[Path]]
"""Provides an empty local folder, and removes it afterwards."""

_MIN_MEMORY = 1 << 23
_WRITE_SIZE = 1 << 17
"""The least that a spill adds to each file, on average."""


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """The `Scratch` of a command that may have no write access to the store."""
    try:
        with TemporaryDirectory(prefix="shardyard-") as folder:
            yield Path(folder)
    except OSError as error:
        raise StoreError(
            f"Cannot use the temporary folder {gettempdir()}: {error.strerror or error}. "
            "Free some space there, or set TMPDIR to another folder."
        ) from error


class Partitions:
    """Takes tables of one schema, and gives their rows back so that equal values are together.

    Rows keep their order within a partition. Two instances of one `size` in one process divide
    values alike, so their partitions can be joined in pairs. A partition has 8 MB up to a `size`
    of 500 MB, and grows with the square root from there: 115 MB at 100 GB.
    """

    def __init__(self, schema: pa.Schema, by: str, size: int, scratch: Scratch) -> None:
        """`by` names a column of text or bytes. `size` estimates the bytes of all rows."""
        self._schema, self._by, self._scratch = schema, by, scratch
        self._memory = max(_MIN_MEMORY, math.isqrt(size * _WRITE_SIZE))
        self._count = 1 + size // self._memory
        self._stack = ExitStack()
        self._start_buffer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)  # `scratch` explains a full disk

    def add(self, table: pa.Table) -> None:
        """Copy rows in, so that a file that they are mapped from can be closed."""
        self._writer.write_table(table)
        if self._count > 1 and self._buffer.tell() >= self._memory:
            self._spill()

    def __iter__(self) -> Iterator[pa.Table]:
        """Yield each partition, even an empty one. This can be done once."""
        if self._count == 1:
            yield self._take_buffer()
            return
        self._spill()
        for number in range(self._count):
            yield self._read(self._file(number))

    @cached_property
    def _folder(self) -> Path:
        return self._stack.enter_context(self._scratch())

    def _file(self, number: int) -> Path:
        return self._folder / f"partition-{number}"

    def _start_buffer(self) -> None:
        self._buffer = pa.BufferOutputStream()
        self._writer = pa.ipc.new_stream(self._buffer, self._schema)

    def _take_buffer(self) -> pa.Table:
        self._writer.close()
        table = pa.ipc.open_stream(self._buffer.getvalue()).read_all()
        self._start_buffer()
        return table

    def _spill(self) -> None:
        """Append an Arrow stream to each file. None stays open, as there may be thousands."""
        table = self._take_buffer()
        values = table[self._by].to_numpy()
        numbers = np.fromiter(map(hash, values), np.int64, len(values)) % self._count
        del values
        table = table.take(np.argsort(numbers, kind="stable"))
        start = 0
        for number, count in enumerate(np.bincount(numbers, minlength=self._count).tolist()):
            with (
                open(self._file(number), "ab") as file,
                pa.ipc.new_stream(file, self._schema) as writer,
            ):
                writer.write_table(table.slice(start, count))
            start += count

    def _read(self, path: Path) -> pa.Table:
        tables = []
        with pa.memory_map(str(path)) as file:
            while file.tell() < file.size():
                tables.append(pa.ipc.open_stream(file).read_all())
        path.unlink()
        return pa.concat_tables(tables)
