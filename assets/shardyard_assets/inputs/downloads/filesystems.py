"""Listing and downloading files through fsspec, for URLs such as s3://, gs:// or sftp://."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardyard_assets.inputs.patterns import fixed_folder, select_names
from shardyard_assets.inputs.remote_file import (
    AbsentError,
    DeniedError,
    FileResponse,
    RemoteFile,
    RemoteListing,
    retry_source,
)
from shardyard_store.errors import ShardyardError, UsageError, needs_extra
from shardyard_store.hashing import hash_json
from shardyard_store.io.braces import is_pattern
from shardyard_store.io.fsspec_info import is_auth_error, response_of, stamp_of
from shardyard_store.io.retry import TransientError
from shardyard_store.io.secrets import without_secrets


@dataclass(frozen=True)
class FsspecTransport:
    filesystem: Any = field(repr=False)
    path: str = field(repr=False)
    shown: str
    listed: Mapping[str, Any] | None = field(default=None, repr=False)

    def probe(self) -> tuple[str, int | None]:
        with translate_errors(self.shown):
            info = self.listed or self.filesystem.info(self.path)
        return stamp_or_size(info), info["size"]

    @contextmanager
    def open(self, offset: int) -> Iterator[FileResponse]:
        with translate_errors(self.shown):
            before = self._info()
        stamp = stamp_of(before)
        yield FileResponse(offset, before["size"], stamp, self._chunks(offset, before), stamp)

    def _chunks(self, offset: int, before: Mapping[str, Any]) -> Iterator[bytes]:
        with translate_errors(self.shown), self.filesystem.open(self.path, "rb") as file:
            file.seek(offset)
            yield from iter(lambda: file.read(1 << 22), b"")
            # Each block is a request of its own, so the file could have changed between two.
            if stamp_of(self._info()) != stamp_of(before):
                raise TransientError(f"{self.shown} changed during its download")

    def _info(self) -> Mapping[str, Any]:
        self.filesystem.invalidate_cache()
        info: Mapping[str, Any] = self.filesystem.info(self.path)
        return info


def stamp_or_size(info: Mapping[str, Any]) -> str:
    """Return a file's stamp. If the backend gives only a size, the stamp is made of that."""
    return stamp_of(info) or f" {info['size']}"


def open_filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    with needs_extra("build", "A source at a URL"):
        import fsspec

    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol.rpartition("::")[2])
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot read {protocol}:// URLs: {error}.") from None

    def connect() -> tuple[Any, str]:
        with translate_errors(without_secrets(url)):
            filesystem, path = fsspec.core.url_to_fs(url, **options)
            return filesystem, path

    return retry_source(connect)


def list_filesystem(url: str, options: Mapping[str, Any]) -> RemoteListing:
    filesystem, pattern = open_filesystem(url, options)
    shown = without_secrets(url)

    def find() -> dict[str, Any]:
        with translate_errors(shown):
            filesystem.invalidate_cache()
            root = fixed_folder(pattern) if is_pattern(pattern) else pattern
            found = filesystem.find(root, withdirs=True, detail=True)
            if isinstance(found, list):  # adlfs gives no details of a single file
                found = {path: filesystem.info(path) for path in found}
            folders = {path for path, info in found.items() if info["type"] == "directory"}
            # `find` reports an unreadable folder as empty, whereas `ls` raises.
            for empty in folders - {path.rpartition("/")[0] for path in found}:
                filesystem.ls(empty)
            return {path: info for path, info in found.items() if path not in folders}

    try:
        entries = retry_source(find)
    except DeniedError:
        # fsspec keeps a client, and with it credentials that may since have been renewed.
        filesystem.clear_instance_cache()
        filesystem, _ = open_filesystem(url, options)
        entries = retry_source(find)
    selection = select_names(pattern, entries, shown)
    files = []
    for name, path in selection.names.items():
        file_url = f"{url.partition('://')[0]}://{path}"
        transport = FsspecTransport(filesystem, path, file_url, entries[path])
        # Two servers may hold the same path, and differ only in the URL's host or the options.
        address = [url.split("/")[2].rpartition("@")[2], _endpoint(options), file_url]
        files.append(
            RemoteFile(name, file_url, hash_json(address), "", entries[path]["size"], transport)
        )
    return RemoteListing(files, selection.is_folder)


def _endpoint(options: Mapping[str, Any]) -> list[str]:
    flat = {**options, **options.get("client_kwargs", {})}
    return [str(flat.get(name)) for name in ("endpoint_url", "host", "port", "account_name")]


@contextmanager
def translate_errors(shown: str) -> Iterator[None]:
    """Translate a client's errors. Only their type is kept, as a message may quote credentials."""
    try:
        yield
    except (ShardyardError, TransientError):
        raise
    except FileNotFoundError:
        raise AbsentError(f"{shown} does not exist. Correct the dataset's `source`.") from None
    except TypeError:
        raise UsageError(f"The `storage_options` do not suit {shown}. Check their names.") from None
    except Exception as error:
        kind, status = type(error).__name__, response_of(error)[0]
        if isinstance(error, PermissionError) or is_auth_error(kind):
            raise DeniedError.of(shown, kind) from None
        if status in (401, 403):
            raise DeniedError.of(shown, status) from None
        raise TransientError(f"Reading {shown} failed ({kind})") from None
