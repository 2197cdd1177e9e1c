"""A minimal HTTP client for range requests, which needs a fraction of urllib3's CPU time.

A full shuffle makes one request for each sample. This client reads only responses that have a
Content-Length and hold the range, an error or a small whole file. For any other response, the
caller repeats the request with the general client.
"""

import os
import re
import socket
import ssl
from functools import cache
from typing import NamedTuple

_MAX_IDLE_CONNECTIONS = 256
_MAX_HEADER_SIZE = 1 << 16
_USUAL_HEADER_SIZE = 1 << 11
_MAX_RECEIVE = 1 << 20
_MAX_OTHER_BODY_SIZE = 1 << 20
_STATUS = re.compile(r"HTTP/1\.([01]) (200|206|[45]\d\d)(?: |$)")
_MAX_LENGTH_DIGITS = 19


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    """The header names are in lower case."""
    body: bytes


class UnsupportedResponse(Exception):
    """A response that needs the general HTTP client."""


class UnsupportedErrorBody(UnsupportedResponse):
    """An unsupported error response. Other responses may be fine: S3 chunks only its errors."""


class SocketClient:
    """One process's keep-alive connections to one server. Threads may share the client."""

    def __init__(self, host: str, port: int, *, secure: bool, bundle: str | None) -> None:
        self._address = (host, port)
        self._secure = secure
        self._bundle = bundle
        self._idle: list[socket.socket] = []

    def __del__(self) -> None:
        for each in self._idle:
            each.close()

    def send(self, request: bytes, max_size: int, timeout: float) -> Response:
        """Send a request for up to `max_size` bytes. Raises OSError or UnsupportedResponse."""
        if (connection := self.take_idle(timeout)) is None:
            return self._exchange(self._connect(timeout), request, max_size)
        try:
            return self._exchange(connection, request, max_size)
        except _NoResponse:  # the server had closed the idle connection, which is normal
            return self._exchange(self._connect(timeout), request, max_size)

    def take_idle(self, timeout: float) -> socket.socket | None:
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        if connection.gettimeout() != timeout:
            connection.settimeout(timeout)
        return connection

    def release(self, connection: socket.socket, keep_alive: bool) -> None:
        if keep_alive and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    def _connect(self, timeout: float) -> socket.socket:
        connection = socket.create_connection(self._address, timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._secure:
            return connection
        return _tls_context(self._bundle).wrap_socket(connection, server_hostname=self._address[0])

    def _exchange(self, connection: socket.socket, request: bytes, max_size: int) -> Response:
        try:
            response, keep_alive = _exchange(connection, request, max_size)
        except BaseException:
            connection.close()
            raise
        self.release(connection, keep_alive)
        return response


class _NoResponse(ConnectionError):
    pass


class ResponseParser:
    """Reads one response from a connection, a packet at a time."""

    def __init__(self, max_size: int) -> None:
        self._parts: list[bytes] = []
        self.keep_alive = False
        self._max_size = max_size
        self._head: tuple[int, dict[str, str]] | None = None
        self._left = max_size + _USUAL_HEADER_SIZE

    def receive(self, connection: socket.socket) -> Response | None:
        """Receive once. Return the response if that completes it."""
        try:
            data = connection.recv(min(self._left, _MAX_RECEIVE))
        except (ConnectionError, ssl.SSLEOFError):
            data = b""
        if not data:
            raise ConnectionResetError if self._parts else _NoResponse(0, "no response")
        if self._head:
            self._parts.append(data)
            self._left -= len(data)
        else:
            self._parts = [data := b"".join([*self._parts, data])]
            if (end := data.find(b"\r\n\r\n")) < 0:
                if len(data) > _MAX_HEADER_SIZE:
                    raise UnsupportedResponse
                return None
            self._head = self._parse_head(data[:end].decode("latin-1"))
            self._parts = [data[end + 4 :]]
            self._left = int(self._head[1]["content-length"]) - len(self._parts[0])
            if self._left < 0:
                raise UnsupportedResponse
        return None if self._left else Response(*self._head, b"".join(self._parts))

    def _parse_head(self, head: str) -> tuple[int, dict[str, str]]:
        first, *lines = head.split("\r\n")
        if not (found := _STATUS.match(first)):
            raise UnsupportedResponse
        status = int(found[2])
        headers: dict[str, str] = {}
        for line in lines:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        length = headers.get("content-length", "")
        if (
            not (length.isdecimal() and len(length) <= _MAX_LENGTH_DIGITS)
            or "transfer-encoding" in headers
            or "content-encoding" in headers
            or int(length) > (self._max_size if status == 206 else _MAX_OTHER_BODY_SIZE)
        ):
            raise UnsupportedResponse if status < 400 else UnsupportedErrorBody
        self.keep_alive = found[1] == "1" and "close" not in headers.get("connection", "").lower()
        return status, headers


def _exchange(connection: socket.socket, request: bytes, max_size: int) -> tuple[Response, bool]:
    try:
        connection.sendall(request)
    except (ConnectionError, ssl.SSLEOFError):
        raise _NoResponse(0, "no response") from None
    parser = ResponseParser(max_size)
    while (response := parser.receive(connection)) is None:
        pass
    return response, parser.keep_alive


@cache
def _tls_context(bundle: str | None) -> ssl.SSLContext:
    """Cached, because loading the certificates takes longer than a request."""
    if bundle and os.path.isdir(bundle):
        return ssl.create_default_context(capath=bundle)
    return ssl.create_default_context(cafile=bundle)
