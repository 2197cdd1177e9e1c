"""One GET of a range, over connections that stay open."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.request import getproxies, proxy_bypass

import urllib3

from shardyard_store.errors import StoreError
from shardyard_store.folders.base import CHUNK
from shardyard_store.folders.patience import PASSING_STATUS, TryAgain, retry_after, silence
from shardyard_store.folders.remote import Piece

_OPEN_CONNECTIONS = 256
_BUNDLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_REDIRECTS_ONLY = urllib3.Retry(
    None, connect=0, read=0, redirect=5, status=0, other=0, respect_retry_after_header=False
)


class Refused(Exception):
    """An answer that asking again will not change."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status)
        self.status = status
        found = re.search(rb"<Code>(\w+)</Code>", body)
        self.code = found[1].decode() if found else ""
        """S3's name for the error. The rest of the body may quote the signature."""


def get(url: str, offset: int, size: int | None, headers: Mapping[str, str] = {}) -> Piece:
    """Raises TryAgain or Refused. The library's messages quote the URL, so none is passed on."""
    asked = {**headers, "Accept-Encoding": "identity"}
    if size is None:
        asked["Cache-Control"] = "no-cache"  # pointers and manifests change under their names
    if offset or size is not None:
        asked["Range"] = f"bytes={offset}-{'' if size is None else offset + size - 1}"
    origin = "/".join(url.split("/", 3)[:3])
    try:
        reply = _pool(os.getpid(), origin).request(
            "GET",
            url,
            headers=asked,
            preload_content=False,
            retries=_REDIRECTS_ONLY,
            timeout=silence(),
        )
        try:
            return _piece(reply, offset, size)
        finally:
            if not reply.isclosed():
                reply.close()  # what is left of the body would be taken for the next reply
            reply.release_conn()
    except urllib3.exceptions.HTTPError as error:
        cause = getattr(error, "reason", None) or error
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            raise StoreError(
                f"The certificate of {origin} is not trusted. SSL_CERT_FILE can name your own."
            ) from None
        if isinstance(cause, urllib3.exceptions.NewConnectionError):
            raise TryAgain(f"no connection to {origin} can be made") from None
        if isinstance(cause, urllib3.exceptions.TimeoutError):
            raise TryAgain(f"{origin} does not answer in time") from None
        raise TryAgain(f"the connection to {origin} broke off") from None


def _piece(reply: urllib3.BaseHTTPResponse, offset: int, size: int | None) -> Piece:
    status, headers = reply.status, reply.headers
    mark = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
    if status == 206:
        data = reply.read()
        found = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        if not found or (int(found[1]), int(found[2])) != (offset, offset + len(data) - 1):
            raise TryAgain("it sends another range than the one asked for", answered=True)
        total = int(found[3]) if found[3] != "*" else None
        ends = [end for end in (total, size and offset + size) if end is not None]
        if ends and offset + len(data) != min(ends):
            raise TryAgain("it sends less or more than was asked for", answered=True)
        return Piece(data, total, mark and f"{mark} {total}")
    if status == 200:
        length = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        total = int(length) if length.isdigit() else None
        while offset and (passed := reply.read(min(offset, CHUNK))):
            offset -= len(passed)
        data = reply.read(size)
        if size is not None and len(data) < size:
            reply.read()  # which raises if the body was cut off
        return Piece(data, total, mark and f"{mark} {total}", ranged=False)
    body = reply.read(1 << 16)
    if status == 416:  # the file ends before the range starts
        return Piece(b"", None if offset else 0, "")
    if status in PASSING_STATUS:
        raise TryAgain(f"it answers {status}", retry_after(headers), answered=True)
    raise Refused(status, body)


@lru_cache(64)
def _pool(process: int, origin: str) -> urllib3.PoolManager:
    """One for each process, as a forked worker must not use its parent's connections."""
    bundle = next(filter(None, map(os.environ.get, _BUNDLES)), None)
    scheme, _, host = origin.partition("://")
    if (proxy := getproxies().get(scheme)) and not proxy_bypass(host):
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=parts.auth) if parts.auth else None
        return urllib3.ProxyManager(
            parts.url, proxy_headers=login, maxsize=_OPEN_CONNECTIONS, ca_certs=bundle
        )
    return urllib3.PoolManager(maxsize=_OPEN_CONNECTIONS, ca_certs=bundle)
