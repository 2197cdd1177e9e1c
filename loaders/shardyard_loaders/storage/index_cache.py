"""The node's cache of indexes and summaries of files that are read in place.

An entry's name is a hash of its file's path, size, inode and times. So a changed file has no entry,
and no entry is ever stale. Entries are written atomically, and may be deleted at any time.
"""

import fcntl
import json
import os
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_loaders.cache import in_parallel
from shardyard_loaders.workers.base import Inline, PendingResult, Workers
from shardyard_loaders.workers.processes import Processes, can_have_processes
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.errors.messages import one_line
from shardyard_store.hashing import hash_json
from shardyard_store.io.locate import cache_folder
from shardyard_store.io.processes import available_cpus

_FORMAT = 1
_MIN_BYTES_FOR_WORKERS = 32 << 20
"""With fewer bytes to index, starting processes takes longer than the indexing."""


class Stamp(NamedTuple):
    """A file's path with the metadata that changes whenever its content does."""

    path: str
    size: int
    modified: int
    changed: int
    """The inode's change time. Unlike `modified`, no tool can set it back."""
    inode: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        try:
            found = os.stat(path)
        except OSError as error:
            raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
        return cls(path, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


Summary = dict[str, Any]


class IndexCache:
    def __init__(self, *, remote: bool = False) -> None:
        """With `remote`, files are read in threads, and a failure to cache is not an error."""
        self._folder = cache_folder() / "indexes"
        self._remote = remote

    def path(self, stamps: Sequence[Stamp], suffix: str) -> Path:
        return self._folder / f"{hash_json([_FORMAT, stamps])[:40]}.{suffix}"

    def write(self, path: Path, data: bytes) -> None:
        draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
        try:
            with self._writing(), open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                os.replace(draft, path)
        finally:
            with suppress(OSError):
                draft.unlink()

    def summary(
        self,
        title: str,
        stamps: Sequence[Stamp],
        summarise: Callable[[Stamp], Summary],
        merge: Callable[[list[Summary]], Summary],
    ) -> Summary:
        """Summarise each file and merge the results. Once that is cached, no file is opened."""
        path = self.path(stamps, "json")
        if (known := _read(path)) is not None:
            return known
        with self._node_lock(path):
            if (known := _read(path)) is None:
                each = _in_threads if self._remote else _in_processes
                known = merge(each(title, stamps, summarise))
                with self.if_possible():
                    self.write(path, json.dumps(known).encode())
        return known

    def if_possible(self) -> AbstractContextManager[None]:
        """A block in which a failure to write the cache is ignored for remote files."""
        return suppress(StoreError) if self._remote else nullcontext()

    @contextmanager
    def _node_lock(self, path: Path) -> Iterator[None]:
        """Make the node's other ranks wait. Where locks are unsupported, they repeat the work."""
        with ExitStack() as stack:
            with self.if_possible(), self._writing():
                descriptor = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                with suppress(OSError):
                    fcntl.lockf(descriptor, fcntl.LOCK_EX)  # unlike flock, no child inherits it
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Create the cache's folder, and turn a failure to write into a clear error."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to the cache {self._folder}: {error.strerror}. "
                "Set SHARDYARD_CACHE to a folder that can be written and has free space."
            ) from error


@contextmanager
def unchanged(stamp: Stamp) -> Iterator[None]:
    """Raise an error after the block if the file no longer matches `stamp`."""
    # File times advance in ticks. Wait out the last write's tick, so that a new write shows.
    tick = 2.0 if stamp.changed % 10**9 == 0 else 0.02
    if 0 <= (age := time.time() - stamp.changed / 1e9) < tick:
        time.sleep(tick - age)
    yield
    if Stamp.of(stamp.path)[:3] != stamp[:3]:
        raise SourceError(
            f"{stamp.path} has changed since the dataset was opened. "
            "Wait until it is written, then open the dataset again."
        )


def _read(path: Path) -> Summary | None:
    with suppress(OSError, ValueError):
        summary: Summary = json.loads(path.read_bytes())
        return summary
    return None


def _in_threads(
    title: str, stamps: Sequence[Stamp], summarise: Callable[[Stamp], Summary]
) -> list[Summary]:
    large = sum(stamp.size for stamp in stamps) >= _MIN_BYTES_FOR_WORKERS
    progress, lock = _progress(title, len(stamps), announce=large), threading.Lock()
    next(progress)

    def job(stamp: Stamp) -> Summary:
        summary = summarise(stamp)
        with lock:
            next(progress, None)
        return summary

    return in_parallel(job, stamps)


def _in_processes(
    title: str, stamps: Sequence[Stamp], summarise: Callable[[Stamp], Summary]
) -> list[Summary]:
    def job(stamp: Stamp, buffers: object) -> Summary:
        return summarise(stamp)

    count = min(available_cpus(), len(stamps), 32)
    large = sum(stamp.size for stamp in stamps) >= _MIN_BYTES_FOR_WORKERS
    parallel = large and count > 1 and can_have_processes()
    workers: Workers = Processes(job, count) if parallel else Inline(job)
    waiting = iter(stamps)
    pending: deque[PendingResult] = deque()
    summaries = []
    try:
        for _ in _progress(title, len(stamps), announce=large):
            pending.extend(map(workers.submit, islice(waiting, 8 * count - len(pending))))
            summaries.append(pending.popleft().result())
    finally:
        workers.close()
    return summaries


def _progress(title: str, total: int, *, announce: bool) -> Iterator[None]:
    """Yield once for each file, and print progress as plain lines, which suit a job's log.

    Unless `announce` is set, nothing is printed for short work.
    """
    title = one_line(title)
    started = shown = time.monotonic()
    if announce:
        print(f"Indexing {title} once for this node: {total:,} files", file=sys.stderr)
    for done in range(1, total + 1):
        yield
        now = time.monotonic()
        if now - shown > 5 or (done == total and (announce or shown > started)):
            shown = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            print(f"Indexing {title}: {done:,} of {total:,} files, {left} left", file=sys.stderr)
