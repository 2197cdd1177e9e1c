"""A stand-in on loopback for one dataset of the Hugging Face Hub, after the Hub's documentation.

It has the API, the resolver that redirects to a CDN's signed URLs, the rate limits and Xet.
"""

import hashlib
import json
import math
import os
import re
import struct
import time
from contextlib import closing, contextmanager
from pathlib import PurePosixPath
from unittest import mock
from urllib.parse import parse_qs, quote

from huggingface_hub import constants

from tests.assets.inputs.downloads.server import Server

TOKEN = "hf_dummy"
XET_CHUNK = 1 << 16


@contextmanager
def running_hub(repo):
    """Meanwhile, huggingface_hub in this process has the stand-in as its endpoint."""
    with closing(Server()) as server, closing(Server()) as cdn:
        variables = {"HF_TOKEN": TOKEN, "HF_ENDPOINT": server.url}
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.multiple(constants, HF_HUB_OFFLINE=False, **settings),
        ):
            yield Hub(repo, server, cdn)


class Hub:
    def __init__(self, repo, server, cdn):
        self.repo, self.server, self.cdn, self.url = repo, server, cdn, server.url
        self.commits, self.refs = {}, {}
        self.page_size = 1000
        self.signature = 1
        """Change it, and all signed URLs expire."""
        self.max_http_size = math.inf
        self.xet_hashes = {}
        """By path, for the files that Xet serves."""
        self.blocked_until = {}
        """By the class of requests, the time at which its used-up window ends."""
        self.refused = 0
        server.intercept, cdn.intercept = self._answer, self._answer_as_cdn

    def commit(self, files, ref="main"):
        hashes = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        commit = hashlib.sha1(json.dumps(hashes).encode()).hexdigest()
        self.commits[commit], self.refs[ref], self.refs[commit] = files, commit, commit
        return commit

    def calls(self, kind):
        """The paths that were requested in one class of the rate limits: api or resolvers."""
        return [each.path for each in self.server.requests if _class_of(each.path) == kind]

    def _answer(self, handler):
        path, kind = handler.seen.path, _class_of(handler.seen.path)
        if (left := self.blocked_until.get(kind, 0) - time.time()) > 0:
            self.refused += 1
            return handler.reply(429, RateLimit=f'"{kind}";r=0;t={math.ceil(left)}')
        if handler.headers.get("Authorization") != f"Bearer {TOKEN}":
            return handler.reply(401)
        route = rf"(?:/api)?/datasets/{self.repo}(?:/([\w-]+)/([^/]+)(?:/(.*))?)?"
        if not (match := re.fullmatch(route, path)):
            return handler.reply(404, X_Error_Code="RepoNotFound")
        if not (commit := self.refs.get(match[2] or "main")):
            return handler.reply(404, X_Error_Code="RevisionNotFound")
        answer = getattr(self, f"_{(match[1] or 'revision').replace('-', '_')}")
        return answer(handler, commit, match[3] or "")

    def _revision(self, handler, commit, _):
        return handler.json({"id": self.repo, "sha": commit})

    def _tree(self, handler, commit, folder):
        query = parse_qs(handler.seen.query.lower())
        inside = {p: e for p, e in self._entries(commit).items() if folder in _folders_above(p)}
        if not inside:
            return handler.reply(404, X_Error_Code="EntryNotFound")
        recursive = query.get("recursive") == ["true"]
        found = [e for p, e in inside.items() if recursive or _folders_above(p)[0] == folder]
        end = (start := int(query.get("cursor", [0])[0])) + self.page_size
        following = f"{self.url}{quote(handler.seen.path)}?recursive={recursive}&cursor={end}"
        link = {"Link": f'<{following}>; rel="next"'} if end < len(found) else {}
        return handler.reply(200, json.dumps(found[start:end]).encode(), **link)

    def _paths_info(self, handler, commit, _):
        form = parse_qs(handler.rfile.read(int(handler.headers["Content-Length"])).decode())
        entries = self._entries(commit)
        return handler.json([entries[path] for path in form["paths"] if path in entries])

    def _resolve(self, handler, commit, path):
        if (data := self.commits[commit].get(path)) is None:
            return handler.reply(404, X_Error_Code="EntryNotFound")
        if not _in_lfs(path):
            return handler.serve(data=data)
        digest = hashlib.sha256(data).hexdigest()
        self.cdn.files[f"/{digest}"] = data
        headers = {"X_Repo_Commit": commit, "X_Linked_Etag": digest, "X_Linked_Size": len(data)}
        if path in self.xet_hashes:
            self.cdn.files[f"/xet/{self.xet_hashes[path]}"] = data
            route = f"{self.url}/api/datasets/{self.repo}/xet-read-token/{commit}"
            headers |= {"X_Xet_Hash": self.xet_hashes[path], "X_Xet_Refresh_Route": route}
        signed = f"signature={self.signature}&range={quote(handler.headers.get('Range', ''))}"
        return handler.reply(302, Location=f"{self.cdn.url}/{digest}?{signed}", **headers)

    def _xet_read_token(self, handler, *_):
        body = {"casUrl": self.cdn.url, "accessToken": "dummy", "exp": int(time.time()) + 3600}
        return handler.reply(
            200,
            json.dumps(body).encode(),
            X_Xet_Cas_Url=body["casUrl"],
            X_Xet_Access_Token=body["accessToken"],
            X_Xet_Token_Expiration=body["exp"],
        )

    def _answer_as_cdn(self, handler):
        path, query = handler.seen.path, parse_qs(handler.seen.query)
        if path.startswith("/v1/reconstructions/"):
            return self._reconstruction(handler, path.rpartition("/")[2])
        if path not in self.cdn.files or path.startswith("/xorb/"):
            return False
        wanted = [handler.headers.get("Range")]
        if query.get("signature") != [str(self.signature)] or query.get("range", wanted) != wanted:
            return handler.reply(403)
        return len(self.cdn.files[path]) > self.max_http_size and handler.reply(400)

    def _reconstruction(self, handler, file_hash):
        """Describe the file as one xorb of uncompressed chunks."""
        data = self.cdn.files[f"/xet/{file_hash}"]
        if int(re.search(r"\d+", handler.headers.get("Range", "0"))[0]) >= len(data):
            return handler.reply(416)
        chunks = [data[start : start + XET_CHUNK] for start in range(0, len(data), XET_CHUNK)]
        xorb = b"".join(struct.pack("<II", *[len(each) << 8] * 2) + each for each in chunks)
        self.cdn.files[f"/xorb/{file_hash}"] = xorb
        span = {"range": {"start": 0, "end": len(chunks)}}
        url, whole = f"{self.cdn.url}/xorb/{file_hash}", {"start": 0, "end": len(xorb) - 1}
        return handler.json(
            {
                "offset_into_first_range": 0,
                "terms": [{"hash": file_hash, "unpacked_length": len(data), **span}],
                "fetch_info": {file_hash: [{"url": url, "url_range": whole, **span}]},
            }
        )

    def _entries(self, commit):
        entries = {}
        for path, data in sorted(self.commits[commit].items()):
            for folder in _folders_above(path)[:-1]:
                entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40, "size": 0}
            oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": oid}
            if _in_lfs(path):
                digest = hashlib.sha256(data).hexdigest()
                entries[path]["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
        return entries


def _in_lfs(path):
    return path.endswith((".tar", ".parquet"))


def _class_of(path):
    return "resolvers" if "/resolve/" in path else "api"


def _folders_above(path):
    return [*map(str, PurePosixPath(path).parents[:-1]), ""]
