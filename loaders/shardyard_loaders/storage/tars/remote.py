"""Reading existing tars from a URL. A reply must carry the ETag that its tar had when indexed."""

import posixpath
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from shardyard_loaders.cache import CachedFiles, in_parallel
from shardyard_loaders.storage.index_cache import Stamp
from shardyard_loaders.storage.tars.base import CachedTar
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.formats.tar.index import TarIndex
from shardyard_store.formats.tar.remote_scan import scan_by_ranges
from shardyard_store.formats.tar.scan import ScannedTar
from shardyard_store.hashing import hash_json
from shardyard_store.io.http import RefusedError
from shardyard_store.io.opening import is_web, open_folder
from shardyard_store.io.remote import RemoteFolder, ReplacedError

_PARALLEL_REQUESTS = 64
_MAX_SCAN_ATTEMPTS = 3
_SIGNED = re.compile(r"(?:^|&)[^=&]*(?:sig|signature|token)=", re.IGNORECASE)


class _PinnedFile(NamedTuple):
    """One version of a remote file. Reading fails if the file has been replaced."""

    folder: RemoteFolder
    name: str
    size: int
    etag: str
    """The ETag, or the modification date if the server gives no ETag."""

    def where(self, name: str) -> str:
        return self.folder.where(name)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        try:
            return self.folder.read_range(name, offset, size, self.etag)
        except ReplacedError:
            raise self._changed() from None

    def read(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self.size - offset))
        if len(data := self.read_range(self.name, offset, size)) < size:
            raise self._changed()
        return data

    def _changed(self) -> StoreError:
        return StoreError(
            f"{self.where(self.name)} has changed since the dataset was opened. "
            "Open the dataset again, which indexes it anew."
        )


class RemoteTars:
    folder = None
    remote = True

    def __init__(self, urls: Sequence[str]) -> None:
        open_once = cache(_folder_at)
        locations = [(open_once(folder), name) for folder, name in map(_split, urls)]
        pinned = in_parallel(lambda location: _pin(*location), locations)
        self.stamps = list(map(_stamp, urls, pinned))
        self._tars = dict(zip(self.stamps, pinned, strict=True))
        self._files = CachedFiles(map(hash_json, self.stamps), None)
        folders = [each.folder.location.split("/") for each in pinned]
        depth = len(posixpath.commonprefix(folders))
        self.names = [
            "/".join([*map(unquote, folder[depth:]), each.name])
            for folder, each in zip(folders, pinned, strict=True)
        ]
        # A signed URL is valid for one file only. The first three parts are scheme and host.
        first = urls[0].split("/")
        depths = [] if "?" in urls[0] else [each for each in (depth, depth - 1) if each >= 3]
        self._layout_folders = ["/".join(first[:each]) for each in depths]

    def scan(self, stamp: Stamp) -> ScannedTar:
        """Index a tar. Damage is retried until the same error repeats, as it may be the reply's."""
        tar, errors = self._tars[stamp], []
        segments = max(2, _PARALLEL_REQUESTS // len(self.stamps))
        while True:
            try:
                return scan_by_ranges(tar.read, tar.size, stamp.path, segments, in_parallel)
            except SourceError as error:
                errors.append(str(error))
                if len(errors) == _MAX_SCAN_ATTEMPTS or errors.count(str(error)) > 1:
                    raise

    def open(self, stamp: Stamp, index: TarIndex) -> CachedTar:
        tar = self._tars[stamp]
        file = self._files.open(tar, tar.name, hash_json(stamp), index.member_count)
        return CachedTar(file, index)

    def read_nearby(self, name: str) -> tuple[str, bytes] | None:
        for folder in map(_folder_at, self._layout_folders):
            try:
                if (data := folder.read(name)) is not None:
                    return folder.where(name), data
            except StoreError as error:
                # Without permission to list a bucket, a missing file is reported as forbidden.
                if not isinstance(error.__context__, RefusedError):
                    raise
        return None


def _folder_at(url: str) -> RemoteFolder:
    folder = open_folder(url)
    assert isinstance(folder, RemoteFolder)
    return folder


def _split(url: str) -> tuple[str, str]:
    """Split a URL into its folder's URL, which keeps the query, and the file's name."""
    if not is_web(url):
        folder, _, name = url.rpartition("/")
        return folder, name
    path, separator, query = url.partition("?")
    folder, _, name = path.rpartition("/")
    return folder + separator + query, unquote(name)


def _pin(folder: RemoteFolder, name: str) -> _PinnedFile:
    if (found := folder.stat(name)) is None:
        raise SourceError(f"{folder.where(name)} does not exist. Check the URL.")
    if found.size and not found.stamp:
        raise SourceError(
            f"{folder.where(name)} comes with neither an ETag nor a date, so a change to it would "
            "go unnoticed. Download it, or build it with the `tars` recipe."
        )
    return _PinnedFile(folder, name, *found)


def _stamp(url: str, tar: _PinnedFile) -> Stamp:
    """Stamp a remote tar. Its query counts, except for a signature, which is new in each job."""
    query = url.partition("?")[2]
    state = hash_json([tar.etag, "" if _SIGNED.search(query) else query])
    return Stamp(tar.where(tar.name), tar.size, 0, 0, int(state[:32], 16))
