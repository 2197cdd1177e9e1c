"""The size limit of the node's cache, and eviction when it is full.

Under a full shuffle every sample is equally likely to come next, so replacing one with another
gains nothing. Evicting the least recently used would even drop exactly the samples that this epoch
has yet to read. So a dataset in use keeps what it has cached, and only datasets no longer in use
are evicted.
"""

import errno
import fcntl
import hashlib
import os
import re
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter

from shardyard_store.errors import ShardyardError, UsageError

KEY_LENGTH = 24
_DEFAULT_LIMIT = "50GB"
_SIZE = re.compile(r"\d+(\.\d+)? ?([KMGT]i?B|[KMGTB])?", re.IGNORECASE)
_ENTRY = re.compile(rf"([0-9a-f]{{{KEY_LENGTH}}})\.(ranges|whole|lease|[0-9a-f]+\.draft)")
_BLOCK = 4096
_LEDGER_WIDTH = 20
_MAX_RESERVED_BYTES = 2 << 30
_LOCK_SECONDS = 10.0
_RESCAN_SECONDS = 5.0
_RENEW_SECONDS = 30.0
_IDLE_SECONDS = 1800.0
"""An open dataset that has not been read for this long, as in a notebook, counts as unused."""


def cache_limit() -> int:
    text = os.environ.get("SHARDYARD_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if not _SIZE.fullmatch(text):
        raise UsageError(
            f"$SHARDYARD_CACHE_LIMIT must be a size, such as 200GB, 1.5TiB or 0; not {text!r}."
        )
    return int(TypeAdapter(ByteSize).validate_python(text))


def key_of(identity: str) -> str:
    """Return the key that names a remote file's entry in the cache."""
    return hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:KEY_LENGTH]


def disk_size(size: int) -> int:
    """Round a file's size up to whole disk blocks."""
    return -(-size // _BLOCK) * _BLOCK


@contextmanager
def locked(path: str) -> Iterator[int | None]:
    """Lock a file and yield its descriptor, or None on a timeout, as when its holder is stopped.

    On a file system without locks, this excludes nobody. That is safe: cached bytes are verified
    when they are read.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline, delay = time.monotonic() + _LOCK_SECONDS, 0.0002
        while (taken := _try_lock(descriptor, fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                break
            time.sleep(delay)
            delay = min(2 * delay, 0.01)
        yield None if taken is False else descriptor
    finally:
        with suppress(OSError):  # closing alone keeps the lock if another thread has forked
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """Try to lock without waiting. Return None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


class _Entry(NamedTuple):
    used: float
    name: str
    key: str
    kind: str
    size: int


class CacheSpace:
    """Reserves and frees cache space for one dataset, in one process.

    The ledger file holds the total size of the cache's files. It is increased before a file grows,
    so a kill leaves it too high, never too low. It is recounted before anything is evicted or
    refused.

    A lease file lists the dataset's keys. It protects them from eviction while a process holds a
    lock on it. Given a `name` for the lease, `keys` are slow to list, and the lease stays empty
    until the dataset first finds the cache full.
    """

    def __init__(self, folder: Path, limit: int, keys: Iterable[str], name: str = "") -> None:
        self._folder = folder
        self._limit = limit
        self._unlisted = keys if name else None
        self._keys = frozenset(() if name else keys)
        self._listing = "".join(sorted(self._keys))
        self._lease = f"{folder}/{key_of(name or self._listing)}.lease"
        self._lease_descriptors: list[int] = []
        self._renew_at = 0.0
        self._next_scan = {False: 0.0, True: 0.0}
        self._refused_until = 0.0
        weakref.finalize(self, _close, self._lease_descriptors)

    @property
    def may_have_space(self) -> bool:
        """Whether to try reserving. It is false for a while after a refusal, which saves time."""
        return time.monotonic() >= self._refused_until

    def renew_lease(self) -> None:
        """Mark the dataset as in use."""
        if (now := time.monotonic()) < self._renew_at:
            return
        self._renew_at = now + _RENEW_SECONDS
        with suppress(OSError):
            if self._lease_descriptors and os.path.exists(self._lease):
                os.utime(self._lease)
                return
            with self.ledger() as ledger:
                size = 0 if os.path.exists(self._lease) else disk_size(len(self._listing))
                if ledger.reserve(size, priority=True):
                    _close(self._lease_descriptors)
                    self._lease_descriptors.append(
                        os.open(self._lease, os.O_RDWR | os.O_CREAT, 0o666)
                    )
                    _try_lock(self._lease_descriptors[0], fcntl.LOCK_SH)
                    os.pwrite(self._lease_descriptors[0], self._listing.encode(), 0)

    @contextmanager
    def ledger(self) -> Iterator["Ledger"]:
        """Lock the ledger. Create or extend files only in this block, by what `reserve` grants."""
        if not os.path.isdir(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        with locked(f"{self._folder}/ledger") as descriptor:
            if descriptor is None:
                raise OSError(errno.EBUSY, "another process keeps it locked")
            yield Ledger(self, descriptor)

    def available(self, used: int) -> int:
        """Return how many bytes may be added, leaving some disk for checkpoints and logs."""
        disk = os.statvfs(self._folder)
        if not disk.f_blocks:  # the file system does not report its size
            return self._limit - used
        reserved = min(disk.f_blocks * disk.f_frsize // 20, _MAX_RESERVED_BYTES)
        return min(self._limit - used, disk.f_bavail * disk.f_frsize - reserved)

    def evict(self, size: int, *, priority: bool) -> int | None:
        """Evict until `size` more bytes fit, if possible, and return the bytes in use.

        Return None, and do nothing, if a recent attempt failed. With `priority`, the ranges of
        datasets in use may be evicted too.
        """
        if (started := time.monotonic()) < self._next_scan[priority]:
            return None
        entries, used = self._scan()
        if self.available(used) < size and any(e.kind != "lease" for e in entries) and self._list():
            entries, used = self._scan()
        available = self.available(used)
        if available < size:
            unused, ranges_in_use = self._evictable(entries)
            # Evict more than is needed now, so that scans are rare.
            steps = [(unused, size + self._limit // 20)]
            if priority and size <= available + sum(each.size for each in unused + ranges_in_use):
                steps.append((ranges_in_use, size))
            elif used > self._limit:  # the limit was lowered
                steps.append((ranges_in_use, 0))
            for victims, wanted in steps:
                for victim in victims:
                    if available >= wanted:
                        break
                    with suppress(OSError):
                        os.unlink(self._folder / victim.name)
                        used, available = used - victim.size, available + victim.size
        if available < size:
            now = time.monotonic()
            self._next_scan[priority] = now + max(_RESCAN_SECONDS, 20 * (now - started))
            self._refused_until = self._next_scan[priority]
        return used

    def _list(self) -> bool:
        """Learn the keys of a named lease, and fill it. Return whether that was still to do."""
        if self._unlisted is None:
            return False
        text = ""
        with suppress(OSError, ValueError):
            text = Path(self._lease).read_text()  # another process may have filled it
        with suppress(ShardyardError):
            self._keys = frozenset(_keys_in(text) or self._unlisted)
            self._unlisted, self._listing = None, "".join(sorted(self._keys))
            if self._lease_descriptors and not text:
                os.pwrite(self._lease_descriptors[0], self._listing.encode(), 0)
        return True

    def _scan(self) -> tuple[list[_Entry], int]:
        """List the cache's own files and their total size. Other files are never touched."""
        entries = []
        with os.scandir(self._folder) as found:
            for each in found:
                if match := _ENTRY.fullmatch(each.name):
                    with suppress(FileNotFoundError):
                        status = each.stat(follow_symlinks=False)
                        size = disk_size(status.st_size)
                        entries.append(_Entry(status.st_mtime, each.name, match[1], match[2], size))
        return entries, _BLOCK + sum(each.size for each in entries)

    def _evictable(self, entries: list[_Entry]) -> tuple[list[_Entry], list[_Entry]]:
        """Return the entries that no dataset uses, oldest first, and the range files in use."""
        in_use, last_used = set(self._keys), dict[str, float]()
        for lease in sorted(each for each in entries if each.kind == "lease"):
            with suppress(OSError, ValueError), open(self._folder / lease.name, "r+") as file:
                keys = _keys_in(file.read())
                last_used |= dict.fromkeys(keys, lease.used)
                free = _try_lock(file.fileno(), fcntl.LOCK_EX)
                timeout = _IDLE_SECONDS if free is False else 4 * _RENEW_SECONDS
                if not free and time.time() - lease.used < timeout:
                    in_use.update([lease.key, *keys])
        abandoned = time.time() - _IDLE_SECONDS
        unused = [
            each
            for each in entries
            if each.key not in in_use or (each.kind.endswith("draft") and each.used < abandoned)
        ]
        unused.sort(
            key=lambda each: (max(each.used, last_used.get(each.key, 0)), each.kind != "ranges")
        )
        ranges = [each for each in entries if each.key in in_use and each.kind == "ranges"]
        return unused, sorted(ranges, key=lambda each: (each.key not in self._keys, each.size))


class Ledger:
    """The locked ledger file, which holds the total size of the cache."""

    def __init__(self, space: CacheSpace, descriptor: int) -> None:
        self._space = space
        self._descriptor = descriptor
        text = os.pread(descriptor, _LEDGER_WIDTH, 0)
        self._used = int(text) if len(text) == _LEDGER_WIDTH and text.isdigit() else None
        self._available = -1 if self._used is None else space.available(self._used)

    def reserve(self, size: int, *, priority: bool = False) -> bool:
        """Reserve `size` more bytes, evicting if needed. Return whether they fit."""
        if self._used is None or self._available < size:
            if (used := self._space.evict(size, priority=priority)) is None:
                return False
            self._used, self._available = used, self._space.available(used)
        if granted := size <= self._available:
            self._used, self._available = self._used + size, self._available - size
        os.pwrite(self._descriptor, b"%0*d" % (_LEDGER_WIDTH, self._used), 0)
        return granted


def _keys_in(listing: str) -> list[str]:
    return [listing[at : at + KEY_LENGTH] for at in range(0, len(listing), KEY_LENGTH)]


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
