"""An HTTP proxy on loopback that counts what passes, and can delay, refuse or damage it.

It passes requests on byte for byte, so their signatures hold.
"""

import asyncio
import random
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

FAULTS = ("429", "503", "stall", "drop", "cut", "lose")
"""Those that any client can notice. `damage` flips a byte, and `whole` takes `Range` away.

`drop` closes before the server has the request, `lose` after it has acted, and `cut` in mid-reply.
A status, as in `503` or `400 ExpiredToken` with S3's error code, is sent in the server's place.
"""


@dataclass
class Seen:
    method: str
    path: str
    range: tuple[int, int | None] | None
    """First and last byte."""
    fault: str | None = None
    status: int = 0
    sent: int = 0
    """Bytes of the reply's body that reached the client."""
    head: str = ""
    """The request line and the headers."""
    received: int = 0
    """Bytes of the request's body."""


class Proxy:
    """`fault(seen)` names the fault for each request, or None. `delay` is added to each."""

    def __init__(self, upstream, delay=0.0):
        self.delay = delay
        self.fault = lambda seen: None
        self.strip = ()
        """Names of request headers to take away, in lower case."""
        self.deaf = 0
        """How many of the next uploads of over a megabyte are never read."""
        self.requests = []
        self._port = int(upstream.rpartition(":")[2])
        self._loop = asyncio.new_event_loop()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024, limit=1 << 22)
        self._server = self._loop.run_until_complete(listening)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def fail_at_random(self, share, faults=FAULTS, seed=0, where=""):
        """Among the requests whose path holds `where`."""
        draw = random.Random(seed)
        self.fault = lambda seen: (
            draw.choice(faults) if where in seen.path and draw.random() < share else None
        )

    def fail_next(self, *faults, where="", method=None):
        waiting = list(faults)
        self.fault = lambda seen: (
            waiting.pop(0)
            if waiting and where in seen.path and method in (None, seen.method)
            else None
        )

    def fetched(self, where=""):
        """Bytes sent for the GETs whose path holds `where`."""
        return sum(s.sent for s in self.requests if s.method == "GET" and where in s.path)

    async def _serve(self, reader, writer):
        upstream = None
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            upstream = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 22)
            while await self._relay(reader, writer, *upstream):
                pass
        writer.close()
        if upstream:
            upstream[1].close()

    async def _relay(self, reader, writer, server_reader, server_writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if _header(head, b"expect"):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self.deaf and int(_header(head, b"content-length") or 0) > 1 << 20:
            self.deaf -= 1
            writer.transport.pause_reading()
            await asyncio.Event().wait()
        body = await _body(reader, head)
        method, target = head.decode("latin-1").split(" ", 2)[:2]
        asked = re.fullmatch(rb"bytes=(\d+)-(\d*)", _header(head, b"range"))
        span = asked and (int(asked[1]), int(asked[2]) if asked[2] else None)
        seen = Seen(method, unquote(target.partition("?")[0]), span)
        seen.head, seen.received = head.decode("latin-1"), len(body)
        seen.fault = fault = self.fault(seen)
        self.requests.append(seen)
        if self.delay:
            await asyncio.sleep(self.delay)
        if fault == "stall":
            await reader.read()
        if fault in ("stall", "drop"):
            return False
        if fault and fault[:3].isdigit():
            seen.status, code = int(fault[:3]), fault[4:]
            wait = "Retry-After: 0\r\n" if fault == "429" else ""
            error = f"<Error><Code>{code}</Code></Error>" if code and method != "HEAD" else ""
            rest = f"{wait}Content-Length: {len(error)}\r\n\r\n{error}"
            writer.write(f"HTTP/1.1 {seen.status} No\r\n{rest}".encode())
            return True
        for name in (*self.strip, *(["range"] if fault == "whole" else [])):
            head = re.sub(rb"(?i)\r\n%s:[^\r]*" % name.encode(), b"", head)
        server_writer.write(head + body)
        while (head := await server_reader.readuntil(b"\r\n\r\n"))[9:12] == b"100":
            pass
        seen.status = int(head[9:12])
        body = b"" if method == "HEAD" else await _body(server_reader, head)
        if fault == "lose":
            return False
        if fault == "cut":
            body = body[: len(body) // 2]
        if fault == "damage" and body and seen.status < 300:
            middle = len(body) // 2
            body = body[:middle] + bytes([body[middle] ^ 0x55]) + body[middle + 1 :]
        seen.sent = len(body)
        writer.write(head + body)
        await writer.drain()
        return fault != "cut" and _header(head, b"connection").lower() != b"close"


def _header(head, name):
    found = re.search(rb"(?i)\r\n%s: *([^\r]*)" % name, head)
    return found[1] if found else b""


async def _body(reader, head):
    if _header(head, b"transfer-encoding").lower() != b"chunked":
        return await reader.readexactly(int(_header(head, b"content-length") or 0))
    parts = []
    while size := int((line := await reader.readline()).partition(b";")[0] or b"0", 16):
        parts += [line, await reader.readexactly(size + 2)]
    return b"".join([*parts, line, await reader.readline()])
