"""A stand-in for S3 on loopback, which serves a folder's files after a delay.

A real store's CPU time is not the training node's, so this one spends as little as it can: it has
one thread, knows GET and HEAD alone, checks no signature, and leaves the copying to the kernel.
"""

import os
import re
import selectors
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote

_REQUEST = re.compile(r"(GET|HEAD) /[^/ ]+/([^? ]*)")
_RANGE = re.compile(r"\r\nrange: *bytes=(\d+)-(\d*)", re.IGNORECASE)
_MORE = getattr(socket, "MSG_MORE", 0)
_TICK = 0.002
"""Waking up for each request would cost more than answering it. Ticks only add to the delay."""
_MAX_INLINE_BYTES = 1 << 20
"""A longer reply gets a thread, since its reader may be slow."""


class FileServer:
    """Every bucket holds the files that are in `folder` at the start."""

    def __init__(self, folder: Path, delay: float) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.delay = delay
        self.requests: list[str] = []
        self._files = {
            path.relative_to(folder).as_posix(): (os.open(path, os.O_RDONLY), path.stat().st_size)
            for path in folder.rglob("*")
            if path.is_file()
        }
        self._marks = f'ETag: "0"\r\nLast-Modified: {formatdate(usegmt=True)}\r\n'
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._due: deque[tuple[float, socket.socket, str]] = deque()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select(0 if self._due else None):
                if key.data:
                    self._receive(*key.data)
                else:
                    connection, _ = self._listener.accept()
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._selector.register(connection, key.events, (connection, bytearray()))
                    break
            else:
                time.sleep(_TICK)
            while self._due and self._due[0][0] <= time.monotonic():
                with suppress(OSError):
                    self._answer(*self._due.popleft()[1:])

    def _receive(self, connection: socket.socket, head: bytearray) -> None:
        more = b""
        with suppress(ConnectionError):
            head += (more := connection.recv(1 << 12))
        if not more:
            self._selector.unregister(connection)
            connection.close()
        elif head.endswith(b"\r\n\r\n"):
            self._due.append((time.monotonic() + self.delay, connection, head.decode("latin-1")))
            head.clear()

    def _answer(self, connection: socket.socket, head: str) -> None:
        asked = _REQUEST.match(head)
        self.requests.append(name := unquote(asked[2]) if asked else "")
        if name not in self._files:
            connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        descriptor, size = self._files[name]
        start, end, status = 0, size, "200 OK"
        if span := _RANGE.search(head):
            start, end = int(span[1]), min(size, int(span[2] or size) + 1)
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{end - 1}/{size}"
        reply = f"HTTP/1.1 {status}\r\n{self._marks}Content-Length: {end - start}\r\n\r\n"
        if head.startswith("HEAD") or start == end:
            connection.sendall(reply.encode())
            return
        connection.sendall(reply.encode(), _MORE)
        if end - start <= _MAX_INLINE_BYTES:
            _send(connection, descriptor, start, end)
        else:
            arguments = connection, descriptor, start, end
            threading.Thread(target=_send, args=arguments, daemon=True).start()


def _send(connection: socket.socket, descriptor: int, start: int, end: int) -> None:
    with suppress(OSError):
        while start < end:
            start += os.sendfile(connection.fileno(), descriptor, start, end - start)
