"""A stand-in for S3 on loopback, which serves a folder's files after a delay.

A real store's CPU time is not the training node's, so this one spends as little as it can: it knows
GET and HEAD alone, checks no signature, and leaves the copying to the kernel.
"""

import os
import re
import socket
import socketserver
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote

_REQUEST = re.compile(r"(GET|HEAD) /[^/ ]+/([^? ]*)")
_RANGE = re.compile(r"\r\nrange: *bytes=(\d+)-(\d*)", re.IGNORECASE)
_MORE = getattr(socket, "MSG_MORE", 0)


class FileServer(socketserver.ThreadingTCPServer):
    """Every bucket holds the files that are in `folder` at the start."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.delay = delay
        self.requests: list[str] = []
        self.files = {
            path.relative_to(folder).as_posix(): (str(path), path.stat().st_size)
            for path in folder.rglob("*")
            if path.is_file()
        }
        self.marks = f'ETag: "0"\r\nLast-Modified: {formatdate(usegmt=True)}\r\n'
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    server: FileServer

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        head = b""
        with suppress(ConnectionError):
            while more := self.request.recv(1 << 16):
                if (head := head + more).endswith(b"\r\n\r\n"):
                    time.sleep(self.server.delay)
                    self._answer(head.decode("latin-1"))
                    head = b""

    def _answer(self, head: str) -> None:
        asked = _REQUEST.match(head)
        self.server.requests.append(name := unquote(asked[2]) if asked else "")
        if name not in self.server.files:
            self.request.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        path, size = self.server.files[name]
        start, end, status = 0, size, "200 OK"
        if span := _RANGE.search(head):
            start, end = int(span[1]), min(size, int(span[2] or size) + 1)
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{end - 1}/{size}"
        reply = f"HTTP/1.1 {status}\r\n{self.server.marks}Content-Length: {end - start}\r\n\r\n"
        if head.startswith("HEAD") or start == end:
            self.request.sendall(reply.encode())
            return
        self.request.sendall(reply.encode(), _MORE)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            while start < end:
                start += os.sendfile(self.request.fileno(), descriptor, start, end - start)
        finally:
            os.close(descriptor)
