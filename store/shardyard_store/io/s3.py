"""A folder in S3 or a compatible server. Reads use signed URLs, which cost less CPU than s3fs."""

import os
import time
from typing import Any, NamedTuple

from shardyard_store.errors import MissingError, needs_extra
from shardyard_store.io.http import RefusedError
from shardyard_store.io.http_ranges import get_range
from shardyard_store.io.object_store import ObjectFolder
from shardyard_store.io.remote import FileRange, RemoteFolder, Stat
from shardyard_store.io.retry import read_timeout
from shardyard_store.io.s3_signer import Signer

_URL_LIFETIME = 3600
_MAX_CACHED_URLS = 100_000
_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_PROFILE",
    "SHARDYARD_TIMEOUT",
)


class _CachedSigner(NamedTuple):
    signer: Signer
    signed_at: float
    settings: tuple[object, ...]


class S3Folder(ObjectFolder):
    fix = "Check the network, and AWS_ENDPOINT_URL if the server is not AWS."
    denied_fix = (
        "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and that they may get "
        "and list objects there; a build must also put and delete them."
    )

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._urls: dict[str, tuple[str, float]] = {}
        self._signer: _CachedSigner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_urls": {}, "_signer": None}

    def stat(self, name: str) -> Stat | None:
        return RemoteFolder.stat(self, name)

    def signed_url(self, name: str) -> str:
        """A presigned URL for reading a file. It is a secret. Signing makes no request."""
        return self._sign_from_cache(name) or self._sign_with_client(name)

    def _sign_from_cache(self, name: str) -> str | None:
        oldest = time.time() - _URL_LIFETIME / 2
        url, signed = self._urls.get(name, ("", 0.0))
        if signed > oldest:
            return url
        if (
            (cached := self._signer)
            and cached.signed_at > oldest
            and cached.settings == self._settings()
        ):
            return self._cache_url(name, cached.signer.sign(name), cached.signed_at)
        return None

    def _sign_with_client(self, name: str) -> str:
        path, now = self._path(name), time.time()
        url, secret = self._call(lambda client: (client.sign(path, _URL_LIFETIME), _secret(client)))
        signer = Signer.from_url(url, name, secret)
        self._signer = _CachedSigner(signer, now, self._settings()) if signer else None
        return self._cache_url(name, url, now)

    def _cache_url(self, name: str, url: str, signed: float) -> str:
        if len(self._urls) >= _MAX_CACHED_URLS:
            self._urls.clear()
        self._urls[name] = url, signed
        return url

    def _get(self, name: str, offset: int, size: int | None) -> FileRange:
        url = self._sign_from_cache(name)
        while True:
            try:
                return get_range(url or self._sign_with_client(name), offset, size)
            except RefusedError as refusal:
                self._urls.pop(name, None)
                if refusal.code == "NoSuchBucket":
                    raise self._no_bucket_error() from None
                if refusal.status == 404:
                    raise MissingError(self.where(name)) from None
                if not url:
                    raise self._refused_error(refusal.status, refusal.code) from None
            url = None  # sign again: a signature expires with its temporary credentials

    def _path(self, name: str) -> str:
        return f"{self.location.partition('://')[2]}/{name}".rstrip("/")

    def _settings(self) -> tuple[object, ...]:
        return tuple(map(os.environ.get, _SETTINGS))

    def _connect(self) -> Any:
        with needs_extra("s3", "A store in S3"):
            import fsspec
            import s3fs

        config = {
            # Signed URLs would otherwise use version 2, which newer regions refuse.
            "signature_version": "s3v4",
            "connect_timeout": read_timeout(),
            "read_timeout": read_timeout(),
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 32,
        }
        client = s3fs.S3FileSystem(
            config_kwargs=config | fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            # A signed URL is not redirected, so it must be made for the bucket's own region.
            cache_regions=not any(map(os.environ.get, _SETTINGS[:2])),
            max_concurrency=4,
            use_listings_cache=False,
            skip_instance_cache=True,
        )
        client.retries = 1  # only our own retry policy decides how long to keep trying
        return client


def _secret(client: Any) -> str:
    """The client's secret key, or "" if it is unavailable. Then the client signs every URL."""
    from fsspec.asyn import sync

    try:
        credentials = client.s3._get_credentials()
        return str(sync(client.loop, credentials.get_frozen_credentials).secret_key)
    except AttributeError:  # the client is anonymous, or botocore's internals have changed
        return ""
