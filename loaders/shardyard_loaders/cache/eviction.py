"""How much the node's cache may hold, and what leaves it when it is full.

Under a full shuffle every sample is as likely to come next as any other, so replacing one with
another gains nothing; and evicting the least recently used would drop just those that this epoch
has yet to read. So a dataset in use keeps what it has. Room is made from those no longer in use.
"""

import errno
import fcntl
import hashlib
import os
import re
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter

from shardyard_store.errors import UsageError

KEY_LENGTH = 24
_DEFAULT_LIMIT = "50GB"
_SIZE = re.compile(r"\d+(\.\d+)? ?([KMGT]i?B|[KMGTB])?", re.IGNORECASE)
_ENTRY = re.compile(rf"([0-9a-f]{{{KEY_LENGTH}}})\.(ranges|whole|lease|[0-9a-f]+\.draft)")
_BLOCK = 4096
_LEDGER_WIDTH = 20
_MOST_LEFT_FREE = 2 << 30
_LOCK_SECONDS = 10.0
_SURVEY_SECONDS = 5.0
_RENEW_SECONDS = 30.0
_IDLE_SECONDS = 1800.0
"""A dataset that is open but has not been read for this long, as in a notebook, is not in use."""


def cache_limit() -> int:
    text = os.environ.get("SHARDYARD_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if not _SIZE.fullmatch(text):
        raise UsageError(
            f"$SHARDYARD_CACHE_LIMIT must be a size, such as 200GB, 1.5TiB or 0; not {text!r}."
        )
    return int(TypeAdapter(ByteSize).validate_python(text))


def key_of(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:KEY_LENGTH]


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


@contextmanager
def locked(path: str) -> Iterator[int | None]:
    """The file's descriptor, or None if its holder keeps it too long, as a stopped process would.

    Where the file system has no locks, this excludes nobody. No byte's rightness rests on it.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline, pause = time.monotonic() + _LOCK_SECONDS, 0.0002
        while (taken := _try_lock(descriptor, fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                break
            time.sleep(pause)
            pause = min(2 * pause, 0.01)
        yield None if taken is False else descriptor
    finally:
        with suppress(OSError):  # closing would not do, if another thread has forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """None where the file system has no locks."""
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


class Room:
    """One dataset's dealings with the cache's space, in one process.

    A ledger holds the sum of the files' sizes. It is raised before a file grows, so a kill leaves
    it too high, never too low; and it is counted anew before anything is evicted or refused.

    A lease lists the dataset's keys. It is in force while a process holds a lock on it.
    """

    def __init__(self, folder: Path, limit: int, keys: Collection[str]) -> None:
        self._folder = folder
        self._limit = limit
        self._keys = frozenset(keys)
        self._listing = "".join(sorted(self._keys))
        self._lease = f"{folder}/{key_of(self._listing)}.lease"
        self._held: list[int] = []
        self._renew_at = 0.0
        self._survey_at = {False: 0.0, True: 0.0}
        self._refused_until = 0.0
        weakref.finalize(self, _close, self._held)

    @property
    def worth_asking(self) -> bool:
        """False for a while after a refusal, so that a full cache costs next to nothing."""
        return time.monotonic() >= self._refused_until

    def renew(self) -> None:
        """Say that the dataset is in use."""
        if (now := time.monotonic()) < self._renew_at:
            return
        self._renew_at = now + _RENEW_SECONDS
        with suppress(OSError):
            if self._held and os.path.exists(self._lease):
                os.utime(self._lease)
                return
            with self.ledger() as ledger:
                size = 0 if os.path.exists(self._lease) else on_disk(len(self._listing))
                if ledger.take(size, urgent=True):
                    _close(self._held)
                    self._held.append(os.open(self._lease, os.O_RDWR | os.O_CREAT, 0o666))
                    _try_lock(self._held[0], fcntl.LOCK_SH)
                    os.pwrite(self._held[0], self._listing.encode(), 0)

    @contextmanager
    def ledger(self) -> Iterator["Ledger"]:
        """Files may be created or lengthened only inside this block, by what `take` has granted."""
        if not os.path.isdir(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        with locked(f"{self._folder}/ledger") as descriptor:
            if descriptor is None:
                raise OSError(errno.EBUSY, "another process keeps it locked")
            yield Ledger(self, descriptor)

    def spare(self, used: int) -> int:
        """The bytes that may be added. Checkpoints and logs need some of the disk too."""
        disk = os.statvfs(self._folder)
        if not disk.f_blocks:  # a file system that does not tell
            return self._limit - used
        left_free = min(disk.f_blocks * disk.f_frsize // 20, _MOST_LEFT_FREE)
        return min(self._limit - used, disk.f_bavail * disk.f_frsize - left_free)

    def make(self, size: int, *, urgent: bool) -> int | None:
        """Evict until `size` fits, if that can be. Gives the bytes in use, unless it is too soon.

        What is `urgent` may also displace the ranges of datasets that are in use.
        """
        if (started := time.monotonic()) < self._survey_at[urgent]:
            return None
        entries, used = self._survey()
        spare = self.spare(used)
        if spare < size:
            unused, ranges_in_use = self._evictable(entries)
            # More than is needed now, so that surveys are rare.
            steps = [(unused, size + self._limit // 20)]
            if urgent and size <= spare + sum(each.size for each in unused + ranges_in_use):
                steps.append((ranges_in_use, size))
            elif used > self._limit:  # the limit was lowered
                steps.append((ranges_in_use, 0))
            for victims, wanted in steps:
                for victim in victims:
                    if spare >= wanted:
                        break
                    with suppress(OSError):
                        os.unlink(self._folder / victim.name)
                        used, spare = used - victim.size, spare + victim.size
        if spare < size:
            now = time.monotonic()
            self._survey_at[urgent] = now + max(_SURVEY_SECONDS, 20 * (now - started))
            self._refused_until = self._survey_at[urgent]
        return used

    def _survey(self) -> tuple[list[_Entry], int]:
        """What may ever be evicted, and the bytes in use. Other files are never touched."""
        entries = []
        with os.scandir(self._folder) as found:
            for each in found:
                if match := _ENTRY.fullmatch(each.name):
                    with suppress(FileNotFoundError):
                        status = each.stat(follow_symlinks=False)
                        size = on_disk(status.st_size)
                        entries.append(_Entry(status.st_mtime, each.name, match[1], match[2], size))
        return entries, _BLOCK + sum(each.size for each in entries)

    def _evictable(self, entries: list[_Entry]) -> tuple[list[_Entry], list[_Entry]]:
        """What no dataset uses, the longest unused first; and the ranges that are in use."""
        in_use, last_used = set(self._keys), dict[str, float]()
        for lease in sorted(each for each in entries if each.kind == "lease"):
            with suppress(OSError, ValueError), open(self._folder / lease.name, "r+") as file:
                text = file.read()
                keys = [text[at : at + KEY_LENGTH] for at in range(0, len(text), KEY_LENGTH)]
                last_used |= dict.fromkeys(keys, lease.used)
                free = _try_lock(file.fileno(), fcntl.LOCK_EX)
                patience = _IDLE_SECONDS if free is False else 4 * _RENEW_SECONDS
                if not free and time.time() - lease.used < patience:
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
    def __init__(self, room: Room, descriptor: int) -> None:
        self._room = room
        self._descriptor = descriptor
        text = os.pread(descriptor, _LEDGER_WIDTH, 0)
        self._used = int(text) if len(text) == _LEDGER_WIDTH and text.isdigit() else None
        self._spare = -1 if self._used is None else room.spare(self._used)

    def take(self, size: int, *, urgent: bool = False) -> bool:
        """Book `size` more bytes, if there is room or room can be made."""
        if self._used is None or self._spare < size:
            if (used := self._room.make(size, urgent=urgent)) is None:
                return False
            self._used, self._spare = used, self._room.spare(used)
        if granted := size <= self._spare:
            self._used, self._spare = self._used + size, self._spare - size
        os.pwrite(self._descriptor, b"%0*d" % (_LEDGER_WIDTH, self._used), 0)
        return granted


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
