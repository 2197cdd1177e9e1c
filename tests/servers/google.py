"""A mock of Google Cloud Storage's JSON API on loopback, with a token endpoint.

It follows the API's reference for objects (get, list, insert, delete), request preconditions,
resumable uploads and error replies. It knows no zonal buckets, and no gRPC.
"""

import base64
import hashlib
import itertools
import json
import re
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_PATH = re.compile(r"(/download|/upload)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?")
_PAGE = 7  # a page may hold fewer results than were asked for
_CHUNK_MULTIPLE = 256 << 10
_generations = itertools.count(1_700_000_000_000_000)


@dataclass
class Object:
    data: bytes
    generation: int = field(default_factory=lambda: next(_generations))
    updated: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def etag(self):
        return base64.b64encode(self.generation.to_bytes(8, "big")).decode()

    def resource(self, bucket, name):
        time = self.updated.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "size": str(len(self.data)),
            "generation": str(self.generation),
            "metageneration": "1",
            "etag": self.etag,
            "md5Hash": base64.b64encode(hashlib.md5(self.data).digest()).decode(),
            "timeCreated": time,
            "updated": time,
        }


@dataclass
class _Session:
    name: str
    query: dict
    data: bytearray = field(default_factory=bytearray)
    result: tuple | None = None


def _error(status, reason, message):
    errors = [{"domain": "global", "reason": reason, "message": message}]
    return status, {}, {"error": {"errors": errors, "code": status, "message": message}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, headers, content = self.route(body)
        if isinstance(content, dict):
            content = json.dumps(content).encode()
            headers["Content-Type"] = "application/json; charset=UTF-8"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def route(self, body):
        server, url = self.server, urlsplit(self.path)
        if url.path == "/token":
            server.tokens.add(token := f"dummy-{uuid.uuid4().hex}")
            return 200, {}, {"access_token": token, "expires_in": 3600, "token_type": "Bearer"}
        if not (found := _PATH.fullmatch(url.path)):
            return _error(404, "notFound", "Not Found")
        self.bucket, name = found[2], unquote(found[3] or "")
        self.query = dict(parse_qsl(url.query))
        if self.headers.get("Authorization", "").removeprefix("Bearer ") not in server.tokens:
            return _error(401, "authError", "Invalid Credentials")
        if self.bucket in server.forbidden:
            return _error(403, "forbidden", "The caller does not have storage.objects.get access.")
        if self.bucket in server.requester_pays and "userProject" not in self.query:
            return _error(400, "required", "Bucket is a requester pays bucket but no user project.")
        if self.bucket not in server.buckets:
            return _error(404, "notFound", "The specified bucket does not exist.")
        self.objects = server.buckets[self.bucket]
        if found[1] == "/upload":
            return self.resume(body) if "upload_id" in self.query else self.insert(body)
        if not name:
            return self.list()
        if name not in self.objects:
            return _error(404, "notFound", f"No such object: {self.bucket}/{name}")
        if self.command == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if self.query.get("alt") == "media":
            return self.download(self.objects[name])
        return 200, {}, self.objects[name].resource(self.bucket, name)

    def download(self, found):
        headers = {"ETag": found.etag, "X-Goog-Generation": found.generation}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, headers, found.data
        start = int(asked[1])
        if not (data := found.data[start : int(asked[2]) + 1 if asked[2] else None]):
            return _error(416, "requestedRangeNotSatisfiable", "Request range not satisfiable")
        span = f"bytes {start}-{start + len(data) - 1}/{len(found.data)}"
        return 206, headers | {"Content-Range": span}, data

    def list(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = {}
        for name in filter(lambda name: name.startswith(prefix), self.objects):
            if delimiter and (end := name.find(delimiter, len(prefix))) >= 0:
                entries[name[: end + 1]] = None
            else:
                entries[name] = self.objects[name]
        names = sorted(name for name in entries if name > self.query.get("pageToken", ""))
        page = names[: min(_PAGE, int(self.query.get("maxResults", 1000)))]
        reply = {
            "kind": "storage#objects",
            "items": [entries[n].resource(self.bucket, n) for n in page if entries[n]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page != names and page[-1],
        }
        return 200, {}, {key: value for key, value in reply.items() if value}

    def insert(self, body):
        if self.query["uploadType"] == "resumable":
            name = self.query.get("name") or json.loads(body)["name"]
            self.server.sessions[key := uuid.uuid4().hex] = _Session(name, self.query)
            return (
                200,
                {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={key}"},
                b"",
            )
        boundary = f"--{self.headers.get_boundary()}".encode()
        newline = b"\r\n" if body.startswith(boundary + b"\r") else b"\n"
        _, metadata, media, _ = (newline + body).split(newline + boundary)
        metadata, media = (part.partition(2 * newline)[2] for part in (metadata, media))
        return self.store(json.loads(metadata)["name"], media, self.query)

    def resume(self, body):
        if not (session := self.server.sessions.get(self.query["upload_id"])):
            return _error(404, "notFound", "Not Found")
        if self.command == "DELETE":
            del self.server.sessions[self.query["upload_id"]]
            return 499, {}, b""
        if not session.result:
            first, last, size = map(int, re.findall(r"\d+", self.headers["Content-Range"]))
            if first > len(session.data) or (last + 1 < size and len(body) < _CHUNK_MULTIPLE):
                return _error(400, "invalid", "Invalid request.")
            session.data += body[len(session.data) - first :]  # what it has is never overwritten
            if len(session.data) < size:
                return 308, {"Range": f"bytes=0-{len(session.data) - 1}"}, b""
            session.result = self.store(session.name, bytes(session.data), session.query)
            session.data.clear()
        return session.result

    def store(self, name, data, query):
        generation = self.objects[name].generation if name in self.objects else 0
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return _error(412, "conditionNotMet", "A pre-condition did not hold.")
        self.objects[name] = Object(data)
        return 200, {}, self.objects[name].resource(self.bucket, name)

    def log_message(self, *_):
        pass


class GoogleServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.buckets, self.sessions = {}, {}
        self.tokens, self.forbidden, self.requester_pays = set(), set(), set()

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def client_environment(self, endpoint, folder):
        """All that gcsfs would otherwise look up elsewhere, with a service account made up here."""
        from cryptography.hazmat.primitives import serialization as s
        from cryptography.hazmat.primitives.asymmetric import rsa

        key = rsa.generate_private_key(65537, 1024)
        pem = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
        account = {
            "type": "service_account",
            "project_id": "dummy",
            "client_email": "dummy@dummy.invalid",
            "private_key": pem.decode(),
            "token_uri": f"{self.url}/token",
        }
        (folder / "account.json").write_text(json.dumps(account))
        return {
            "STORAGE_EMULATOR_HOST": endpoint,
            "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "account.json"),
            "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }


@contextmanager
def running_google():
    with GoogleServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
