"""A folder in Google Cloud Storage, through its JSON API."""

import inspect
import time
from typing import Any
from urllib.parse import urlencode

from shardyard_store.errors import needs_extra
from shardyard_store.io.cloud import CloudFolder, ReadAccess, Upload, cached
from shardyard_store.io.http_ranges import StoreClient
from shardyard_store.io.retry import read_timeout

_TOKEN_LIFETIME = 180  # gcsfs gives out no token that has less than 300 seconds left


class _ResumableUpload(Upload):
    """The server ignores bytes that it has already, so a part may be sent again whole."""

    parts_at_once = 1

    async def start(self, client: Any) -> None:
        from gcsfs.core import initiate_upload

        self._session = await initiate_upload(client, *self.path.split("/", 1))

    async def send(self, client: Any, number: int, offset: int, data: bytes) -> object:
        from gcsfs.core import upload_chunk

        kind = "application/octet-stream"
        return await upload_chunk(client, self._session, data, offset, self.size, kind)


class GoogleFolder(CloudFolder):
    denied_fix = (
        "Check GOOGLE_APPLICATION_CREDENTIALS or `gcloud auth application-default login`, and that "
        "the account may get and list objects there; a build must also create and delete them."
    )
    variables = ("GOOGLE_", "STORAGE_EMULATOR_HOST")
    upload = _ResumableUpload
    rotation_errors = ("401",)

    def _new_access(self, client: Any) -> ReadAccess:
        headers: dict[str, str] = {}
        client.credentials.apply(headers)
        billed = f"&{urlencode(params)}" if (params := client._get_params({})) else ""
        url_of = cached(lambda name: client.url(self._path(name)) + billed)
        # A token that is bound to a client certificate works only over gcsfs's own connections.
        direct = not getattr(client, "_use_client_cert", False)
        expires = time.time() + _TOKEN_LIFETIME
        return ReadAccess(url_of if direct else None, headers, expires, StoreClient(()))

    def _connect(self) -> Any:
        with needs_extra("gcs", "A store in Google Cloud Storage"):
            import aiohttp

            # The package's default class also speaks gRPC, which does not survive a fork.
            from gcsfs.core import GCSFileSystem

        client = GCSFileSystem(
            requests_timeout=aiohttp.ClientTimeout(
                sock_connect=read_timeout(), sock_read=read_timeout()
            ),
            use_listings_cache=False,
            skip_instance_cache=True,
        )
        # Only our own retry policy decides how long to keep trying.
        client._request = inspect.unwrap(GCSFileSystem._request).__get__(client)
        return client
