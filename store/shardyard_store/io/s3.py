"""S3 and its look-alikes. Reads go over signed URLs, at a fraction of the client's CPU time."""

import os
import time
from typing import Any, NamedTuple

from shardyard_store.errors import MissingError, needs_extra
from shardyard_store.io import http
from shardyard_store.io.objects import ObjectFolder
from shardyard_store.io.remote import Piece, RemoteFolder, Stat
from shardyard_store.io.retry import read_timeout
from shardyard_store.io.s3_signer import Signer

_SIGNED_FOR = 3600
_MOST_SIGNED = 100_000
_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_PROFILE",
    "SHARDYARD_TIMEOUT",
)


class _Learnt(NamedTuple):
    signer: Signer
    signed: float
    settings: tuple[object, ...]


class S3Folder(ObjectFolder):
    cure = "Check the network, and AWS_ENDPOINT_URL if the server is not AWS."
    denied_cure = (
        "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and that they may get "
        "and list objects there; a build must also put and delete them."
    )

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._signed: dict[str, tuple[str, float]] = {}
        self._signer: _Learnt | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_signed": {}, "_signer": None}

    def stat(self, name: str) -> Stat | None:
        return RemoteFolder.stat(self, name)

    def signed_url(self, name: str) -> str:
        """A secret. Signing asks the server nothing."""
        return self._signed_as_before(name) or self._signed_anew(name)

    def _signed_as_before(self, name: str) -> str | None:
        oldest = time.time() - _SIGNED_FOR / 2
        url, signed = self._signed.get(name, ("", 0.0))
        if signed > oldest:
            return url
        if (known := self._signer) and known.signed > oldest and known.settings == self._settings():
            return self._remember(name, known.signer.sign(name), known.signed)
        return None

    def _signed_anew(self, name: str) -> str:
        path, now = self._path(name), time.time()
        url, secret = self._call(lambda client: (client.sign(path, _SIGNED_FOR), _secret(client)))
        signer = Signer.like(url, name, secret)
        self._signer = _Learnt(signer, now, self._settings()) if signer else None
        return self._remember(name, url, now)

    def _remember(self, name: str, url: str, signed: float) -> str:
        if len(self._signed) >= _MOST_SIGNED:
            self._signed.clear()
        self._signed[name] = url, signed
        return url

    def _get(self, name: str, offset: int, size: int | None) -> Piece:
        url = self._signed_as_before(name)
        while True:
            try:
                return http.get(url or self._signed_anew(name), offset, size)
            except http.Refused as refusal:
                self._signed.pop(name, None)
                if refusal.code == "NoSuchBucket":
                    raise self._no_bucket() from None
                if refusal.status == 404:
                    raise MissingError(self.where(name)) from None
                if not url:
                    raise self._refused(refusal.status, refusal.code) from None
            url = None  # a signature ends with the temporary credentials that made it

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
        client.retries = 1  # one policy, that of `persist`, bounds the time
        return client


def _secret(client: Any) -> str:
    """The key that the client signs with. Without it, the client signs every URL itself."""
    from fsspec.asyn import sync

    try:
        credentials = client.s3._get_credentials()
        return str(sync(client.loop, credentials.get_frozen_credentials).secret_key)
    except AttributeError:  # it is anonymous, or botocore has changed
        return ""
