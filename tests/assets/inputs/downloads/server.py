"""A real HTTP server on loopback, which can be told to misbehave."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: dict
    sent: int = 0


class Server:
    """Serves `files`. `intercept(handler)` may answer a request itself, and then returns True."""

    def __init__(self):
        self.files = {}
        self.requests = []
        self.ranges = True
        self.etags = True
        self.intercept = lambda handler: False
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._http.handle_error = lambda *_: None  # clients hang up on purpose
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def gets(self):
        return [each for each in self.requests if each.method == "GET"]

    def on_gets(self, *answers):
        """Answer the next GETs with these functions, in turn."""
        waiting = list(answers)
        self.intercept = lambda h: h.command == "GET" and waiting and (waiting.pop(0)(h) or True)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.seen = Request(self.command, unquote(path), query, dict(self.headers))
        self.server.owner.requests.append(self.seen)
        if not self.server.owner.intercept(self):
            self.serve()

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.seen.sent = len(body)
            self.wfile.write(body)
        return True

    def json(self, value):
        return self.reply(200, json.dumps(value).encode(), Content_Type="application/json")

    def serve(self, cut=None, data=None):
        """With `cut`, the connection drops after that many bytes."""
        owner = self.server.owner
        data = owner.files.get(self.seen.path) if data is None else data
        if data is None:
            return self.reply(404)
        status, headers = 200, {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if owner.etags else {}
        if owner.ranges and (wanted := self.headers.get("Range")):
            first, last = wanted.removeprefix("bytes=").split("-")
            first, last = int(first), int(last or len(data) - 1)
            if first >= len(data):
                return self.reply(416, Content_Range=f"bytes */{len(data)}")
            status, headers["Content_Range"] = 206, f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
        return self.reply(status, data[:cut], Content_Length=len(data), **headers)
