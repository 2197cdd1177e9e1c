"""Reading a byte range of a store's file over HTTP, and checking that it is the right range.

Most requests go through the fast socket client. The general client takes over for whole files,
proxies, redirects and any response that the socket client does not support.
"""

import os
import re
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from urllib3 import BaseHTTPResponse

from shardyard_store.errors import StoreError
from shardyard_store.io.folder import CHUNK_SIZE
from shardyard_store.io.http import Client, Origin, RefusedError, find_proxy
from shardyard_store.io.remote import FileRange
from shardyard_store.io.retry import TransientError, is_transient, read_timeout
from shardyard_store.io.socket_client import (
    ResponseParser,
    SocketClient,
    UnsupportedErrorBody,
    UnsupportedResponse,
)

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+|-1)/(\d+|\*)")  # Azurite ends an empty file at -1
_NEEDS_NO_QUOTING = re.compile(r"/[!$-~]*")

_needs_general_client: set[str] = set()
"""The origins that have sent a response which the socket client does not support."""

_cached_proxy = lru_cache(64)(find_proxy)  # searching the environment costs as much as a request


@dataclass(unsafe_hash=True)
class StoreClient(Client):
    ca_variables: tuple[str, ...] = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
    bundle: str | None = None
    """A CA bundle that counts before the variables."""
    error = StoreError

    def ca_bundle(self) -> str | None:
        return self.bundle or super().ca_bundle()

    def proxy(self, origin: Origin) -> str | None:
        return _cached_proxy(origin)


_client = StoreClient()


def get_range(
    url: str,
    offset: int,
    size: int | None,
    extra: Mapping[str, str] = {},
    http: StoreClient = _client,
) -> FileRange:
    """Make one attempt, reading to the end if `size` is None. Raises TransientError or Refused."""
    headers, origin = _headers(extra, offset, size), _origin(url)
    if size is not None and (client := _simple_client(url, origin, http)):
        try:
            return _get_by_socket(client, _request(url, origin, headers), offset, size)
        except OSError as error:
            raise http.explain(error, origin) from None
        except UnsupportedErrorBody:
            pass
        except UnsupportedResponse:
            _needs_general_client.add(origin)
    with http.request("GET", url, headers, shown=origin, timeout=read_timeout()) as (reply, far):
        return _read_response(reply, offset, size)._replace(redirected=far)


def find_redirect(url: str, headers: Mapping[str, str]) -> str | None:
    """The URL that finally serves a file, or None if the server refuses.

    It asks for the whole file and reads nothing, since a signature may cover method and range.
    """
    origin = _origin(url)
    with _client.request("GET", url, headers, shown=origin, timeout=read_timeout()) as (reply, far):
        return reply.url if far or reply.status == 200 else None


class PendingRange:
    """A request that was sent, and whose reply is collected without ever waiting."""

    def __init__(self, client: SocketClient, connection: socket.socket, offset: int, size: int):
        self.descriptor = connection.fileno()
        self._client, self._connection = client, connection
        self._span = offset, size
        self._parser = ResponseParser(size)
        self._released = False

    def receive(self) -> bytes | None:
        """The range's bytes, once all have arrived. Raises for anything else: then `close`."""
        try:
            while (response := self._parser.receive(self._connection)) is None:
                pass
        except (BlockingIOError, ssl.SSLWantReadError):
            return None
        if response.status != 206:
            raise UnsupportedResponse
        data = _checked_range(response.headers, response.body, *self._span).data
        self._client.release(self._connection, self._parser.keep_alive)
        self._released = True
        return data

    def close(self) -> None:
        """Drop the connection, unless it has gone back to the idle ones."""
        if not self._released:
            self._connection.close()


def start_range(
    url: str, offset: int, size: int, extra: Mapping[str, str], http: StoreClient
) -> PendingRange | None:
    """Send a request on an idle connection, if there is one."""
    client = _simple_client(url, origin := _origin(url), http)
    if not client or not (connection := client.take_idle(0.0)):
        return None
    try:
        connection.sendall(_request(url, origin, _headers(extra, offset, size)))
    except OSError:
        connection.close()
        return None
    return PendingRange(client, connection, offset, size)


def _origin(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def _headers(extra: Mapping[str, str], offset: int, size: int | None) -> dict[str, str]:
    headers = {**extra, "Accept-Encoding": "identity"}
    if size is None:
        headers["Cache-Control"] = "no-cache"  # pointers and manifests are overwritten in place
    if offset or size is not None:
        headers["Range"] = f"bytes={offset}-{'' if size is None else offset + size - 1}"
    return headers


def _simple_client(url: str, origin: str, http: StoreClient) -> SocketClient | None:
    if origin in _needs_general_client or not _NEEDS_NO_QUOTING.fullmatch(url, len(origin)):
        return None
    return _socket_client(os.getpid(), origin, http)


def _request(url: str, origin: str, headers: Mapping[str, str]) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    target, host = url[len(origin) :], origin.partition("://")[2]
    return f"GET {target} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: shardyard\r\n{lines}\r\n".encode()


def _get_by_socket(client: SocketClient, request: bytes, offset: int, size: int) -> FileRange:
    status, headers, body = client.send(request, size, read_timeout())
    if status == 206:
        return _checked_range(headers, body, offset, size)
    if status == 200:
        data = body[offset : offset + size]
        return FileRange(data, len(body), _stamp(headers, len(body)), supports_ranges=False)
    return _handle_error_status(status, headers, body, offset)


def _read_response(response: BaseHTTPResponse, offset: int, size: int | None) -> FileRange:
    status, headers = response.status, response.headers
    if status == 206:
        return _checked_range(headers, response.read(), offset, size)
    if status == 200:
        length = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        total = int(length) if length.isdigit() else None
        while offset and (skipped := response.read(min(offset, CHUNK_SIZE))):
            offset -= len(skipped)
        data = response.read(size)
        if size is not None and len(data) < size:
            response.read()  # raises if the body was truncated
        return FileRange(data, total, _stamp(headers, total), supports_ranges=False)
    return _handle_error_status(status, headers, response.read(1 << 16), offset)


def _checked_range(
    headers: Mapping[str, str], data: bytes, offset: int, size: int | None
) -> FileRange:
    found = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if not found or (int(found[1]), int(found[2])) != (offset, offset + len(data) - 1):
        raise TransientError("it sends the wrong range", answered=True)
    total = int(found[3]) if found[3] != "*" else None
    ends = [end for end in (total, size and offset + size) if end is not None]
    if ends and offset + len(data) != min(ends):
        raise TransientError("it sends the wrong number of bytes", answered=True)
    return FileRange(data, total, _stamp(headers, total))


def _stamp(headers: Mapping[str, str], total: int | None) -> str:
    validator = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified", "")
    return validator and f"{validator} {total}"


def _handle_error_status(
    status: int, headers: Mapping[str, str], body: bytes, offset: int
) -> FileRange:
    if status == 416:  # the file ends before the range starts
        return FileRange(b"", None if offset else 0, "")
    if is_transient(status):
        raise TransientError.from_status("it", status, headers)
    raise RefusedError(status, body)


@lru_cache(64)
def _socket_client(process: int, origin: str, http: StoreClient) -> SocketClient | None:
    """This process's client for `origin`, or None if only the general client can reach it."""
    try:
        parts = Origin.of(origin)
    except ValueError:
        return None
    if not origin.isascii() or http.proxy(parts):
        return None
    secure = parts.scheme == "https"
    return SocketClient(parts.host, parts.port, secure=secure, bundle=http.ca_bundle())
