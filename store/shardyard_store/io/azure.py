"""A folder in Azure Blob Storage.

adlfs finds the credentials, and Azure's SDK makes the requests: adlfs cuts a name at '#', and
reports a missing container as an empty one.
"""

import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

from shardyard_store.errors import UsageError, needs_extra
from shardyard_store.io.cloud import CloudFolder, ReadAccess, Upload, cached, run
from shardyard_store.io.folder import Entry
from shardyard_store.io.http_ranges import StoreClient
from shardyard_store.io.remote import Stat
from shardyard_store.io.retry import read_timeout

_ACCESS_LIFETIME = 1800
_CLOCK_SKEW = timedelta(minutes=15)
_SCOPE = "https://storage.azure.com/.default"


class _BlockUpload(Upload):
    """An upload in blocks. Each is named by its hash, so two writers never mix their bytes."""

    async def send(self, client: Any, number: int, offset: int, data: bytes) -> object:
        block = hashlib.sha256(data).hexdigest()
        await _blob(client, self.path).stage_block(block, data, **_options())
        return block

    async def finish(self, client: Any, parts: list[Any]) -> None:
        await _blob(client, self.path).commit_block_list(parts, **_options())


class AzureFolder(CloudFolder):
    denied_fix = (
        "Check AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY or `az login`, and that "
        "they may read and list blobs there; a build must also write and delete them."
    )
    variables = ("AZURE_",)
    upload = _BlockUpload
    no_bucket_codes = ("ContainerNotFound",)
    rotation_errors = (
        "InvalidAuthenticationInfo",
        "ClientAuthenticationError",
        "CredentialUnavailableError",
    )

    def stat(self, name: str) -> Stat | None:
        if (found := super().stat(name)) and not found.size:
            blob = self._on_blob(name, lambda blob: blob.get_blob_properties(**_options()))
            return found if blob and not _is_folder(blob) else None
        return found

    def names(self, folder: str) -> list[str]:
        return sorted({name.rstrip("/") for name, _ in self._list(folder, "walk_blobs")} - {""})

    def walk(self, folder: str) -> Iterator[Entry]:
        for name, blob in self._list(folder, "list_blobs"):
            if not _is_folder(blob):
                name = f"{folder}/{name}".lstrip("/")
                yield Entry(name, blob.size, blob.last_modified.timestamp())

    def remove(self, names: Iterable[str]) -> None:
        self.map(lambda name: self._on_blob(name, lambda b: b.delete_blob(**_options())), names)

    def _list(self, folder: str, method: str) -> list[tuple[str, Any]]:
        """The blobs in a folder, each with its name from there on."""
        container, _, prefix = f"{self._path(folder)}/".partition("/")

        async def listing(client: Any) -> list[tuple[str, Any]]:
            pages = getattr(client.service_client.get_container_client(container), method)
            blobs = pages(prefix or None, include=["metadata"], **_options())
            return [(blob.name.removeprefix(prefix), blob) async for blob in blobs]

        return list(self._call(lambda client: run(client, lambda: listing(client))))

    def _on_blob(self, name: str, work: Callable[[Any], Awaitable[Any]]) -> Any:
        """Run `work(blob)` with retries. None if there is no such blob."""
        path = self._path(name)
        return self._call(lambda c: run(c, lambda: work(_blob(c, path))), missing=None)

    async def _put(self, client: Any, path: str, data: bytes, *, replace: bool) -> None:
        from azure.core.exceptions import ResourceExistsError

        try:
            await _blob(client, path).upload_blob(data, overwrite=replace, **_options())
        except ResourceExistsError as error:
            if getattr(error, "error_code", "") == "BlobAlreadyExists":
                raise FileExistsError(path) from None
            raise

    def _new_access(self, client: Any) -> ReadAccess:
        from azure.storage.blob import generate_container_sas

        service, container = client.service_client, self._path("").partition("/")[0]
        account, _, query = service.url.partition("?")  # the query is the user's signature
        credential, expires = service.credential, time.time() + _ACCESS_LIFETIME
        headers = {"x-ms-version": service.api_version}
        if hasattr(credential, "get_token"):
            token = run(client, lambda: credential.get_token(_SCOPE))
            headers["Authorization"] = f"Bearer {token.token}"
            expires = min(expires, token.expires_on - 60)
        elif hasattr(credential, "account_key"):
            query = generate_container_sas(
                credential.account_name,
                container,
                credential.account_key,
                permission="r",
                start=datetime.now(UTC) - _CLOCK_SKEW,
                expiry=datetime.fromtimestamp(expires, UTC) + _CLOCK_SKEW,
            )
        elif credential:
            query = credential.signature.lstrip("?")

        def url_of(name: str) -> str:
            return f"{account.rstrip('/')}/{quote(self._path(name))}{query and '?'}{query}"

        return ReadAccess(cached(url_of), headers, expires, StoreClient(()))

    def _path(self, name: str) -> str:
        host, _, path = super()._path(name).partition("/")
        if "@" not in host and "." in host:  # it names the account alone
            return path
        return f"{host.partition('@')[0]}/{path}".rstrip("/")

    def _settings(self) -> tuple[object, ...]:
        return self.location.split("/")[2].rpartition("@")[2], *super()._settings()

    def _connect(self) -> Any:
        with needs_extra("azure", "A store in Azure"):
            import adlfs  # noqa: F401

        try:
            return super()._connect()
        except ValueError:
            raise UsageError(
                f"No valid Azure account is named for {self}. Write "
                "abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH, or set "
                "AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING."
            ) from None


def _blob(client: Any, path: str) -> Any:
    return client.service_client.get_blob_client(*path.split("/", 1))


def _options() -> dict[str, float]:
    """The options that turn the client's retries off, since `io.retry` does the retrying."""
    return {"retry_total": 0, "connection_timeout": read_timeout(), "read_timeout": read_timeout()}


def _is_folder(blob: Any) -> bool:
    """An account with a hierarchical namespace lists folders as empty blobs, as some tools do."""
    metadata = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return blob.name.endswith("/") or "true" in map(metadata.get, ("hdi_isfolder", "is_directory"))
