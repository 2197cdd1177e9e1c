"""What S3, Google Cloud Storage and Azure share: direct reads, uploads in parts, and credentials.

A cloud's client finds the credentials, lists and writes. A read is one request by our own HTTP
client, which takes a fraction of the CPU time and needs no new cloud client after a fork.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.io.http import RefusedError
from shardyard_store.io.http_ranges import PendingRange, StoreClient, get_range, start_range
from shardyard_store.io.object_store import ObjectFolder
from shardyard_store.io.remote import FileRange, RemoteFolder, Stat
from shardyard_store.io.retry import TransientError, read_timeout, store_timeout

R = TypeVar("R")

_PART_SIZE = 16 << 20
_MAX_PARTS = 10_000  # S3's limit, the lowest of the three
_MAX_CACHED_URLS = 100_000

_accepted: set[tuple[object, ...]] = set()
"""The settings with whose credentials a request has succeeded."""


@dataclass(frozen=True, repr=False)
class ReadAccess:
    """How to request a folder's files without the cloud's client, for some time. It is a secret."""

    url_of: Callable[[str], str] | None
    """Gives a file's URL. None if the client must read files itself, because of its settings."""
    headers: Mapping[str, str]
    expires: float
    http: StoreClient


class Upload(ABC):
    """One file's upload in parts. Any step may be repeated, with the same client or a new one."""

    parts_at_once = 4

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size

    async def start(self, client: Any) -> None:  # noqa: B027
        """Open the upload, where the service needs that."""

    @abstractmethod
    async def send(self, client: Any, number: int, offset: int, data: bytes) -> object:
        """Send the part that has this number, from 0. Return what `finish` must know of it."""

    async def finish(self, client: Any, parts: list[Any]) -> None:  # noqa: B027
        """Make the file appear, where its last part does not."""

    async def abort(self, client: Any) -> None:  # noqa: B027
        """Drop the parts, where the service would otherwise keep them."""


class CloudFolder(ObjectFolder):
    variables: tuple[str, ...]
    """The prefixes of the environment variables that the client reads."""
    upload: type[Upload]
    passing_errors: tuple[str, ...] = ()
    """The errors of credentials that are about to be renewed."""
    rotation_errors: tuple[str, ...] = ()
    """The errors that mean wrong credentials at first, and a rotation once those have worked."""

    _access: ReadAccess | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_access": None}

    @abstractmethod
    def _new_access(self, client: Any) -> ReadAccess: ...

    async def _put(self, client: Any, path: str, data: bytes, *, replace: bool) -> None:
        """Write a file by one request."""
        options = {"mode": "overwrite" if replace else "create", "chunksize": len(data) + 1}
        await client._pipe_file(path, data, **options)

    def stat(self, name: str) -> Stat | None:
        return RemoteFolder.stat(self, name)

    def start_range(self, name: str, offset: int, size: int) -> PendingRange | None:
        """Request a range, if that is possible without waiting. Nothing is retried."""
        if (access := self._access) and access.url_of and time.time() < access.expires:
            return start_range(access.url_of(name), offset, size, access.headers, access.http)
        return None

    def write(self, name: str, data: bytes) -> None:
        self._upload(name, len(data), lambda offset, size: data[offset : offset + size])

    def put(self, file: Path, name: str) -> None:
        with open(file, "rb") as opened:
            descriptor = opened.fileno()
            size = os.fstat(descriptor).st_size
            self._upload(name, size, lambda offset, size: os.pread(descriptor, size, offset))

    def _get(self, name: str, offset: int, size: int | None) -> FileRange:
        if (access := self._access) and access.url_of and time.time() < access.expires:
            try:
                return self._get_with(access, name, offset, size)
            except RefusedError:  # access ends early if its temporary credentials do
                self._access = None
        access = self._access = self._attempt(self._new_access)
        if not access.url_of:
            return super()._get(name, offset, size)
        try:
            found = self._get_with(access, name, offset, size)
        except RefusedError as refusal:
            self._access = None
            raise self._refused_error(refusal.status, refusal.code) from None
        except MissingError:
            _accepted.add(self._settings())
            raise
        _accepted.add(self._settings())
        return found

    def _get_with(self, access: ReadAccess, name: str, offset: int, size: int | None) -> FileRange:
        assert access.url_of
        try:
            return get_range(access.url_of(name), offset, size, access.headers, access.http)
        except RefusedError as refusal:
            if refusal.code in self.no_bucket_codes:
                raise self._no_bucket_error() from None
            if refusal.status == 404:
                raise MissingError(self.where(name)) from None
            raise

    def _create_once(self, client: Any, path: str, data: bytes) -> None:
        run(client, lambda: self._put(client, path, data, replace=False), _deadline(len(data)))

    def _upload(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        path = self._path(name)
        if size <= _PART_SIZE:
            data = read(0, size)
            self._send(lambda client: self._put(client, path, data, replace=True), size)
            return
        part_size = _PART_SIZE * -(-size // (_PART_SIZE * _MAX_PARTS))
        upload = self.upload(path, size)
        context = copy_context()  # it holds the condition of `only_while`
        gone = StoreError(
            f"The server dropped the unfinished upload of {self.where(name)}. "
            "Run the same command again."
        )

        def send(offset: int) -> object:
            data, number = read(offset, part_size), offset // part_size
            return context.copy().run(
                self._send,
                lambda client: upload.send(client, number, offset, data),
                len(data),
                gone,
            )

        self._send(upload.start, 0)
        try:
            with ThreadPool(upload.parts_at_once) as pool:
                parts = list(pool.imap(send, range(0, size, part_size)))
            self._send(lambda client: upload.finish(client, parts), size, gone)
        except Exception:
            with suppress(Exception):
                self._attempt(lambda c: run(c, lambda: upload.abort(c), _deadline(0)))
            raise

    def _send(
        self, work: Callable[[Any], Awaitable[object]], size: int, missing: Exception | None = None
    ) -> object:
        """Retry a request that sends `size` bytes. The clients' timeouts cover only the reply."""
        seconds = _deadline(size)

        def attempt(client: Any) -> object:
            nonlocal seconds
            started = time.monotonic()
            try:
                return run(client, lambda: work(client), seconds)
            finally:
                if time.monotonic() - started >= seconds:  # the link may just be slow
                    seconds *= 2

        if missing is None:
            return self._call(attempt)
        if (result := self._call(attempt, missing=missing)) is missing:
            raise missing
        return result

    def _call(self, work: Callable[[Any], R], **otherwise: Any) -> Any:
        result = super()._call(work, **otherwise)
        _accepted.add(self._settings())
        return result

    def _refused_error(self, status: int, kind: str) -> Exception:
        """A client looks for credentials only once, so a rotation needs a new client."""
        cause = kind or str(status)
        if cause in self.passing_errors or (
            cause in self.rotation_errors and self._settings() in _accepted
        ):
            self._drop_client()
            return TransientError(f"its credentials fail ({cause})", fix=self.denied_fix)
        return super()._refused_error(status, kind)

    def _path(self, name: str) -> str:
        return f"{self.location.partition('://')[2]}/{name}".rstrip("/")

    def _settings(self) -> tuple[object, ...]:
        from fsspec.config import conf

        prefixes = (*self.variables, "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")

        names = sorted(name for name in os.environ if name.upper().startswith(prefixes))
        return (*((name, os.environ.get(name)) for name in names), repr(conf), store_timeout())


def run(client: Any, work: Callable[[], Awaitable[R]], timeout: float | None = None) -> R:
    """Run a coroutine on the client's event loop, and wait for it."""
    from fsspec.asyn import sync

    result: R = sync(client.loop, work, timeout=timeout)
    return result


def cached(url_of: Callable[[str], str]) -> Callable[[str], str]:
    return lru_cache(_MAX_CACHED_URLS)(url_of)


def _deadline(size: int) -> float:
    """The seconds that sending `size` bytes may take."""
    return 2 * read_timeout() + store_timeout() * size / _PART_SIZE
