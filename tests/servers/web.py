"""A folder served on loopback by Python's own web server, with or without ranges."""

import io
import os
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Plain(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class _Ranged(_Plain):
    def send_head(self):
        path = self.translate_path(self.path)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or not os.path.isfile(path):
            return super().send_head()
        with open(path, "rb") as file:
            status, start = os.fstat(file.fileno()), int(asked[1])
            file.seek(start)
            data = file.read(int(asked[2]) - start + 1 if asked[2] else -1)
        self.send_response(206 if data else 416)
        span = f"{start}-{start + len(data) - 1}" if data else "*"
        self.send_header("Content-Range", f"bytes {span}/{status.st_size}")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        return io.BytesIO(data)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # clients hang up on purpose


@contextmanager
def serving(folder, ranges=True):
    """Yields the URL."""
    handler = partial(_Ranged if ranges else _Plain, directory=str(folder))
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
