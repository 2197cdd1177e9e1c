"""Reading byte ranges from many local files, with few open descriptors and checks for changes.

Files are read, not mapped: a mapped file that shrinks, or whose NFS handle goes stale, kills its
reader with SIGBUS.
"""

import errno
import os
import resource
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from shardyard_store.errors import ShardyardError, SourceError, StoreError
from shardyard_store.io.network_disk import looking_again

_open_files: "deque[weakref.ref[DataFile]]" = deque()


class _Descriptor:
    """A file descriptor that closes with its last reference, so no thread reads a reused number."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


class DataFile:
    """A file that must keep its size and, if one is given, its modification time.

    `release` is the REF of the release that holds or indexes it, if any does.
    """

    def __init__(
        self, path: str, size: int, *, modified: int | None = None, release: str | None = None
    ) -> None:
        self.path = path
        self._size = size
        self._modified = modified
        self._release = release
        self._descriptor: _Descriptor | None = None

    def read(self, offset: int, size: int) -> bytes:
        was_open = self._descriptor
        try:
            descriptor = was_open or self._open()
            data = os.pread(descriptor.number, size, offset)
            while len(data) < size:  # Linux reads at most 2 GiB at once
                more = os.pread(descriptor.number, size - len(data), offset + len(data))
                if not more:
                    raise self.changed()
                data += more
            if self._modified is not None:
                self._require_unchanged(os.fstat(descriptor.number))
        except OSError as error:
            self._close_if_stale(error, was_open)
            return self.read(offset, size)
        return data

    def read_into(self, offset: int, buffers: Sequence[Any]) -> int:
        """Fill the buffers one after another, and return the number of bytes read."""
        was_open = self._descriptor
        try:
            descriptor = was_open or self._open()
            count = os.preadv(descriptor.number, buffers, offset)
            if self._modified is not None:
                self._require_unchanged(os.fstat(descriptor.number))
        except OSError as error:
            self._close_if_stale(error, was_open)
            return self.read_into(offset, buffers)
        return count

    def check(self) -> None:
        """Raise an error if the file is missing or has changed."""
        try:
            self._require_unchanged(looking_again(os.stat, self.path))
        except OSError as error:
            raise self._unreadable_error(error) from error

    def changed(self, detail: str = "") -> ShardyardError:
        """Return the error for a changed file. `detail` is appended to its first clause."""
        if self._release is None:
            return SourceError(
                f"{self.path} has changed since the dataset was opened. "
                "Open the dataset again, which indexes it anew."
            )
        return StoreError(
            f"{self.path} has changed, or was damaged, since {self._release} was built{detail}. "
            "Put the file back as it was, or run `shardyard build` again."
        )

    def _require_unchanged(self, found: os.stat_result) -> None:
        if found.st_size != self._size:
            raise self.changed(f": it has {found.st_size:,} bytes, not {self._size:,}")
        if self._modified is not None and found.st_mtime_ns != self._modified:
            raise self.changed()

    def _open(self) -> _Descriptor:
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        while len(_open_files) >= max(8, min(soft_limit // 4, 512)):
            if oldest := _open_files.popleft()():
                oldest._descriptor = None
        descriptor = _Descriptor(looking_again(lambda path: os.open(path, os.O_RDONLY), self.path))
        self._require_unchanged(os.fstat(descriptor.number))
        self._descriptor = descriptor
        _open_files.append(weakref.ref(self))
        return descriptor

    def _close_if_stale(self, error: OSError, was_open: _Descriptor | None) -> None:
        """On NFS an open file is lost when another node replaces it. Any other error is raised."""
        if error.errno != errno.ESTALE or not was_open:
            raise self._unreadable_error(error) from error
        self._descriptor = None

    def _unreadable_error(self, error: OSError) -> ShardyardError:
        problem = f"Cannot read {self.path}: {error.strerror}."
        if self._release is None:
            return SourceError(f"{problem} Check that it is still there, and may be read.")
        return StoreError(
            f"{problem} It is part of {self._release}, which may have been collected or deleted. "
            "Run `shardyard build`, or pin a version that is still there."
        )
