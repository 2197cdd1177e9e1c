"""One GET of a range, over connections that stay open."""

import logging
import os
import re
import socket
import ssl
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from shardyard_store.errors import StoreError
from shardyard_store.io.folder import CHUNK
from shardyard_store.io.remote import Piece
from shardyard_store.io.retry import TRANSIENT_STATUS, TransientError, read_timeout, retry_after
from shardyard_store.io.socket_client import Connections, Unusual, UnusualFailure

_OPEN_CONNECTIONS = 256
_BUNDLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_PLAIN_TARGET = re.compile(r"/[!$-~]*")
_REDIRECTS_ONLY = urllib3.Retry(
    None, connect=0, read=0, redirect=5, status=0, other=0, respect_retry_after_header=False
)

_unusual: set[str] = set()
"""The origins that have once given an answer which only urllib3 can read."""

# urllib3 logs whole URLs, with their signatures. Others' requests are logged as before.
_asking = ContextVar("asking", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda record: not _asking.get())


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
    target = url[len(origin) :]
    usual = origin not in _unusual and _PLAIN_TARGET.fullmatch(target)  # urllib3 quotes the rest
    if size is not None and usual and (direct := _direct(os.getpid(), origin)):
        try:
            return _get_directly(direct, origin, target, asked, offset, size)
        except UnusualFailure:
            pass
        except Unusual:
            _unusual.add(origin)
    token = _asking.set(True)
    try:
        reply = _pool(os.getpid(), origin).request(
            "GET",
            url,
            headers=asked,
            preload_content=False,
            retries=_REDIRECTS_ONLY,
            timeout=read_timeout(),
        )
        try:
            return _piece(reply, offset, size)
        finally:
            if not reply.isclosed():  # type: ignore[attr-defined]
                reply.close()  # what is left of the body would be taken for the next reply
            reply.release_conn()
    except urllib3.exceptions.HTTPError as error:
        cause = getattr(error, "reason", None) or error
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            raise _not_trusted(origin) from None
        if isinstance(cause, urllib3.exceptions.NewConnectionError):
            raise TransientError(f"no connection to {origin} can be made") from None
        if isinstance(cause, urllib3.exceptions.TimeoutError):
            raise TransientError(f"{origin} does not answer in time") from None
        raise TransientError(f"the connection to {origin} broke off") from None
    finally:
        _asking.reset(token)


def _get_directly(
    direct: Connections, origin: str, target: str, asked: Mapping[str, str], offset: int, size: int
) -> Piece:
    lines = "".join([f"{name}: {value}\r\n" for name, value in asked.items()])
    host = origin.partition("://")[2]
    request = f"GET {target} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: shardyard\r\n{lines}\r\n"
    try:
        status, headers, body = direct.ask(request.encode(), size, read_timeout())
    except ssl.SSLCertVerificationError:
        raise _not_trusted(origin) from None
    except TimeoutError:
        raise TransientError(f"{origin} does not answer in time") from None
    except (ConnectionRefusedError, socket.gaierror):
        raise TransientError(f"no connection to {origin} can be made") from None
    except OSError:
        raise TransientError(f"the connection to {origin} broke off") from None
    if status == 206:
        return _partial(headers, body, offset, size)
    if status == 200:
        data = body[offset : offset + size]
        return Piece(data, len(body), _stamp(headers, len(body)), ranged=False)
    return _failure(status, headers, body, offset)


def _piece(reply: urllib3.BaseHTTPResponse, offset: int, size: int | None) -> Piece:
    status, headers = reply.status, reply.headers
    if status == 206:
        return _partial(headers, reply.read(), offset, size)
    if status == 200:
        length = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        total = int(length) if length.isdigit() else None
        while offset and (passed := reply.read(min(offset, CHUNK))):
            offset -= len(passed)
        data = reply.read(size)
        if size is not None and len(data) < size:
            reply.read()  # which raises if the body was cut off
        return Piece(data, total, _stamp(headers, total), ranged=False)
    return _failure(status, headers, reply.read(1 << 16), offset)


def _partial(headers: Mapping[str, str], data: bytes, offset: int, size: int | None) -> Piece:
    found = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if not found or (int(found[1]), int(found[2])) != (offset, offset + len(data) - 1):
        raise TransientError("it sends another range than the one asked for", answered=True)
    total = int(found[3]) if found[3] != "*" else None
    ends = [end for end in (total, size and offset + size) if end is not None]
    if ends and offset + len(data) != min(ends):
        raise TransientError("it sends less or more than was asked for", answered=True)
    return Piece(data, total, _stamp(headers, total))


def _stamp(headers: Mapping[str, str], total: int | None) -> str:
    mark = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified", "")
    return mark and f"{mark} {total}"


def _failure(status: int, headers: Mapping[str, str], body: bytes, offset: int) -> Piece:
    if status == 416:  # the file ends before the range starts
        return Piece(b"", None if offset else 0, "")
    if status in TRANSIENT_STATUS:
        raise TransientError(f"it answers {status}", retry_after(headers), answered=True)
    raise Refused(status, body)


def _not_trusted(origin: str) -> StoreError:
    return StoreError(
        f"The certificate of {origin} is not trusted. SSL_CERT_FILE can name your own."
    )


@lru_cache(64)
def _direct(process: int, origin: str) -> Connections | None:
    """None if there is a proxy to go through."""
    parts = urlsplit(origin)
    if not parts.hostname or not origin.isascii() or _proxy(origin):
        return None
    secure = parts.scheme == "https"
    port = parts.port or (443 if secure else 80)
    return Connections(parts.hostname, port, secure=secure, bundle=_bundle())


def _bundle() -> str | None:
    return next(filter(None, map(os.environ.get, _BUNDLES)), None)


def _proxy(origin: str) -> str | None:
    scheme, _, host = origin.partition("://")
    return proxy if (proxy := getproxies().get(scheme)) and not proxy_bypass(host) else None


@lru_cache(64)
def _pool(process: int, origin: str) -> urllib3.PoolManager:
    """One for each process, as a forked worker must not use its parent's connections."""
    bundle = _bundle()
    if proxy := _proxy(origin):
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=parts.auth) if parts.auth else None
        return urllib3.ProxyManager(
            parts.url, proxy_headers=login, maxsize=_OPEN_CONNECTIONS, ca_certs=bundle
        )
    return urllib3.PoolManager(maxsize=_OPEN_CONNECTIONS, ca_certs=bundle)
