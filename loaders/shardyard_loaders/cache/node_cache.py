"""The node's copies of remote bytes: one file for each remote file, however many samples it has.

`KEY.whole` is a small file as it is. `KEY.ranges` begins with a slot for each of the remote file's
ranges, which says where in it that range's bytes have been appended, if they have.

Nothing here is trusted, so nothing is synced: whatever is read is first compared with its
checksum. A kill, a crash, a race on NFS or a deleted file costs a request, and no more.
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
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from shardyard_loaders.cache.eviction import Room, key_of, locked, on_disk
from shardyard_store.releases.shards import StoredFile

log = logging.getLogger("shardyard")
Bytes = bytes | memoryview

_SLOT = struct.Struct("<QII")  # position, size, CRC-32
_LARGEST_RANGE = (1 << 31) - _SLOT.size * 256  # what Linux reads or writes at once
_PAUSE_SECONDS = 30.0
_MOST_FILES_OPEN = 32
_warned: set[Path] = set()


class Stretch(NamedTuple):
    """Ranges of one remote file, with consecutive numbers."""

    key: str
    slots: int
    """How many ranges the file has."""
    first: int
    contents: Sequence[Bytes]
    checksums: Sequence[int]


class Cache:
    """The cache as one dataset sees it. No failure of its disk is ever raised."""

    def __init__(self, folder: Path, limit: int, keys: Collection[str]) -> None:
        self._folder = folder
        self._arguments = (folder, limit, keys)
        self._room = Room(folder, limit, keys)
        self._paused_until = 0.0
        self._verified: dict[str, tuple[int, int]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Cache, self._arguments

    def holds(self, key: str, first: int, wanted: Sequence[tuple[int, int | None]]) -> list[bool]:
        """For the sizes and checksums of consecutive ranges, whether each seems to be here."""
        self._room.renew()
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
        self._room.renew()
        try:
            descriptor = os.open(f"{self._folder}/{key}.ranges", os.O_RDONLY)
            try:
                at, _, own = _SLOT.unpack(os.pread(descriptor, _SLOT.size, number * _SLOT.size))
                data = os.pread(descriptor, size, at) if at else b""
            finally:
                os.close(descriptor)
        except (OSError, OverflowError, struct.error):
            return None
        right = len(data) == size and zlib.crc32(data) == (own if checksum is None else checksum)
        return data if right else None

    def keep(self, stretches: Sequence[Stretch]) -> None:
        """Add ranges, as far as there is room."""
        by_file: defaultdict[str, list[Stretch]] = defaultdict(list)
        for stretch in stretches:
            if sum(map(len, stretch.contents)) <= _LARGEST_RANGE:
                by_file[stretch.key].append(stretch)
        files = list(by_file.values())
        for at in range(0, len(files), _MOST_FILES_OPEN):
            if self._room.worth_asking and time.monotonic() >= self._paused_until:
                with self._excused():
                    self._append(files[at : at + _MOST_FILES_OPEN])

    def whole(self, expected: StoredFile) -> pa.Buffer | None:
        """A small file, mapped, so that the node's processes share its memory."""
        self._room.renew()
        path = f"{self._folder}/{key_of(expected.sha256)}.whole"
        with suppress(OSError), pa.memory_map(path) as file:
            status = os.fstat(file.fileno())
            state, buffer = (status.st_ino, status.st_ctime_ns), file.read_buffer()
            if self._verified.get(path) == state or _sha256(buffer) == expected.sha256:
                self._verified[path] = state
                return buffer
        return None

    def keep_whole(self, expected: StoredFile, data: bytes) -> None:
        if time.monotonic() < self._paused_until:
            return
        stem = f"{self._folder}/{key_of(expected.sha256)}"
        draft = f"{stem}.{uuid.uuid4().hex}.draft"
        with self._excused(), ExitStack() as stack:
            stack.callback(_remove, draft)
            with self._room.ledger() as ledger:
                # Without its index no sample of a shard can be found, so that comes first.
                if not ledger.take(on_disk(len(data)), urgent=True):
                    return
                file = stack.enter_context(open(draft, "xb"))
                file.truncate(len(data))
            file.write(data)
            file.close()
            os.replace(draft, f"{stem}.whole")

    @contextmanager
    def turn(self, expected: StoredFile) -> Iterator[None]:
        """Have the node's other processes wait a little, while this one fetches a small file."""
        path = f"{self._folder}/{key_of(expected.sha256)}.turn"
        with ExitStack() as stack:
            with suppress(OSError):
                os.makedirs(self._folder, exist_ok=True)  # another thread may only be about to
                stack.enter_context(locked(path))
                stack.callback(_remove, path)
            yield

    def _append(self, files: Sequence[Sequence[Stretch]]) -> None:
        with ExitStack() as stack:
            placed = []
            with self._room.ledger() as ledger:
                for stretches in files:
                    path = f"{self._folder}/{stretches[0].key}.ranges"
                    length = _length(path)
                    start = max(length, stretches[0].slots * _SLOT.size)
                    end = start + sum(len(data) for each in stretches for data in each.contents)
                    # If making room evicted this very file, more than was booked would be added.
                    if ledger.take(on_disk(end) - on_disk(length)) and _length(path) == length:
                        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                        stack.callback(os.close, descriptor)
                        os.ftruncate(descriptor, end)
                        placed.append((descriptor, start, stretches))
            for descriptor, at, stretches in placed:
                for stretch in stretches:
                    write_all(descriptor, stretch.contents, at)
                    slots = []
                    for data, checksum in zip(stretch.contents, stretch.checksums, strict=True):
                        slots.append(_SLOT.pack(at, len(data), checksum))
                        at += len(data)
                    os.pwrite(descriptor, b"".join(slots), stretch.first * _SLOT.size)

    @contextmanager
    def _excused(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            if self._folder not in _warned:
                _warned.add(self._folder)
                log.warning(
                    "Cannot write to the cache %s: %s. Training goes on, but fetches the same "
                    "bytes again. Set SHARDYARD_CACHE to a writable folder that has room.",
                    self._folder,
                    error.strerror,
                )


def write_all(descriptor: int, parts: Sequence[Bytes], position: int) -> None:
    most = 1024  # IOV_MAX
    for first in range(0, len(parts), most):
        some = parts[first : first + most]
        written, size = os.pwritev(descriptor, some, position), sum(map(len, some))
        rest = memoryview(b"".join(some) if written < size else b"")[written:]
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
