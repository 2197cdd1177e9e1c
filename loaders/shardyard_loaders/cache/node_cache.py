"""The node's cache of remote bytes: one file for each remote file, however many samples it has.

`KEY.whole` is a complete copy of a small file. `KEY.ranges` starts with a table that has one slot
for each range of the remote file. Cached ranges are appended after the table, and each one's slot
records where.

Nothing is synced to disk, because everything is verified against its checksum when it is read. A
kill, a crash, a race on NFS or a deleted file only costs another request.
"""

import errno
import hashlib
import logging
import os
import struct
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from shardyard_loaders.cache.eviction import CacheSpace, disk_size, key_of, locked
from shardyard_store.releases.shards import StoredFile

log = logging.getLogger("shardyard")
Bytes = bytes | memoryview

_SLOT = struct.Struct("<QII")  # position, size, CRC-32
_MAX_RANGE_BYTES = (1 << 31) - _SLOT.size * 256  # the most that Linux reads or writes at once
_PAUSE_SECONDS = 30.0
_MAX_OPEN_FILES = 32
_warned: set[Path] = set()


class FetchedRun(NamedTuple):
    """The downloaded bytes of consecutive ranges of one remote file."""

    key: str
    slots: int
    """How many ranges the file has."""
    first: int
    contents: Sequence[Bytes]
    checksums: Sequence[int]


class Cache:
    """One dataset's access to the node's cache. It never raises an error of the cache's disk."""

    def __init__(self, folder: Path, limit: int, keys: Iterable[str], name: str = "") -> None:
        self._folder = folder
        self._arguments = (folder, limit, keys, name)
        self._space = CacheSpace(folder, limit, keys, name)
        self._paused_until = 0.0
        self._verified: dict[str, tuple[int, int]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Cache, self._arguments

    def contains(
        self, key: str, first: int, wanted: Sequence[tuple[int, int | None]]
    ) -> list[bool]:
        """Check the slots of consecutive ranges against their sizes and checksums.

        This reads no content, so `read` may still find a range damaged.
        """
        self._space.renew_lease()
        table = b""
        try:
            descriptor = os.open(f"{self._folder}/{key}.ranges", os.O_RDONLY)
            try:
                table = os.pread(descriptor, len(wanted) * _SLOT.size, first * _SLOT.size)
            finally:
                os.close(descriptor)
        except OSError:
            pass
        if len(table) < len(wanted) * _SLOT.size:
            return [False] * len(wanted)
        slots = zip(_SLOT.iter_unpack(table), wanted, strict=True)
        return [
            at > 0 and size == own_size and checksum in (own, None)
            for (at, own_size, own), (size, checksum) in slots
        ]

    def read(self, key: str, number: int, size: int, checksum: int | None) -> bytes | None:
        """Return a range's bytes, or None if they are missing or damaged."""
        self._space.renew_lease()
        try:
            descriptor = os.open(f"{self._folder}/{key}.ranges", os.O_RDONLY)
            try:
                at, _, own = _SLOT.unpack(os.pread(descriptor, _SLOT.size, number * _SLOT.size))
                data = os.pread(descriptor, size, at) if at else b""
            finally:
                os.close(descriptor)
        except (OSError, OverflowError, struct.error):
            return None
        valid = len(data) == size and zlib.crc32(data) == (own if checksum is None else checksum)
        return data if valid else None

    def add(self, runs: Sequence[FetchedRun]) -> None:
        """Add as many of the ranges as there is space for."""
        by_file: defaultdict[str, list[FetchedRun]] = defaultdict(list)
        for run in runs:
            if sum(map(len, run.contents)) <= _MAX_RANGE_BYTES:
                by_file[run.key].append(run)
        files = list(by_file.values())
        for at in range(0, len(files), _MAX_OPEN_FILES):
            if self._space.may_have_space and time.monotonic() >= self._paused_until:
                with self._tolerate_disk_errors():
                    self._append(files[at : at + _MAX_OPEN_FILES])

    def whole(self, expected: StoredFile) -> pa.Buffer | None:
        """Return a cached small file, memory-mapped so that the node's processes share it."""
        self._space.renew_lease()
        path = f"{self._folder}/{key_of(expected.sha256)}.whole"
        with suppress(OSError), pa.memory_map(path) as file:
            status = os.fstat(file.fileno())
            state, buffer = (status.st_ino, status.st_ctime_ns), file.read_buffer()
            if self._verified.get(path) == state or _sha256(buffer) == expected.sha256:
                self._verified[path] = state
                return buffer
        return None

    def add_whole(self, expected: StoredFile, data: bytes) -> None:
        if time.monotonic() < self._paused_until:
            return
        stem = f"{self._folder}/{key_of(expected.sha256)}"
        temporary = f"{stem}.{uuid.uuid4().hex}.draft"
        with self._tolerate_disk_errors(), ExitStack() as stack:
            stack.callback(_remove, temporary)
            with self._space.ledger() as ledger:
                # No sample of a shard can be found without its index, so indexes have priority.
                if not ledger.reserve(disk_size(len(data)), priority=True):
                    return
                file = stack.enter_context(open(temporary, "xb"))
                file.truncate(len(data))
            file.write(data)
            file.close()
            os.replace(temporary, f"{stem}.whole")

    @contextmanager
    def download_lock(self, expected: StoredFile) -> Iterator[None]:
        """Make the node's other processes wait briefly, while this one downloads a small file."""
        path = f"{self._folder}/{key_of(expected.sha256)}.turn"
        with ExitStack() as stack:
            with suppress(OSError):
                os.makedirs(self._folder, exist_ok=True)  # another thread may still be creating it
                stack.enter_context(locked(path))
                stack.callback(_remove, path)
            yield

    def _append(self, files: Sequence[Sequence[FetchedRun]]) -> None:
        with ExitStack() as stack:
            reserved = []
            with self._space.ledger() as ledger:
                for runs in files:
                    path = f"{self._folder}/{runs[0].key}.ranges"
                    length = _length(path)
                    start = max(length, runs[0].slots * _SLOT.size)
                    end = start + sum(len(data) for each in runs for data in each.contents)
                    # If this file itself was just evicted, it would grow by more than was reserved.
                    if (
                        ledger.reserve(disk_size(end) - disk_size(length))
                        and _length(path) == length
                    ):
                        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                        stack.callback(os.close, descriptor)
                        os.ftruncate(descriptor, end)
                        reserved.append((descriptor, start, runs))
            for descriptor, at, runs in reserved:
                for run in runs:
                    write_all(descriptor, run.contents, at)
                    slots = []
                    for data, checksum in zip(run.contents, run.checksums, strict=True):
                        slots.append(_SLOT.pack(at, len(data), checksum))
                        at += len(data)
                    os.pwrite(descriptor, b"".join(slots), run.first * _SLOT.size)

    @contextmanager
    def _tolerate_disk_errors(self) -> Iterator[None]:
        """On a disk error, warn once and stop writing to the cache for a while."""
        try:
            yield
        except OSError as error:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            if self._folder not in _warned:
                _warned.add(self._folder)
                log.warning(
                    "Cannot write to the cache %s: %s. Training continues, but fetches the same "
                    "bytes again. Set SHARDYARD_CACHE to a writable folder with free space.",
                    self._folder,
                    error.strerror,
                )


def write_all(descriptor: int, parts: Sequence[Bytes], position: int) -> None:
    """Write `parts` one after another at `position`, continuing after short writes."""
    max_parts = 1024  # IOV_MAX
    for first in range(0, len(parts), max_parts):
        chunk = parts[first : first + max_parts]
        written, size = os.pwritev(descriptor, chunk, position), sum(map(len, chunk))
        rest = memoryview(b"".join(chunk) if written < size else b"")[written:]
        position += size
        while rest:
            if not (written := os.pwrite(descriptor, rest, position - len(rest))):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            rest = rest[written:]


def _sha256(buffer: pa.Buffer) -> str:
    return hashlib.sha256(buffer).hexdigest()


def _length(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
