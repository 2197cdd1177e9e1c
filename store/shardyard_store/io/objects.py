"""A store in any object store that fsspec knows. Nothing is renamed: an object appears whole."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from shardyard_store.errors import MissingError, ShardyardError, StoreError, UsageError
from shardyard_store.io.folder import Entry
from shardyard_store.io.fsspec_replies import TIMES, is_about_login, stamp_of
from shardyard_store.io.remote import Piece, RemoteFolder, Stat
from shardyard_store.io.retry import TRANSIENT_STATUS, TransientError, retry_after
from shardyard_store.io.secrets import without_secrets

R = TypeVar("R")

_PROBE = "conditional-write-probe"
_CONFLICT = 409  # S3's answer while another conditional write of the same name is under way

# By process too: a client is no use after a fork, and must not be closed there either.
_clients: dict[tuple[object, ...], Any] = {}
_locks: dict[int, threading.Lock] = {}


class ObjectFolder(RemoteFolder):
    cure = "Check the URL, the client's settings and the network."
    denied_cure = "Check the credentials, and that they may read, list and write there."

    def __init__(self, url: str) -> None:
        if without_secrets(url) != url and not url.startswith("abfs"):  # its '@' names an account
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
        file.stat()  # later on, a missing file would be taken for a missing bucket
        self._call(lambda client: client.put_file(str(file), self._path(name)))

    def remove(self, names: Iterable[str]) -> None:
        # One by one, because s3fs passes over the failures within a bulk removal.
        self.map(lambda n: self._call(lambda c: c.rm_file(self._path(n)), missing=None), names)

    def _get(self, name: str, offset: int, size: int | None) -> Piece:
        def fetch(client: Any) -> Piece:
            if size is None and not offset:
                data = client.cat_file(path)
                return Piece(data, len(data), "")
            info = client.info(path)
            end = info["size"] if size is None else min(info["size"], offset + size)
            data = client.cat_file(path, start=offset, end=end) if offset < end else b""
            if len(data) != max(0, end - offset):
                raise TransientError("it sends less or more than was asked for", answered=True)
            return Piece(data, info["size"], stamp_of(info))

        path = self._path(name)
        try:
            return self._try(fetch)
        except FileNotFoundError:
            raise MissingError(self.where(name)) from None

    def _create(self, name: str, data: bytes) -> bool:
        def put(client: Any) -> bool:
            try:
                client.pipe_file(self._path(name), data, mode="create")
            except OSError as error:
                # s3fs raises FileExistsError only for AWS's own wording of a 412.
                if isinstance(error, FileExistsError) or _answer(error)[0] == 412:
                    return False
                raise
            return True

        # A try whose reply was lost may have made the very file that the next one finds. Tries
        # cannot be counted: aiohttp repeats a PUT on a broken connection without telling.
        return self._call(put) or self.read(name) == data

    def _call(self, work: Callable[[Any], R], **otherwise: Any) -> Any:
        """`work(client)`, tried again while it may pass. `missing=` stands for an absent file."""
        try:
            return self._persist(lambda: self._try(work))
        except FileNotFoundError:
            if "missing" in otherwise:
                return otherwise["missing"]
            raise self._no_bucket() from None

    def _try(self, work: Callable[[Any], R]) -> R:
        """A client's own message may quote credentials, so only its kind is passed on."""
        try:
            return work(self._client())
        except (ShardyardError, TransientError):
            raise
        except Exception as error:
            status, code, headers = _answer(error)
            kind = code or type(error).__name__
            if code == "NoSuchBucket":
                raise self._no_bucket() from None
            if isinstance(error, FileNotFoundError):
                if self._is_absent_object(error):
                    raise
                raise StoreError(
                    f"The client of {self} needs {error.filename}, which does not exist."
                ) from None
            if status in TRANSIENT_STATUS or status == _CONFLICT or code in _PASSING_CODES:
                wait = retry_after(headers)
                raise TransientError(f"it answers {status}", wait, answered=True) from None
            if status or isinstance(error, PermissionError) or is_about_login(kind):
                raise self._refused(status, kind) from None
            raise TransientError(f"a request failed ({kind})") from None

    def _is_absent_object(self, error: FileNotFoundError) -> bool:
        """Not so a file of the client's own, such as a token that is being rotated."""
        top = self.location.rpartition("/")[2]
        return not isinstance(error.filename, str) or top in Path(error.filename).parts

    def _refused(self, status: int, kind: str) -> StoreError:
        if status == 507 or "Full" in kind or "Quota" in kind:
            cure = "Free some space, then run the same command again."
        else:
            cure = self.denied_cure
        return StoreError(f"{self} refuses the request ({kind or status}). {cure}")

    def _no_bucket(self) -> StoreError:
        return StoreError(f"The bucket of {self} does not exist. Create it, or correct the URL.")

    def _path(self, name: str) -> str:
        root = self._persist(lambda: self._try(lambda c: c._strip_protocol(self.location)))
        return f"{root}/{name}".rstrip("/")

    def _client(self) -> Any:
        key = (os.getpid(), self._protocol, *self._settings())
        if key not in _clients:
            with _locks.setdefault(os.getpid(), threading.Lock()):
                if key not in _clients:
                    _clients[key] = self._connect()
        return _clients[key]

    def _settings(self) -> tuple[object, ...]:
        """What a client is made from, beside its protocol."""
        return (self.location,)

    def _connect(self) -> Any:
        import fsspec

        try:
            fsspec.get_filesystem_class(self._protocol)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot open the store {self}: {error}.") from None
        options = {"use_listings_cache": False, "skip_instance_cache": True}
        return fsspec.core.url_to_fs(self.location, **options)[0]


_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")


def _find(client: Any, top: str) -> Any:
    """Where a client has no `find` of its own, fsspec's takes an unreadable folder for empty."""
    find = getattr(client, "_find", client.find)
    if find.__module__ not in ("fsspec.spec", "fsspec.asyn"):
        return client.find(top, detail=True)
    found, waiting = {}, [top]
    while waiting:
        with suppress(FileNotFoundError):
            for info in client.ls(folder := waiting.pop(), detail=True):
                if info["type"] != "directory":
                    found[info["name"]] = info
                elif (name := info["name"].rstrip("/")) != folder:
                    waiting.append(name)
    return found


def _answer(error: BaseException | None) -> tuple[int, str, Mapping[str, str]]:
    """The status, the name of the error and the headers that the server sent, if any."""
    while error is not None:
        if isinstance(reply := getattr(error, "response", None), dict):
            sent = reply.get("ResponseMetadata", {})
            code = reply.get("Error", {}).get("Code") or ""
            return sent.get("HTTPStatusCode", 0), code, sent.get("HTTPHeaders", {})
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(error, name, None), int) and status >= 400:
                return status, "", {}
        error = error.__cause__
    return 0, "", {}


def _modified(info: Mapping[str, Any]) -> float:
    """A file of unknown age counts as new, so that it is never collected for being old."""
    for value in filter(None, map(info.get, TIMES)):
        with suppress(ValueError):
            value = datetime.fromisoformat(value) if isinstance(value, str) else value
            return value.timestamp() if isinstance(value, datetime) else float(value)
    return datetime.now().timestamp()
