"""The usual request for a range, at a fraction of urllib3's CPU time.

A full shuffle makes one for each sample. Only a plain answer is read here: one with a length, that
is the range, an error or a small whole file. For any other, the caller asks again through urllib3.
"""

import re
import socket
import ssl
from functools import cache
from typing import NamedTuple

_MOST_IDLE = 256
_LONGEST_HEAD = 1 << 16
_LONGEST_OTHER = 1 << 20
_STATUS = re.compile(r"HTTP/1\.([01]) (200|206|[45]\d\d)(?: |$)")
_LONGEST_LENGTH = 19


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    """By names in lower case."""
    body: bytes


class Unusual(Exception):
    """An answer that takes a whole HTTP client."""


class UnusualFailure(Unusual):
    """It says nothing of the server's other answers: S3 sends its errors in chunks."""


class Connections:
    """To one server, from one process. Threads may share them."""

    def __init__(self, host: str, port: int, *, secure: bool, bundle: str | None) -> None:
        self._address = (host, port)
        self._secure = secure
        self._bundle = bundle
        self._idle: list[socket.socket] = []

    def __del__(self) -> None:
        for each in self._idle:
            each.close()

    def ask(self, request: bytes, most: int, timeout: float) -> Reply:
        """The answer to a request for `most` bytes. Raises OSError or Unusual."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._exchange(self._connect(timeout), request, most)
        if connection.gettimeout() != timeout:
            connection.settimeout(timeout)
        try:
            return self._exchange(connection, request, most)
        except _NoAnswer:  # the server had closed it as idle, which is no failure
            return self._exchange(self._connect(timeout), request, most)

    def _connect(self, timeout: float) -> socket.socket:
        connection = socket.create_connection(self._address, timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._secure:
            return connection
        return _context(self._bundle).wrap_socket(connection, server_hostname=self._address[0])

    def _exchange(self, connection: socket.socket, request: bytes, most: int) -> Reply:
        try:
            reply, stays_open = _exchange(connection, request, most)
        except BaseException:
            connection.close()
            raise
        if stays_open and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()
        return reply


class _NoAnswer(ConnectionError):
    pass


def _exchange(connection: socket.socket, request: bytes, most: int) -> tuple[Reply, bool]:
    try:
        connection.sendall(request)
        start = connection.recv(_LONGEST_HEAD)
    except (ConnectionError, ssl.SSLEOFError):
        start = b""
    if not start:
        raise _NoAnswer
    while (end := start.find(b"\r\n\r\n")) < 0:
        if len(start) > _LONGEST_HEAD:
            raise Unusual
        start += _more(connection, _LONGEST_HEAD)
    first, *lines = start[:end].decode("latin-1").split("\r\n")
    if not (found := _STATUS.match(first)):
        raise Unusual
    status = int(found[2])
    headers: dict[str, str] = {}
    for line in lines:
        name, _, value = line.partition(":")
        name, value = name.lower(), value.strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    length = headers.get("content-length", "")
    if (
        not (length.isdecimal() and len(length) <= _LONGEST_LENGTH)
        or "transfer-encoding" in headers
        or "content-encoding" in headers
        or int(length) > (most if status == 206 else _LONGEST_OTHER)
    ):
        raise Unusual if status < 400 else UnusualFailure
    parts = [start[end + 4 :]]
    left = int(length) - len(parts[0])
    if left < 0:
        raise Unusual
    while left:
        parts.append(_more(connection, left))
        left -= len(parts[-1])
    stays_open = found[1] == "1" and "close" not in headers.get("connection", "").lower()
    return Reply(status, headers, b"".join(parts)), stays_open


def _more(connection: socket.socket, most: int) -> bytes:
    if not (data := connection.recv(min(most, 1 << 20))):
        raise ConnectionResetError
    return data


@cache
def _context(bundle: str | None) -> ssl.SSLContext:
    """Loading the certificates takes longer than a request."""
    return ssl.create_default_context(cafile=bundle)
