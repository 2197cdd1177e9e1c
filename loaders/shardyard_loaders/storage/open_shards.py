"""Finding a sample's shard, and keeping shards open within one budget for the whole process."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from shardyard_loaders.cache import in_parallel
from shardyard_store.releases.index_pages import PAGE_ROWS

T = TypeVar("T")

# Linux allows a process 65,530 mappings, and a shard takes one or two.
_MAX_OPEN = 16_384
_MAX_HELD_BYTES = 512 << 20
_LOCKS = 1024
_LOCK_TIMEOUT = 5

_Key = int | tuple[int, int]
"""A shard's number, or that and the number of a page of its index."""
_NO_BATCH: Any = (lambda: None, {})


class Opened(NamedTuple, Generic[T]):
    """An open shard, or one page of it."""

    reader: T
    held: int = 0
    """The bytes of the process's own memory that it holds. A mapping holds none."""
    is_page: bool = False


class _Budget:
    """Closes the shards that were opened first.

    Under a shuffle no choice is better, and this one adds nothing to the read of an open shard.
    """

    def __init__(self) -> None:
        self._entries: deque[tuple[weakref.ref[Sharded[Any]], _Key, int]] = deque()
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._held = sum(held for *_, held in self._entries)
        self.batch = threading.local()

    def admit(self, owner: "Sharded[T]", key: _Key, opened: Opened[T]) -> None:
        with self._lock:
            if key in owner._open_shards:
                return
            entries = self._entries
            self._held += opened.held
            while entries and (len(entries) >= _MAX_OPEN or self._held > _MAX_HELD_BYTES):
                reference, old, held = entries.popleft()
                self._held -= held
                if (other := reference()) is not None:
                    other._open_shards.pop(old, None)
            entries.append((weakref.ref(owner), key, opened.held))
            owner._open_shards[key] = opened.reader


_budget = _Budget()
os.register_at_fork(after_in_child=_budget.after_fork)


class Sharded(ABC, Generic[T]):
    """Rows in shards, which each process opens on first use.

    Args:
        starts: Each shard's first index, and at the end the number of rows.
    """

    remote = False
    paged = False
    """Whether to ask `_open` for single pages, because the indexes are too large to hold."""

    def __init__(self, starts: Sequence[int]) -> None:
        self._starts = starts
        self._open_shards: dict[_Key, T] = {}
        self._open_locks: dict[tuple[int, int], threading.Lock] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_shards": {}, "_open_locks": {}}

    @property
    def starts(self) -> Sequence[int]:
        return self._starts

    def open_all(self, indices: Iterable[int]) -> None:
        """Open these rows' remote shards in parallel, since each must fetch its index.

        The calling thread keeps them until its next call, even if they exceed the budget.
        """
        if self.remote:
            _budget.batch.kept = weakref.ref(self), self._open_many(indices)

    @abstractmethod
    def _open(self, shard: int, page: int | None) -> Opened[T]:
        """Open a shard. If a page is asked for, it is enough to open that."""

    def _position(self, index: int) -> tuple[int, int]:
        """Return the number of a row's shard and its place there, without opening the shard."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _locate(self, index: int) -> tuple[T, int]:
        """Return a row's open shard or page, and its place in that."""
        number = bisect_right(self._starts, index) - 1
        row = index - self._starts[number]
        if (reader := self._open_shards.get(number)) is not None:
            return reader, row
        key = self._key(number, row)
        owner, batch = getattr(_budget.batch, "kept", _NO_BATCH)
        found, reader = batch[key] if owner() is self and key in batch else self._get(key)
        return reader, row % PAGE_ROWS if isinstance(found, tuple) else row

    def _locate_all(self, indices: Sequence[int]) -> list[tuple[T, int]]:
        if not self.remote:
            return list(map(self._locate, indices))
        opened, located = self._open_many(indices), []
        for number, row in map(self._position, indices):
            found, reader = opened[self._key(number, row)]
            located.append((reader, row % PAGE_ROWS if isinstance(found, tuple) else row))
        return located

    def _key(self, number: int, row: int) -> _Key:
        return (number, int(row) // PAGE_ROWS) if self.paged else number

    def _open_many(self, indices: Iterable[int]) -> dict[_Key, tuple[_Key, T]]:
        keys = {self._key(*self._position(index)) for index in indices}
        opened = {key: found for key in keys if (found := self._peek(key))}
        missing = list(keys - opened.keys())
        return opened | dict(zip(missing, in_parallel(self._get_with_lock, missing), strict=True))

    def _peek(self, key: _Key) -> tuple[_Key, T] | None:
        """Return what is open of a shard or page, with its own key. A whole shard serves a page."""
        for each in (key, key[0]) if isinstance(key, tuple) else (key,):
            if (reader := self._open_shards.get(each)) is not None:
                return each, reader
        return None

    def _get(self, key: _Key) -> tuple[_Key, T]:
        if found := self._peek(key):
            return found
        number, page = key if isinstance(key, tuple) else (key, None)
        opened = self._open(number, page)
        _budget.admit(self, key := key if opened.is_page else number, opened)
        return key, opened.reader

    def _get_with_lock(self, key: _Key) -> tuple[_Key, T]:
        number = key[0] if isinstance(key, tuple) else key
        # Each process has its own locks, because a fork would copy a lock that is held.
        lock = self._open_locks.setdefault((os.getpid(), number % _LOCKS), threading.Lock())
        acquired = lock.acquire(timeout=_LOCK_TIMEOUT)
        try:
            return self._get(key)
        finally:
            if acquired:
                lock.release()
