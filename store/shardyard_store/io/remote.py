"""What all folders behind a URL share: reads that are tried again, and never spliced."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.folder import Folder
from shardyard_store.io.local import work_folder
from shardyard_store.io.retry import retry

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 24
_PIECE = 16 << 20


class Piece(NamedTuple):
    data: bytes
    size: int | None
    """Of the whole file."""
    stamp: str
    """It changes when the file does. It is empty if the server gives none."""
    ranged: bool = True
    """False from a server that sends whole files only."""


class Stat(NamedTuple):
    size: int
    stamp: str


class ReplacedError(StoreError):
    """A file is no longer the one whose stamp was taken."""

    def __str__(self) -> str:
        return f"{self.args[0]} was replaced while it was being read. Start again."


class RemoteFolder(Folder):
    fetches = 3
    cure: str
    """What to check when it cannot be reached."""

    @abstractmethod
    def _get(self, name: str, offset: int, size: int | None) -> Piece:
        """One try, to the file's end if `size` is None. Raises MissingError or TryAgain."""

    def read(self, name: str) -> bytes | None:
        try:
            return self._piece(name, 0, None).data
        except MissingError:
            return None

    def read_range(self, name: str, offset: int, size: int, stamp: str = "") -> bytes:
        """With the `stamp` from `stat`, a file that has been replaced raises ReplacedError."""
        if size <= 0:
            return b""
        piece = self._piece(name, offset, size)
        if stamp and piece.stamp and piece.stamp != stamp:
            raise ReplacedError(self.where(name))
        return piece.data

    def chunks(self, name: str) -> Iterator[bytes]:
        piece = first = self._piece(name, 0, _PIECE)
        offset, size = 0, _PIECE
        while True:
            yield piece.data
            offset += len(piece.data)
            if len(piece.data) < size or offset == piece.size:
                return
            # Without ranges each piece costs all the bytes before it, so fewer are better.
            size = _PIECE if piece.ranged else min(offset, 32 * _PIECE)
            piece = self._piece(name, offset, size)
            if piece.stamp and piece.stamp != first.stamp:
                raise ReplacedError(self.where(name))

    def table(self, name: str, sha256: str = "") -> pa.Table:
        for _ in range(self.fetches):
            data = self._piece(name, 0, None).data
            if sha256 and hash_bytes(data) != sha256:
                continue
            try:
                return pa.ipc.open_file(data).read_all()
            except (OSError, pa.ArrowException):
                continue
        raise StoreError(
            f"{self.where(name)} is damaged. Run `shardyard verify`, then `shardyard build`."
        )

    def stat(self, name: str) -> Stat | None:
        try:
            piece = self._piece(name, 0, 1)
        except MissingError:
            return None
        size = sum(map(len, self.chunks(name))) if piece.size is None else piece.size
        return Stat(size, piece.stamp)

    def size(self, name: str) -> int | None:
        found = self.stat(name)
        return found.size if found else None

    def scratch(self) -> AbstractContextManager[Path]:
        return work_folder(self).scratch()

    def sweep_scratch(self) -> None:
        work_folder(self).sweep_scratch()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        waiting = list(items)
        if len(waiting) < 2:
            return list(map(function, waiting))
        failures: list[BaseException] = []

        def call(item: T) -> R:
            # An unreachable store would otherwise cost one timeout for each item.
            if failures:
                raise failures[0]
            try:
                return function(item)
            except Exception as error:
                failures.append(error)
                raise

        # Its threads are daemons, so Ctrl-C need not wait for a server that has stalled.
        with ThreadPool(min(_AT_ONCE, len(waiting))) as pool:
            return list(pool.imap(call, waiting))

    def _piece(self, name: str, offset: int, size: int | None) -> Piece:
        return self._persist(lambda: self._get(name, offset, size))

    def _persist(self, attempt: Callable[[], R]) -> R:
        return retry(attempt, self.location, self.cure)
