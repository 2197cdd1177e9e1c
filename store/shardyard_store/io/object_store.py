"""A folder in any object store that fsspec supports. Uploads are atomic, so nothing is renamed."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from shardyard_store.errors import MissingError, ShardyardError, StoreError, UsageError
from shardyard_store.io.folder import Entry
from shardyard_store.io.fsspec_info import (
    TIME_KEYS,
    is_auth_error,
    is_untrusted,
    response_of,
    stamp_of,
)
from shardyard_store.io.remote import FileRange, RemoteFolder, Stat
from shardyard_store.io.retry import TransientError, is_transient
from shardyard_store.io.secrets import without_secrets

R = TypeVar("R")

_PROBE = "conditional-write-probe"
_CONFLICT = 409  # S3's status while another conditional write of the same key is in progress
_MIN_CLIENT_SECONDS = 1.0
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")

# The keys include the process id. A forked child can neither use nor close its parent's client.
_clients: dict[tuple[object, ...], tuple[Any, float]] = {}
"""Each client, and when it was made."""
_locks: dict[int, threading.Lock] = {}


class ObjectFolder(RemoteFolder):
    fix = "Check the URL, the client's settings and the network."
    denied_fix = "Check the credentials, and that they may read, list and write there."
    no_bucket_codes: tuple[str, ...] = ("NoSuchBucket",)

    def __init__(self, url: str) -> None:
        if without_secrets(url) != url:
            raise UsageError(
                f"The URL of the store {without_secrets(url)} holds credentials or a query. "
                "Give those in the environment, or in the client's own settings."
            )
        self.location = url.rstrip("/")
        self._protocol, _, path = url.partition("://")
        if not path.strip("/"):
            raise UsageError(f"The store {url} names no bucket.")
        self._probed = False

    def stat(self, name: str) -> Stat | None:
        info = self._call(lambda client: client.info(self._path(name)), missing=None)
        return Stat(info["size"], stamp_of(info)) if info and info["type"] == "file" else None

    def names(self, folder: str) -> list[str]:
        top = self._path(folder)
        found = self._call(lambda client: client.ls(top, detail=False), missing=[])
        return sorted({path.rstrip("/").removeprefix(top).lstrip("/") for path in found} - {""})

    def walk(self, folder: str) -> Iterator[Entry]:
        root, top = self._path(""), self._path(folder)
        for path, info in self._call(lambda client: _find(client, top), missing={}).items():
            if info["type"] == "file" and path.startswith(f"{top}/") and not path.endswith("/"):
                yield Entry(path.removeprefix(f"{root}/"), info["size"], _modified(info))

    def write(self, name: str, data: bytes) -> None:
        self._call(lambda client: client.pipe_file(self._path(name), data))

    def create(self, name: str, data: bytes) -> bool:
        # Some servers accept the condition and ignore it. Racing builds would then both win.
        if not self._probed and all(self._create(_PROBE, os.urandom(16)) for _ in range(2)):
            raise StoreError(
                f"{self} ignores conditional writes (If-None-Match), so `latest` could not be "
                "moved safely. Upgrade the server or its client, or use another store."
            )
        self._probed = True
        return self._create(name, data)

    def adopt(self, draft: Path, name: str) -> None:
        self.put(draft, name)
        draft.unlink()

    def put(self, file: Path, name: str) -> None:
        file.stat()  # inside `_call`, a missing file would be mistaken for a missing bucket
        self._call(lambda client: client.put_file(str(file), self._path(name)))

    def remove(self, names: Iterable[str]) -> None:
        # One by one, because s3fs ignores failures within a bulk removal.
        self.map(lambda n: self._call(lambda c: c.rm_file(self._path(n)), missing=None), names)

    def _get(self, name: str, offset: int, size: int | None) -> FileRange:
        def fetch(client: Any) -> FileRange:
            if size is None and not offset:
                data = client.cat_file(path)
                return FileRange(data, len(data), "")
            info = client.info(path)
            end = info["size"] if size is None else min(info["size"], offset + size)
            data = client.cat_file(path, start=offset, end=end) if offset < end else b""
            if len(data) != max(0, end - offset):
                raise TransientError("it sends the wrong number of bytes", answered=True)
            return FileRange(data, info["size"], stamp_of(info))

        path = self._path(name)
        try:
            return self._attempt(fetch)
        except FileNotFoundError:
            raise MissingError(self.where(name)) from None

    def _create(self, name: str, data: bytes) -> bool:
        def put(client: Any) -> bool:
            try:
                self._create_once(client, self._path(name), data)
            except OSError as error:
                # s3fs raises FileExistsError only for AWS's own wording of a 412.
                if isinstance(error, FileExistsError) or response_of(error)[0] == 412:
                    return False
                raise
            return True

        # An attempt whose reply was lost may have created the file that the next attempt finds.
        # Counting attempts would not help: aiohttp silently repeats a PUT on a broken connection.
        return self._call(put) or self.read(name) == data

    def _create_once(self, client: Any, path: str, data: bytes) -> None:
        client.pipe_file(path, data, mode="create")

    def _call(self, work: Callable[[Any], R], **otherwise: Any) -> Any:
        """Run `work(client)` with retries. If the file does not exist, return `missing=`."""
        try:
            return self._retry(lambda: self._attempt(work))
        except FileNotFoundError:
            if "missing" in otherwise:
                return otherwise["missing"]
            raise self._no_bucket_error() from None

    def _attempt(self, work: Callable[[Any], R]) -> R:
        """Run `work(client)` once. Errors keep only their type, as messages may hold secrets."""
        try:
            return work(self._client())
        except (ShardyardError, TransientError):
            raise
        except Exception as error:
            status, code, headers = response_of(error)
            kind = code or ("" if status else type(error).__name__)
            if code in self.no_bucket_codes:
                raise self._no_bucket_error() from None
            if isinstance(error, FileNotFoundError):
                if self._is_missing_object(error):
                    raise
                raise StoreError(
                    f"The client of {self} needs {error.filename}, which does not exist."
                ) from None
            if status == 404:
                raise FileNotFoundError from None
            if is_untrusted(error):
                raise StoreError(
                    f"{self} has a certificate that is not trusted. To use your own CA bundle, "
                    "set AWS_CA_BUNDLE for S3, and SSL_CERT_FILE otherwise."
                ) from None
            if is_transient(status) or status == _CONFLICT or code in _TRANSIENT_CODES:
                raise TransientError.from_status("it", status, headers) from None
            if status or isinstance(error, PermissionError) or is_auth_error(kind):
                raise self._refused_error(status, kind) from None
            raise TransientError(f"a request failed ({kind})") from None

    def _is_missing_object(self, error: FileNotFoundError) -> bool:
        """False if the missing file is the client's own, such as a token that is being rotated."""
        top = self.location.rpartition("/")[2]
        return not isinstance(error.filename, str) or top in Path(error.filename).parts

    def _refused_error(self, status: int, kind: str) -> Exception:
        if status == 507 or "Full" in kind or "Quota" in kind:
            fix = "Free some space, then run the same command again."
        else:
            fix = self.denied_fix
        return StoreError(f"{self} refuses the request ({kind or status}). {fix}")

    def _no_bucket_error(self) -> StoreError:
        return StoreError(f"The bucket of {self} does not exist. Create it, or correct the URL.")

    def _path(self, name: str) -> str:
        root = self._retry(lambda: self._attempt(lambda c: c._strip_protocol(self.location)))
        return f"{root}/{name}".rstrip("/")

    def _client(self) -> Any:
        if not (found := _clients.get(key := self._client_key())):
            with _locks.setdefault(os.getpid(), threading.Lock()):
                if not (found := _clients.get(key)):
                    found = _clients[key] = self._connect(), time.monotonic()
        return found[0]

    def _drop_client(self) -> None:
        """Have the next request make a new client, unless another thread has just made one."""
        found = _clients.get(key := self._client_key())
        if found and time.monotonic() - found[1] > _MIN_CLIENT_SECONDS:
            _clients.pop(key, None)

    def _client_key(self) -> tuple[object, ...]:
        return os.getpid(), self._protocol, *self._settings()

    def _settings(self) -> tuple[object, ...]:
        """The settings that, with the protocol, decide which cached client is used."""
        return (self.location,)

    def _connect(self) -> Any:
        import fsspec

        try:
            fsspec.get_filesystem_class(self._protocol)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot open the store {self}: {error}.") from None
        options = {"use_listings_cache": False, "skip_instance_cache": True}
        return fsspec.core.url_to_fs(self.location, **options)[0]


def _find(client: Any, top: str) -> Any:
    """List files recursively, avoiding fsspec's generic `find`, which skips unreadable folders."""
    find = getattr(client, "_find", client.find)
    if find.__module__ not in ("fsspec.spec", "fsspec.asyn"):
        return client.find(top, detail=True)
    found, pending = {}, [top]
    while pending:
        with suppress(FileNotFoundError):
            for info in client.ls(folder := pending.pop(), detail=True):
                if info["type"] != "directory":
                    found[info["name"]] = info
                elif (name := info["name"].rstrip("/")) != folder:
                    pending.append(name)
    return found


def _modified(info: Mapping[str, Any]) -> float:
    """A file's modification time. An unknown time counts as now, so `gc` never finds it old."""
    for value in filter(None, map(info.get, TIME_KEYS)):
        with suppress(ValueError):
            value = datetime.fromisoformat(value) if isinstance(value, str) else value
            return value.timestamp() if isinstance(value, datetime) else float(value)
    return datetime.now().timestamp()
