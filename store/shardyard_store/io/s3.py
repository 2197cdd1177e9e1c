"""A folder in S3 or a compatible server."""

import os
import time
import uuid
from contextlib import suppress
from typing import Any

from shardyard_store.errors import needs_extra
from shardyard_store.io.cloud import CloudFolder, ReadAccess, Upload, cached, run
from shardyard_store.io.http_ranges import StoreClient
from shardyard_store.io.retry import TransientError, read_timeout
from shardyard_store.io.s3_signer import Signer

_URL_LIFETIME = 3600
_TEMPLATE = "template"


class _MultipartUpload(Upload):
    async def start(self, client: Any) -> None:
        bucket, _, key = self.path.partition("/")
        self._file, self._mark = {"Bucket": bucket, "Key": key}, uuid.uuid4().hex
        metadata = client.s3_additional_kwargs.get("Metadata", {}) | {"upload": self._mark}
        reply = await client._call_s3("create_multipart_upload", **self._file, Metadata=metadata)
        self._upload = self._file | {"UploadId": reply["UploadId"]}

    async def send(self, client: Any, number: int, offset: int, data: bytes) -> object:
        part = {"PartNumber": number + 1}
        reply = await client._call_s3("upload_part", **self._upload, **part, Body=data)
        return part | {"ETag": reply["ETag"]}

    async def finish(self, client: Any, parts: list[Any]) -> None:
        try:
            await client._call_s3(
                "complete_multipart_upload", **self._upload, MultipartUpload={"Parts": parts}
            )
        except FileNotFoundError:
            # An attempt whose reply was lost may have completed it, or may still be at work.
            with suppress(FileNotFoundError):
                found = await client._call_s3("head_object", **self._file)
                if self._mark in found["Metadata"].values():
                    return
            raise TransientError("it has dropped an unfinished upload", answered=True) from None

    async def abort(self, client: Any) -> None:
        await client._call_s3("abort_multipart_upload", **self._upload)


class S3Folder(CloudFolder):
    fix = "Check the network, and AWS_ENDPOINT_URL if the server is not AWS."
    denied_fix = (
        "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and that they may get "
        "and list objects there; a build must also put and delete them."
    )
    variables = ("AWS_",)
    upload = _MultipartUpload
    passing_errors = ("ExpiredToken", "TokenRefreshRequired", "CredentialRetrievalError")
    rotation_errors = (
        *("InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"),
        # A credentials file that is being rewritten gives these.
        *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"),
        *("UnauthorizedSSOTokenError", "TokenRetrievalError"),
    )

    def signed_url(self, name: str) -> str:
        """A presigned URL for reading a file. It is a secret."""
        return self._retry(lambda: self._presign(name))

    def _new_access(self, client: Any) -> ReadAccess:
        expires = time.time() + _URL_LIFETIME / 2
        headers = {"x-amz-request-payer": "requester"} if client.req_kw else {}
        signer = Signer.from_url(self._presign(_TEMPLATE), _TEMPLATE, _secret(client), headers)
        verify = client.client_kwargs.get("verify")
        bundle = client.session.get_config_variable("ca_bundle") if verify is None else verify
        own_settings = (
            verify is False
            or {"proxies", "client_cert"} & client.config_kwargs.keys()
            or {"SSECustomerKey", "ExpectedBucketOwner"} & client.s3_additional_kwargs.keys()
        )
        url_of = None if own_settings else cached(signer.sign if signer else self._presign)
        http = StoreClient(bundle=str(bundle) if bundle and bundle is not True else None)
        return ReadAccess(url_of, headers, expires, http)

    def _presign(self, name: str) -> str:
        path = self._path(name)

        async def presign(client: Any) -> str:
            await client.set_session()
            events = (await client.get_s3(path.partition("/")[0])).meta.events
            events.register("provide-client-params.s3.GetObject", _use_region, "shardyard")
            return str(await client._url(path, _URL_LIFETIME, **client.req_kw))

        return self._attempt(lambda client: run(client, lambda: presign(client)))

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
            cache_regions=not any(map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"))),
            use_listings_cache=False,
            skip_instance_cache=True,
        )
        client.retries = 1  # only our own retry policy decides how long to keep trying
        return client


def _use_region(context: dict[str, Any], **_: Any) -> None:
    """botocore presigns for AWS's global address, which lacks new regions and new buckets."""
    context["use_global_endpoint"] = False


def _secret(client: Any) -> str:
    """The client's secret key, or "" if it is unavailable. Then the client signs every URL."""
    try:
        return str(run(client, client.s3._get_credentials().get_frozen_credentials).secret_key)
    except AttributeError:  # the client is anonymous, or botocore's internals have changed
        return ""
