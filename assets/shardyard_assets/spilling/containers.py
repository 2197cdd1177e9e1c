"""Lists and dicts that move to a temporary file as they grow, so that listing needs little memory.

They hold pickles, since an input may carry any object. Their files have no name, so no other
process reads them and a killed one leaves nothing behind. A value that is read is a copy.
"""

import heapq
import os
import pickle
import sqlite3
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import (
    Callable,
    Container,
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from itertools import chain, islice, pairwise, repeat
from operator import attrgetter
from typing import IO, Any, TypeVar, overload

from shardyard_store.errors import StoreError

T = TypeVar("T")

_IN_MEMORY = 16_384
"""The most rows that a list or dict holds in memory, and that are sorted at once."""
_CHUNK = 256
_MERGED_RUNS = 128


class _Rows(Sequence[T]):
    """What a `SpillList` and its slices share. Each is pickled as a plain list."""

    def _range(self) -> tuple["SpillList[T]", range]:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._range()[1])

    def __iter__(self) -> Iterator[T]:
        whole, rows = self._range()
        return chain.from_iterable(whole._chunks(rows.start, rows.stop))

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        whole, rows = self._range()
        if not isinstance(index, slice):
            return next(whole._chunks(rows[index], rows[index] + 1))[0]
        if not whole._file:
            return whole._tail[index]
        rows = rows[index]
        return _Slice(whole, rows) if rows.step == 1 else [whole[each] for each in rows]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | _Rows):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class SpillList(_Rows[T]):
    """A list that can only grow. A slice of it reads nothing until it is used."""

    def __init__(self, rows: Iterable[T] = (), *, large_rows: bool = False) -> None:
        """With `large_rows`, they are written and read one at a time."""
        self._chunk, self._limit = (1, 8) if large_rows else (_CHUNK, _IN_MEMORY)
        self._tail: list[T] = []
        self._file: IO[bytes] | None = None
        self._offsets = array("q", [0])
        self.extend(rows)

    def append(self, row: T) -> None:
        self._tail.append(row)
        if len(self._tail) >= self._limit:
            self._spill()

    def extend(self, rows: Iterable[T]) -> None:
        for batch in batches(rows, self._chunk):
            self._tail += batch
            if len(self._tail) >= self._limit:
                self._spill()

    def add(self, rows: Iterable[T]) -> Sequence[T]:
        """Append `rows`, and return the slice that holds them."""
        start = len(self)
        self.extend(rows)
        return self[start:]

    def _range(self) -> tuple["SpillList[T]", range]:
        return self, range((len(self._offsets) - 1) * self._chunk + len(self._tail))

    def _spill(self) -> None:
        full = len(self._tail) // self._chunk * self._chunk
        with temporary_space():
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._limit = self._chunk
            for start in range(0, full, self._chunk):
                data = memoryview(_encode(self._tail[start : start + self._chunk]))
                self._offsets.append(self._offsets[-1] + len(data))
                while data:
                    data = data[self._file.write(data) :]
        del self._tail[:full]

    def _chunks(self, start: int, stop: int, field: str = "") -> Iterator[list[T]]:
        while start < stop:
            number, first = divmod(start, self._chunk)
            if self._file and number + 1 < len(self._offsets):
                offset, end = self._offsets[number : number + 2]
                rows = _decode(os.pread(self._file.fileno(), end - offset, offset), field)
                rows = rows[first : first + stop - start]
            else:
                spilled = (len(self._offsets) - 1) * self._chunk
                rows = _picked(self._tail[start - spilled : stop - spilled], field)
            yield rows
            start += len(rows)


class _Slice(_Rows[T]):
    def __init__(self, whole: SpillList[T], rows: range) -> None:
        self._whole, self._rows = whole, rows

    def _range(self) -> tuple[SpillList[T], range]:
        return self._whole, self._rows


class SpillDict(Mapping[str, T]):
    """A dict with text for keys, from which nothing is removed. It keeps their order."""

    def __init__(self, pairs: Iterable[tuple[str, T]] = ()) -> None:
        self._small: dict[str, T] = {}
        self._database: sqlite3.Connection | None = None
        self.update(pairs)

    def update(self, pairs: Iterable[tuple[str, T]]) -> None:
        for batch in batches(pairs, _CHUNK):
            self._small.update(batch)
            self._spill()

    def __setitem__(self, key: str, value: T) -> None:
        self._small[key] = value
        self._spill()

    def __getitem__(self, key: str) -> T:
        if self._database:
            query = "SELECT value FROM pairs WHERE key = ?"
            for (value,) in self._database.execute(query, (_as_blob(key),)):
                return pickle.loads(value)  # type: ignore[no-any-return]
        return self._small[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._pairs())

    def __len__(self) -> int:
        if not self._database:
            return len(self._small)
        return int(self._database.execute("SELECT max(rowid) FROM pairs").fetchone()[0])

    def items(self) -> ItemsView[str, T]:
        return _Items(self)

    def _pairs(self) -> Iterator[tuple[str, T]]:
        if not self._database:
            return iter(self._small.items())
        rows = self._database.execute("SELECT key, value FROM pairs ORDER BY rowid")
        return ((key.decode(errors="surrogatepass"), pickle.loads(value)) for key, value in rows)

    def _spill(self) -> None:
        if not self._database and len(self._small) < _IN_MEMORY:
            return
        with temporary_space():
            self._database = self._database or temporary_database(
                self, "CREATE TABLE pairs (key UNIQUE, value)"
            )
            self._database.executemany(
                "INSERT INTO pairs VALUES (?1, ?2) ON CONFLICT (key) DO UPDATE SET value = ?2",
                [(_as_blob(key), pickle.dumps(value, 5)) for key, value in self._small.items()],
            )
        self._small = {}


class _Items(ItemsView[str, T]):
    """Reads all pairs with one query, where `Mapping` would make one for each."""

    _mapping: SpillDict[T]

    def __iter__(self) -> Iterator[tuple[str, T]]:
        return self._mapping._pairs()


def _encode(rows: Sequence[Any]) -> bytes:
    """Pickle named tuples by column. That is faster, and `column` can skip the others."""
    if hasattr(kind := type(rows[0]), "_fields") and set(map(type, rows)) == {kind}:
        return pickle.dumps((kind, list(map(_encode, zip(*rows, strict=True)))))
    return pickle.dumps((None, list(rows)))


def _decode(data: bytes, field: str = "") -> list[Any]:
    kind, content = pickle.loads(data)
    if kind is None:
        return _picked(content, field)
    if field:
        return _decode(content[kind._fields.index(field)])
    return list(map(tuple.__new__, repeat(kind), zip(*map(_decode, content), strict=True)))


def _picked(rows: list[Any], field: str) -> list[Any]:
    return list(map(attrgetter(field), rows)) if field else rows


def column(rows: Iterable[Any], field: str) -> Iterator[Any]:
    """One field of each named tuple. From disk, this is much faster than reading them whole."""
    if not isinstance(rows, _Rows):
        return map(attrgetter(field), rows)
    whole, wanted = rows._range()
    return chain.from_iterable(whole._chunks(wanted.start, wanted.stop, field))


def is_spilled(rows: Sequence[Any]) -> bool:
    return isinstance(rows, _Rows) and rows._range()[0]._file is not None


def spill_sorted(rows: Iterable[T], key: Callable[[T], Any] | None = None) -> Sequence[T]:
    """Like `sorted`, by merging sorted runs. Rows that are in memory already stay there."""
    order: Any = key
    if isinstance(rows, Sequence) and not is_spilled(rows):
        return sorted(rows, key=order)
    whole: SpillList[T] = SpillList()
    runs = [whole.add(sorted(run, key=order)) for run in batches(rows, _IN_MEMORY)]
    value: Any = key or (lambda row: row)
    if all(value(first[-1]) <= value(second[0]) for first, second in pairwise(runs)):
        return whole
    while len(runs) > 1:
        whole = SpillList()
        runs = [whole.add(heapq.merge(*each, key=order)) for each in batches(runs, _MERGED_RUNS)]
    return whole


def repeated(values: Iterable[str]) -> Container[str]:
    """The values that occur more than once. It is false if there are none."""
    pairs = pairwise(spill_sorted(values))
    return SpillDict((first, None) for first, second in pairs if first == second) or ()


def distinct(values: Sequence[str]) -> Sequence[str]:
    """The values in their order, each only where it first occurs."""
    if not (twice := repeated(values)):
        return values
    seen: SpillDict[None] = SpillDict()
    kept: SpillList[str] = SpillList()
    for value in values:
        if value in twice:
            if value in seen:
                continue
            seen[value] = None
        kept.append(value)
    return kept


def by_first_cell(rows: Iterable[Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Group rows by their first cell, which is removed, and which must have few values."""
    groups: defaultdict[str, SpillList[Any]] = defaultdict(SpillList)
    for first, *others in rows:
        groups[first].append(others)
    return dict(groups)


def batches(rows: Iterable[T], size: int) -> Iterator[list[T]]:
    pending = iter(rows)
    while batch := list(islice(pending, size)):
        yield batch


def temporary_database(owner: object, schema: str) -> sqlite3.Connection:
    """A SQLite database that spills to a nameless file, and is closed with its `owner`."""
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    weakref.finalize(owner, database.close)
    database.executescript(f"PRAGMA journal_mode = OFF; {schema}; BEGIN")
    return database


def _as_blob(text: str) -> bytes:
    """Text for SQLite, which refuses the surrogates that stand for a file name's stray bytes."""
    return text.encode(errors="surrogatepass")


@contextmanager
def temporary_space() -> Iterator[None]:
    """Explain a failure to write a temporary file."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise StoreError(
            f"Cannot write the listing of the source to a temporary file: {error}. "
            "Set TMPDIR to a folder with free space."
        ) from error
