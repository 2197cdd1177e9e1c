"""Reading remote files, and never other bytes than the release's."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import pyarrow as pa

from shardyard_loaders.cache.eviction import cache_limit, key_of
from shardyard_loaders.cache.node_cache import Bytes, Cache, Stretch
from shardyard_loaders.cache.pool import in_parallel
from shardyard_loaders.cache.prefetched import Address, Prefetched
from shardyard_store.errors import MissingError, ShardyardError, SourceError, StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.locate import cache_folder
from shardyard_store.releases.shards import StoredFile

_ATTEMPTS = 5
_WIDEST_GAP = 64 << 10
_LARGEST_REQUEST = 8 << 20

_at_hand: ContextVar[Prefetched | None] = ContextVar("at_hand", default=None)


class RangeReader(Protocol):
    """The part of `Folder` that is needed here."""

    def where(self, name: str) -> str: ...

    def read_range(self, name: str, offset: int, size: int) -> bytes: ...


class Range(NamedTuple):
    file: "CachedFile"
    number: int
    """A file's ranges are numbered from 0, in the order of their offsets."""
    offset: int
    size: int
    checksum: int | None
    """Its CRC-32. Tars that are read in place have none."""

    @property
    def address(self) -> Address:
        return self.file.key, self.number


class CachedFiles:
    """The remote files of one dataset. While it is in use, the cache keeps what it has of them.

    Args:
        identities: For each file, a string that changes whenever its bytes do: its SHA-256.
        release: The REF of the release that holds or indexes them, if any does.
    """

    def __init__(self, identities: Iterable[str], release: str | None) -> None:
        self._release = release
        self.cache = Cache(cache_folder() / "remote", cache_limit(), list(map(key_of, identities)))

    def open(self, folder: RangeReader, name: str, identity: str, count: int) -> "CachedFile":
        """A file of `count` ranges."""
        return CachedFile(self, folder, name, key_of(identity), count)

    def whole(self, folder: RangeReader, name: str, expected: StoredFile) -> pa.Buffer:
        """A small file, such as an index."""
        if (kept := self.cache.whole(expected)) is not None:
            return kept
        with self.cache.turn(expected):
            if (kept := self.cache.whole(expected)) is not None:
                return kept
            data = self.request(
                folder, name, 0, expected.size, lambda data: hash_bytes(data) == expected.sha256
            )
            self.cache.keep_whole(expected, data)
        return self.cache.whole(expected) or pa.py_buffer(data)

    def table(self, folder: RangeReader, name: str, expected: StoredFile) -> pa.Table:
        return pa.ipc.open_file(self.whole(folder, name, expected)).read_all()

    def request(
        self, folder: RangeReader, name: str, offset: int, size: int, right: Callable[[bytes], bool]
    ) -> bytes:
        """The folder repeats a request that fails. One that gives wrong bytes is repeated here."""
        for _ in range(_ATTEMPTS):
            try:
                data = folder.read_range(name, offset, size) if size else b""
            except MissingError:
                raise self._gone(folder.where(name)) from None
            if len(data) == size and right(data):
                return data
        fault = "wrong" if len(data) == size else "missing"
        found = f"bytes from {offset:,} on were {fault} in {_ATTEMPTS} replies"
        if self._release is None:
            raise SourceError(
                f"{folder.where(name)} has changed since the dataset was opened: {found}. "
                "Open the dataset again, which indexes it anew."
            )
        raise StoreError(
            f"{folder.where(name)} has changed, or was damaged, since {self._release} was built: "
            f"{found}. Put the file back as it was, or run `shardyard build` again."
        )

    def _gone(self, where: str) -> ShardyardError:
        if self._release is None:
            return SourceError(f"{where} is gone. Put it back, or open the dataset again.")
        return StoreError(
            f"{where} is gone. It is part of {self._release}, which may have been collected or "
            "deleted. Run `shardyard build`, or pin a version that is still there."
        )


class CachedFile:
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
        """From what was fetched ahead for this batch, else from the cache, else by a request."""
        parcel = _at_hand.get()
        if parcel is not None and (data := parcel.get((self.key, number))) is not None:
            return data
        if (data := self.cache.read(self.key, number, size, checksum)) is not None:
            return data
        stretch = self.fetch([Range(self, number, offset, size, checksum)])
        self.cache.keep([stretch])
        return bytes(stretch.contents[0])

    def fetch(self, run: Sequence[Range]) -> Stretch:
        """Consecutive ranges, in one request."""
        start = run[0].offset
        contents: list[Bytes] = []
        checksums: list[int] = []

        def right(data: bytes) -> bool:
            view = memoryview(data)
            contents[:] = [view[each.offset - start :][: each.size] for each in run]
            checksums[:] = map(zlib.crc32, contents)
            pairs = zip(run, checksums, strict=True)
            return all(each.checksum in (found, None) for each, found in pairs)

        size = run[-1].offset + run[-1].size - start
        self._files.request(self._folder, self._name, start, size, right)
        return Stretch(self.key, self._count, run[0].number, contents, checksums)


def runs_of(ranges: Iterable[Range]) -> list[list[Range]]:
    """The ranges, each once, joined into what one request can fetch."""
    runs: list[list[Range]] = []
    last = None
    for _, each in sorted({each.address: each for each in ranges}.items()):
        if (
            last is not None
            and (last.file.key, last.number + 1) == each.address
            and 0 <= each.offset - last.offset - last.size <= _WIDEST_GAP
            and each.offset + each.size - runs[-1][0].offset <= _LARGEST_REQUEST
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
        held = file.cache.holds(file.key, run[0].number, wanted)
        missing += [each for each, here in zip(run, held, strict=True) if not here]
    return missing


def fetch_now(ranges: Iterable[Range]) -> Prefetched:
    """All at once, for a reader that nothing runs ahead of."""
    runs = runs_of(not_cached(runs_of(ranges)))
    stretches = in_parallel(lambda run: run[0].file.fetch(run), runs)
    contents: dict[Address, Bytes] = {}
    for run, stretch in zip(runs, stretches, strict=True):
        run[0].file.cache.keep([stretch])
        contents.update(zip((each.address for each in run), stretch.contents, strict=True))
    return Prefetched(contents)


@contextmanager
def use_prefetched(parcel: Prefetched | None) -> Iterator[None]:
    """Have this thread's reads look in `parcel` first."""
    token = _at_hand.set(parcel)
    try:
        yield
    finally:
        _at_hand.reset(token)


def has_prefetched() -> bool:
    return _at_hand.get() is not None
