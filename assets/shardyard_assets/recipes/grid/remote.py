"""Reading a Zarr store at a URL by chunk.

A build reads each span twice, to scan it and to pack it. The chunks that would be downloaded more
often than that are kept in a folder of the store until the release is built. Metadata and
coordinates stay there, so that listing an unchanged source downloads nothing.
"""

import asyncio
import fcntl
import json
import os
import posixpath
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.patterns import fixed_folder
from shardyard_assets.inputs.remote_file import AbsentError, retry_source
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.grid.servers import Server, zarr_servers
from shardyard_store.errors import ChecksumError, SourceError, StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.io.braces import is_pattern
from shardyard_store.io.retry import TransientError

_THREADS = 16
_KEEP_ALL_BYTES = 2 << 30
"""A source that needs less than this is downloaded once, since its copy takes little room."""
_OBJECTS_PER_PROBE = 50
"""Listing this many objects takes about as long as asking for one by name."""
_ONE_PAGE = 1000
_FETCHED = "fetched"
"""A file that marks the folder's chunks as fetched for offline builds, so that they stay."""


@dataclass(frozen=True)
class ZarrAddress:
    """All that a worker needs to open a store, including the metadata found during listing."""

    shown: str
    server: Server | None
    """The server of the store's objects; None in an offline build."""
    can_list: bool
    folder: Path | None
    """Where objects are kept. None for a plan of a dataset that was never built."""
    stamps: Mapping[str, str | None]
    names: Mapping[str, list[str]]
    """The names in each folder of the store that was listed."""
    keeps_all: bool = False

    def open(self) -> "ZarrAtUrl":
        return ZarrAtUrl(self)


class ZarrAtUrl(Store):
    """A read-only store for the Zarr library, and the `RemoteZarr` of a grid's source."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, address: ZarrAddress, name: str | None = None) -> None:
        """`name` is its name in the source. It is given while the source is listed."""
        super().__init__(read_only=True)
        self.address, self.can_list = address, address.can_list
        self.name = name or ""
        self.stamps, self.names = dict(address.stamps), dict(address.names)
        self.chunks: set[str] = set()
        """The chunks that the listing probed, which are those that a build needs."""
        self.kept: set[str] = set() if name else set(address.stamps)
        self._is_listing = name is not None
        self._listed: dict[str, dict[str, str]] = {}

    def __str__(self) -> str:
        return self.address.shown

    def __eq__(self, other: object) -> bool:
        return self is other

    def store(self) -> "ZarrAtUrl":
        return self

    def probe(self, array: str, keys: Iterable[str], total: int) -> None:
        self.chunks.update(keys := list(keys))
        if not (unknown := [key for key in keys if key not in self.stamps]):
            return
        if self.can_list and total <= max(_ONE_PAGE, _OBJECTS_PER_PROBE * len(unknown)):
            if array not in self._listed:
                self._listed[array] = retry_source(partial(self._server().stamps_under, array))
            self.stamps |= {key: self._listed[array].get(key) for key in unknown}
        else:
            with ThreadPool(_THREADS) as pool:
                pool.map(self.stamp, unknown)

    def stamp(self, key: str) -> str | None:
        if key not in self.stamps:
            self.stamps[key] = retry_source(partial(self._server().stamp, key))
        return self.stamps[key]

    def keep(self, keys: Iterable[str]) -> None:
        self.kept.update(keys)

    def file_name(self, key: str) -> str:
        """The name under which an object is kept. A part of it has a suffix."""
        return hash_json([str(self), key, self.stamps.get(key)])[:32]

    def read(self, key: str, part: ByteRequest | None = None) -> bytes | None:
        if self._is_listing:
            self.kept.add(key)
        if (stamp := self.stamp(key)) is None:
            return None
        start, end = 0, None
        if isinstance(part, RangeByteRequest):
            start, end = part.start, part.end
        elif isinstance(part, OffsetByteRequest):
            start = part.offset
        elif part is not None:
            if (size := _size_in(stamp)) is None:
                return (self.read(key) or b"")[-part.suffix :]
            start = max(0, size - part.suffix)
        download = partial(self._download, key, start, end)
        if self.address.folder is None:
            return download()
        whole = self.address.folder / self.file_name(key)
        with suppress(OSError), open(whole, "rb") as file:
            if _size_in(stamp) in (None, os.fstat(file.fileno()).st_size):
                file.seek(start)
                return file.read(-1 if end is None else end - start)
        path = whole.with_suffix(f".{start}-{end}") if part else whole
        is_kept = self.address.keeps_all or key in self.kept
        return _read_through(path, _length(stamp, start, end), download, is_kept=is_kept)

    def is_downloaded(self, key: str) -> bool:
        folder = self.address.folder
        return self.stamps[key] is None or bool(folder and (folder / self.file_name(key)).exists())

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self.read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self.stamp, key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if (folder := prefix.strip("/")) not in self.names:
            listing = partial(self._server().names_in, folder)
            self.names[folder] = await asyncio.to_thread(retry_source, listing)
        for name in self.names[folder]:
            yield name

    def _unsupported(self, *_: object) -> NoReturn:
        raise NotImplementedError("A source is only read, and only array by array.")

    set = delete = list = list_prefix = _unsupported  # type: ignore[assignment]

    def _server(self) -> Server:
        if self.address.server is None:
            raise SourceError(
                f"A part of {self} that this build needs has not been fetched. Run `shardyard "
                "fetch` where there is a network."
            )
        return self.address.server

    def _download(self, key: str, start: int, end: int | None) -> bytes:
        expected = _length(self.stamps[key] or "", start, end)

        def attempt() -> bytes:
            data = self._server().read(key, start, end)
            if expected in (None, len(data)):
                return data
            if self._server().stamp(key) != self.stamps[key]:
                raise AbsentError
            raise TransientError(f"{self}/{key} sent {len(data):,} of {expected:,} bytes")

        try:
            return retry_source(attempt)
        except AbsentError:
            raise ChecksumError(
                f"{self}/{key} changed while it was being read. Run the build again."
            ) from None


class RemoteStores:
    """The Zarr stores at URLs that one build or plan of a dataset reads."""

    def __init__(self, access: SourceAccess) -> None:
        self._work = access.stored.work
        self._prefix = f"{access.stored.prefix}/sources/zarr"
        self._folder = self._work.path(self._prefix) if access.summaries.in_use else None
        self._by_source: dict[str, list[ZarrAtUrl]] = {}

    def find(self, split: SplitSource, access: SourceAccess) -> list[ZarrAtUrl]:
        """The stores that a split's source names. Empty if it names something else."""
        if split.source not in self._by_source:
            found = self._saved(split) if access.offline else self._listed(split)
            self._by_source[split.source] = found
        return self._by_source[split.source]

    def addresses(self, split: SplitSource, access: SourceAccess) -> dict[str, ZarrAddress]:
        """Once a split is listed, how its workers open each store."""
        stores = self._by_source[split.source]
        if access.fetching:
            self._fetch(stores, access)
        if access.may_fetch and not access.offline:
            saved = [[str(s), s.name, s.can_list, s.stamps, s.names] for s in stores]
            self._work.write(self._listing_name(split), json.dumps(saved).encode())
        size = sum(_size_in(s.stamps[key] or "") or 0 for s in stores for key in s.chunks)
        return {
            str(store): replace(
                store.address,
                stamps=store.stamps if access.offline else {k: store.stamps[k] for k in store.kept},
                names=store.names,
                keeps_all=size <= _KEEP_ALL_BYTES,
            )
            for store in stores
        }

    def discard_chunks(self) -> None:
        """Remove all but metadata and coordinates, and the chunks that were fetched to stay."""
        if self._folder is None:
            return
        stores = [store for each in self._by_source.values() for store in each]
        is_fetched = (self._folder / _FETCHED).exists()
        wanted = {
            store.file_name(key)
            for store in stores
            for key in (store.kept | store.chunks if is_fetched else store.kept)
        }
        for name in self._work.names(self._prefix):
            stem, _, suffix = name.partition(".")
            if suffix != "json" and name != _FETCHED and (stem not in wanted or "." in suffix):
                with suppress(OSError):
                    (self._folder / name).unlink()

    def _listed(self, split: SplitSource) -> list[ZarrAtUrl]:
        servers, root = zarr_servers(split), fixed_folder(split.location)
        return [
            ZarrAtUrl(
                ZarrAddress(server.shown, server, server.can_list, self._folder, {}, {}),
                # A single store is recorded as ".", as a local one is.
                posixpath.relpath(server.shown, root) if is_pattern(split.location) else ".",
            )
            for server in servers
        ]

    def _saved(self, split: SplitSource) -> list[ZarrAtUrl]:
        with suppress(ValueError, TypeError):
            return [
                ZarrAtUrl(ZarrAddress(shown, None, can_list, self._folder, stamps, names), name)
                for shown, name, can_list, stamps, names in json.loads(
                    self._work.read(self._listing_name(split)) or b""
                )
            ]
        return []

    def _listing_name(self, split: SplitSource) -> str:
        return f"{self._prefix}/{hash_json(split.location)[:32]}.json"

    def _fetch(self, stores: Sequence[ZarrAtUrl], access: SourceAccess) -> None:
        self._work.write(f"{self._prefix}/{_FETCHED}", b"")
        wanted = [(s, key) for s in stores for key in sorted(s.chunks) if not s.is_downloaded(key)]
        total = sum(_size_in(store.stamps[key] or "") or 0 for store, key in wanted)

        def fetch(store: ZarrAtUrl, key: str, advance: Callable[[int], None]) -> None:
            reader = replace(store.address, stamps={key: store.stamps[key]}).open()
            access.downloads.new_sizes.append(size := len(reader.read(key) or b""))
            if not reader.is_downloaded(key):
                raise StoreError(f"Cannot write to {self._folder}. Check its room and permissions.")
            advance(size)

        with (
            ThreadPool(_THREADS) as pool,
            access.progress.stage("downloading", total, "bytes") as step,
        ):
            list(pool.imap_unordered(lambda each: fetch(*each, step), wanted))


def _read_through(
    path: Path, length: int | None, download: Callable[[], bytes], *, is_kept: bool
) -> bytes:
    """Read a kept file, or else download it. Keeping is optional, so it may fail silently."""
    with ExitStack() as stack:
        if is_kept:
            with suppress(OSError):
                stack.enter_context(_locked(path))
        with suppress(OSError):
            data = path.read_bytes()
            if length in (None, len(data)):
                return data
        data = download()
        if is_kept:
            draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.draft")
            with suppress(OSError):
                draft.write_bytes(data)
                draft.replace(path)
        return data


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Make workers that need the same object wait for one download."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f"{path.name}.lock.draft"), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _size_in(stamp: str) -> int | None:
    size = stamp.rpartition(" ")[2]
    return int(size) if size.isdigit() else None


def _length(stamp: str, start: int, end: int | None) -> int | None:
    """The length of a range of an object, if its size is known."""
    size = _size_in(stamp)
    return None if size is None else min(size, size if end is None else end) - start
