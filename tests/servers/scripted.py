"""A web server on loopback whose answers a test scripts, path by path."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests[self.path] += 1
            server.headers_seen.append(dict(self.headers))
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        answer = server.answers.get(self.path, (404, {}, b""))
        if callable(answer):
            self.close_connection = True
            return answer(self.wfile)
        status, headers, body = (200, {}, answer) if isinstance(answer, bytes) else answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """An answer is a body, or (status, headers, body), or a function that writes the raw reply."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.requests, self.headers_seen = {}, Counter(), []
        self.lock = threading.Lock()
        self.delay = self.busy = self.most_busy = 0

    def handle_error(self, *_):
        pass  # clients hang up on purpose


@contextmanager
def scripted_server(context=None):
    """It speaks TLS if it is given a context."""
    with ScriptedServer() as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
