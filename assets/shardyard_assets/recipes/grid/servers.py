"""Where the objects of a Zarr store at a URL come from: a bucket, a web server or Hugging Face."""

import glob
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from shardyard_assets.inputs.downloads.filesystems import (
    open_filesystem,
    stamp_or_size,
    translate_errors,
)
from shardyard_assets.inputs.downloads.http import HttpTransport
from shardyard_assets.inputs.downloads.urls import list_url
from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.remote_file import AbsentError, DeniedError, RemoteFile, retry_source
from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.file_types import ZARR_MARKERS
from shardyard_store.io.braces import expand_braces
from shardyard_store.io.opening import is_web
from shardyard_store.io.secrets import without_secrets


@dataclass(frozen=True)
class Server(ABC):
    """The objects under one URL. Each call is one attempt, and may raise TransientError.

    A stamp changes with an object's content, and ends in its size.
    """

    shown: str
    """The URL without credentials."""

    can_list = True

    @abstractmethod
    def stamp(self, key: str) -> str | None:
        """Return an object's stamp, or None if there is no such object."""

    @abstractmethod
    def read(self, key: str, start: int, end: int | None) -> bytes: ...

    def stamps_under(self, folder: str) -> dict[str, str]:
        raise NotImplementedError

    def names_in(self, folder: str) -> list[str]:
        raise NotImplementedError

    def is_zarr(self) -> bool:
        with suppress(DeniedError):  # a URL of something else may be readable all the same
            return any(retry_source(lambda key=key: self.stamp(key)) for key in ZARR_MARKERS)  # type: ignore[misc]
        return False


@dataclass(frozen=True)
class Bucket(Server):
    filesystem: Any = field(repr=False)
    root: str = field(repr=False)

    def stamp(self, key: str) -> str | None:
        with suppress(AbsentError), translate_errors(self.shown), suppress(NotADirectoryError):
            info = self.filesystem.info(f"{self.root}/{key}")
            return None if info["type"] == "directory" else stamp_or_size(info)
        return None

    def read(self, key: str, start: int, end: int | None) -> bytes:
        with translate_errors(f"{self.shown}/{key}"):
            return bytes(self.filesystem.cat_file(f"{self.root}/{key}", start or None, end))

    def stamps_under(self, folder: str) -> dict[str, str]:
        with translate_errors(self.shown):
            found = self.filesystem.find(f"{self.root}/{folder}", detail=True)
        return {
            path.removeprefix(f"{self.root}/"): stamp_or_size(each) for path, each in found.items()
        }

    def names_in(self, folder: str) -> list[str]:
        with translate_errors(self.shown):
            paths = self.filesystem.ls(f"{self.root}/{folder}".rstrip("/"), detail=False)
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)


@dataclass(frozen=True)
class WebServer(Server):
    transport: HttpTransport
    """The transport of the store's URL. Its query, such as a signature, goes with every request."""

    can_list = False

    def stamp(self, key: str) -> str | None:
        with suppress(AbsentError):
            return self._transport_of(key).probe()[0]
        return None

    def read(self, key: str, start: int, end: int | None) -> bytes:
        with self._transport_of(key).open(start, end) as response:
            data = b"".join(response.chunks)
        return data[start - response.offset : None if end is None else end - response.offset]

    def _transport_of(self, key: str) -> HttpTransport:
        url, mark, query = self.transport.url.partition("?")
        return HttpTransport(f"{url.rstrip('/')}/{quote(key)}{mark}{query}", self.transport.headers)


@dataclass(frozen=True)
class Hub(WebServer):
    """A folder of one commit, whose listing gives the checksum of every file."""

    stamps: Mapping[str, str] = field(repr=False)

    can_list = True

    def stamp(self, key: str) -> str | None:
        return self.stamps.get(key)

    def stamps_under(self, folder: str) -> dict[str, str]:
        return {key: stamp for key, stamp in self.stamps.items() if key.startswith(f"{folder}/")}

    def names_in(self, folder: str) -> list[str]:
        prefix = f"{folder}/" if folder else ""
        inside = (key.removeprefix(prefix) for key in self.stamps if key.startswith(prefix))
        return sorted({key.partition("/")[0] for key in inside})


def zarr_servers(source: SplitSource) -> list[Server]:
    """A server for each Zarr store that a URL names. Empty if it names something else."""
    url, options = source.source.rstrip("/"), source.storage_options
    servers: list[Server] = []
    if url.startswith("hf://"):
        return _hub_folders(url, list_url(url, options).files)
    if is_web(url):
        for file in list_url(url, options).files:
            assert isinstance(file.transport, HttpTransport)
            servers.append(WebServer(file.shown.rstrip("/"), file.transport))
    else:
        # A cached client would answer from its earlier listings.
        filesystem, pattern = open_filesystem(url, {"skip_instance_cache": True, **options})
        protocol, shown = url.partition("://")[0], without_secrets(url)

        def match(path: str) -> list[str]:
            with translate_errors(shown):
                return sorted(filesystem.glob(path)) if glob.has_magic(path) else [path]

        for each in expand_braces(pattern):
            for path in retry_source(lambda each=each: match(each)):  # type: ignore[misc]
                root = path.rstrip("/")
                servers.append(Bucket(f"{protocol}://{root}", filesystem, root))
    if not servers or not servers[0].is_zarr():
        return []
    for server in servers[1:]:
        if not server.is_zarr():
            raise SourceError(
                f"{server.shown} is no Zarr store, as {servers[0].shown} is. Correct the `source`."
            )
    return servers


def _hub_folders(url: str, files: list[RemoteFile]) -> list[Server]:
    stamps = {file.name: f"{file.checksum} {file.size}" for file in files}
    for file in files:
        if file.name in ZARR_MARKERS and isinstance(file.transport, HttpTransport):
            root = HttpTransport(file.transport.url.removesuffix(file.name), file.transport.headers)
            return [Hub(without_secrets(url), root, stamps)]
    return []
