"""The base class of remote folders. Reads are retried, and never mix two versions of a file."""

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
from shardyard_store.io.retry import Budget, GaveUpError, TransientError, retry, store_timeout

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 24
_CHUNK_SIZE = 16 << 20
_FIRST_CONTACT_TIMEOUT = 10.0
_RATE_LIMIT_WINDOW = 300.0  # the Hugging Face Hub's

_reached: set[str] = set()
"""The locations whose server has responded at least once."""


class FileRange(NamedTuple):
    data: bytes
    file_size: int | None
    stamp: str
    """Text that changes when the file does. Empty if the server sends no ETag or date."""
    supports_ranges: bool = True
    """False if the server ignored the range and sent the file from its start."""
    redirected: bool = False


class Stat(NamedTuple):
    size: int
    stamp: str


class ReplacedError(StoreError):
    """A file was replaced after its stamp was read."""

    def __str__(self) -> str:
        return f"{self.args[0]} was replaced while it was being read. Start again."


class RemoteFolder(Folder):
    read_attempts = 3
    fix: str
    """Advice for the error message when the server cannot be reached."""

    @abstractmethod
    def _get(self, name: str, offset: int, size: int | None) -> FileRange:
        """Read once, to the end if `size` is None. Raises MissingError or TransientError."""

    def read(self, name: str) -> bytes | None:
        try:
            return self._read(name, 0, None).data
        except MissingError:
            return None

    def read_range(self, name: str, offset: int, size: int, stamp: str = "") -> bytes:
        """Given the `stamp` from `stat`, raise ReplacedError if the file has changed since."""
        if size <= 0:
            return b""
        part = self._read(name, offset, size)
        if stamp and part.stamp and part.stamp != stamp:
            raise ReplacedError(self.where(name))
        return part.data

    def chunks(self, name: str) -> Iterator[bytes]:
        part = first = self._read(name, 0, _CHUNK_SIZE)
        offset, size = 0, _CHUNK_SIZE
        while True:
            yield part.data
            offset += len(part.data)
            if len(part.data) < size or offset == part.file_size:
                return
            # Without ranges each read downloads all the bytes before it, so read larger chunks.
            size = _CHUNK_SIZE if part.supports_ranges else min(offset, 32 * _CHUNK_SIZE)
            part = self._read(name, offset, size)
            if part.stamp and part.stamp != first.stamp:
                raise ReplacedError(self.where(name))

    def table(self, name: str, sha256: str = "") -> pa.Table:
        for _ in range(self.read_attempts):
            data = self._read(name, 0, None).data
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
            part = self._read(name, 0, 1)
        except MissingError:
            return None
        size = sum(map(len, self.chunks(name))) if part.file_size is None else part.file_size
        return Stat(size, part.stamp)

    def size(self, name: str) -> int | None:
        found = self.stat(name)
        return found.size if found else None

    def scratch(self) -> AbstractContextManager[Path]:
        return work_folder(self).scratch()

    def sweep_scratch(self) -> None:
        work_folder(self).sweep_scratch()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        pending = list(items)
        if len(pending) < 2:
            return list(map(function, pending))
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

        # ThreadPool uses daemon threads, so Ctrl-C need not wait for a server that has stalled.
        with ThreadPool(min(_MAX_THREADS, len(pending))) as pool:
            return list(pool.imap(call, pending))

    def _read(self, name: str, offset: int, size: int | None) -> FileRange:
        return self._retry(lambda: self._get(name, offset, size))

    def _retry(self, attempt: Callable[[], R]) -> R:
        try:
            result = retry(attempt, self._budget_after)
        except GaveUpError as error:
            fix = getattr(error.__context__, "fix", "") or self.fix
            raise StoreError(
                f"Cannot reach {self.location}: {error} {fix} "
                "SHARDYARD_TIMEOUT sets how many seconds an outage may last."
            ) from None
        _reached.add(self.location)
        return result

    def _budget_after(self, failure: TransientError) -> Budget:
        if failure.answered:
            _reached.add(self.location)
        seconds = store_timeout()
        if self.location not in _reached:  # its URL is more likely misspelt than its server busy
            seconds = min(seconds, _FIRST_CONTACT_TIMEOUT)
        longest = max(seconds, _RATE_LIMIT_WINDOW)
        return Budget(attempts=3, seconds=seconds, first_pause=0.05, max_retry_after=longest)
