"""Reading byte ranges of remote files through the cache, verified against their checksums."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import pyarrow as pa

from shardyard_loaders.cache.eviction import cache_limit, key_of
from shardyard_loaders.cache.node_cache import Bytes, Cache, FetchedRun
from shardyard_loaders.cache.pool import in_parallel
from shardyard_loaders.cache.prefetched import Address, Prefetched
from shardyard_store.errors import MissingError, ShardyardError, SourceError, StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.cloud import CloudFolder
from shardyard_store.io.http_ranges import PendingRange
from shardyard_store.io.locate import cache_folder
from shardyard_store.releases.shards import StoredFile

_ATTEMPTS = 5
_MAX_GAP_BYTES = 64 << 10
_MAX_REQUEST_BYTES = 8 << 20
_MAX_SHORT_BYTES = 1 << 20

_prefetched: ContextVar[Prefetched | None] = ContextVar("prefetched", default=None)


class RangeReader(Protocol):
    """The part of `Folder` that is needed here."""

    def where(self, name: str) -> str: ...

    def read_range(self, name: str, offset: int, size: int) -> bytes: ...


class Range(NamedTuple):
    """A span of a remote file that is fetched and cached as a unit, such as one tar member."""

    file: "CachedFile"
    number: int
    """A file's ranges are numbered from 0, in the order of their offsets."""
    offset: int
    size: int
    checksum: int | None
    """The CRC-32 of its bytes. Tars that are read in place have none."""

    @property
    def address(self) -> Address:
        return self.file.key, self.number


class _Keys:
    def __init__(self, identities: Iterable[str]) -> None:
        self._identities = identities

    def __iter__(self) -> Iterator[str]:
        return map(key_of, self._identities)


class CachedFiles:
    """The remote files of one dataset. They are not evicted while the dataset is in use.

    Args:
        identities: For each file, a string that changes whenever its bytes do, such as its hash.
        release: The REF of the release that holds or indexes them, if any does.
        name: Set if `identities` are slow to list, to a string that changes whenever they do.
    """

    def __init__(self, identities: Iterable[str], release: str | None, name: str = "") -> None:
        self._release = release
        keys = _Keys(identities) if name else list(map(key_of, identities))
        self.cache = Cache(cache_folder() / "remote", cache_limit(), keys, name)

    def open(self, folder: RangeReader, name: str, identity: str, count: int) -> "CachedFile":
        """Open a file that has `count` ranges."""
        return CachedFile(self, folder, name, key_of(identity), count)

    def whole(self, folder: RangeReader, name: str, expected: StoredFile) -> pa.Buffer:
        """Read all of a small file, such as an index."""
        if (cached := self.cache.whole(expected)) is not None:
            return cached
        with self.cache.download_lock(expected):
            if (cached := self.cache.whole(expected)) is not None:
                return cached
            data = self.request(
                folder, name, 0, expected.size, lambda data: hash_bytes(data) == expected.sha256
            )
            self.cache.add_whole(expected, data)
        return self.cache.whole(expected) or pa.py_buffer(data)

    def table(self, folder: RangeReader, name: str, expected: StoredFile) -> pa.Table:
        return pa.ipc.open_file(self.whole(folder, name, expected)).read_all()

    def request(
        self,
        folder: RangeReader,
        name: str,
        offset: int,
        size: int,
        is_valid: Callable[[bytes], bool],
    ) -> bytes:
        """Download bytes, retrying while they are invalid. `folder` retries failed requests."""
        for _ in range(_ATTEMPTS):
            try:
                data = folder.read_range(name, offset, size) if size else b""
            except MissingError:
                raise self._missing_error(folder.where(name)) from None
            if len(data) == size and is_valid(data):
                return data
        problem = "wrong" if len(data) == size else "missing"
        found = f"bytes from {offset:,} on were {problem} in {_ATTEMPTS} replies"
        if self._release is None:
            raise SourceError(
                f"{folder.where(name)} has changed since the dataset was opened: {found}. "
                "Open the dataset again, which indexes it anew."
            )
        raise StoreError(
            f"{folder.where(name)} has changed, or was damaged, since {self._release} was built: "
            f"{found}. Put the file back as it was, or run `shardyard build` again."
        )

    def _missing_error(self, where: str) -> ShardyardError:
        if self._release is None:
            return SourceError(f"{where} is gone. Put it back, or open the dataset again.")
        return StoreError(
            f"{where} is gone. It is part of {self._release}, which may have been collected or "
            "deleted. Run `shardyard build`, or pin a version that is still there."
        )


class CachedFile:
    """One remote file, read range by range."""

    def __init__(
        self, files: CachedFiles, folder: RangeReader, name: str, key: str, count: int
    ) -> None:
        self.path = folder.where(name)
        self.key = key
        self.cache = files.cache
        self._files = files
        self._folder = folder
        self._name = name
        self._count = count

    def read(self, number: int, offset: int, size: int, checksum: int | None) -> bytes:
        """Read a range from the batch's prefetched bytes, else the cache, else the network."""
        prefetched = _prefetched.get()
        if prefetched is not None and (data := prefetched.get((self.key, number))) is not None:
            return data
        if (data := self.cache.read(self.key, number, size, checksum)) is not None:
            return data
        fetched = self.fetch([Range(self, number, offset, size, checksum)])
        self.cache.add([fetched])
        return bytes(fetched.contents[0])

    def fetch(self, run: Sequence[Range]) -> FetchedRun:
        """Download consecutive ranges in one request."""
        found: list[FetchedRun | None] = [None]

        def is_valid(data: bytes) -> bool:
            found[0] = self.checked(run, data)
            return found[0] is not None

        self._files.request(self._folder, self._name, *_span(run), is_valid)
        assert found[0]
        return found[0]

    def start(self, run: Sequence[Range]) -> PendingRange | None:
        """Request a short run if that needs no waiting. Its reply must go through `checked`."""
        offset, size = _span(run)
        if isinstance(self._folder, CloudFolder) and 0 < size <= _MAX_SHORT_BYTES:
            return self._folder.start_range(self._name, offset, size)
        return None

    def checked(self, run: Sequence[Range], data: bytes) -> FetchedRun | None:
        """Split a run's bytes into its ranges. None if any is damaged."""
        view, (start, size) = memoryview(data), _span(run)
        contents = [view[each.offset - start :][: each.size] for each in run]
        checksums = list(map(zlib.crc32, contents))
        pairs = zip(run, checksums, strict=True)
        if len(data) != size or any(each.checksum not in (own, None) for each, own in pairs):
            return None
        return FetchedRun(self.key, self._count, run[0].number, contents, checksums)


def _span(run: Sequence[Range]) -> tuple[int, int]:
    return run[0].offset, run[-1].offset + run[-1].size - run[0].offset


def runs_of(ranges: Iterable[Range]) -> list[list[Range]]:
    """Deduplicate ranges, and group them into runs that one request each can fetch."""
    runs: list[list[Range]] = []
    last = None
    for _, each in sorted({each.address: each for each in ranges}.items()):
        if (
            last is not None
            and (last.file.key, last.number + 1) == each.address
            and 0 <= each.offset - last.offset - last.size <= _MAX_GAP_BYTES
            and each.offset + each.size - runs[-1][0].offset <= _MAX_REQUEST_BYTES
        ):
            runs[-1].append(each)
        else:
            runs.append([each])
        last = each
    return runs


def not_cached(runs: Iterable[Sequence[Range]]) -> list[Range]:
    missing = []
    for run in runs:
        file, wanted = run[0].file, [(each.size, each.checksum) for each in run]
        cached = file.cache.contains(file.key, run[0].number, wanted)
        missing += [each for each, is_cached in zip(run, cached, strict=True) if not is_cached]
    return missing


def fetch_now(ranges: Iterable[Range]) -> Prefetched:
    """Fetch the uncached ranges in parallel, for a read that has no read-ahead."""
    runs = runs_of(not_cached(runs_of(ranges)))
    results = in_parallel(lambda run: run[0].file.fetch(run), runs)
    contents: dict[Address, Bytes] = {}
    for run, fetched in zip(runs, results, strict=True):
        run[0].file.cache.add([fetched])
        contents.update(zip((each.address for each in run), fetched.contents, strict=True))
    return Prefetched(contents)


@contextmanager
def use_prefetched(prefetched: Prefetched | None) -> Iterator[None]:
    """Make this thread's reads look in `prefetched` first."""
    token = _prefetched.set(prefetched)
    try:
        yield
    finally:
        _prefetched.reset(token)


def has_prefetched() -> bool:
    return _prefetched.get() is not None
