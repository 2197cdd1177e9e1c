"""Downloading files over HTTP and HTTPS."""

import netrc
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar
from typing import Any
from urllib.request import Request

import certifi
from urllib3 import BaseHTTPResponse, HTTPHeaderDict, Timeout

from shardyard_assets.inputs.remote_file import AbsentError, DeniedError, FileResponse, denied_cause
from shardyard_store.errors import SourceError
from shardyard_store.io.http import Client, Origin, basic_auth, find_proxy
from shardyard_store.io.retry import TransientError, is_transient
from shardyard_store.io.secrets import without_secrets

CONNECT_TIMEOUT = 15.0
READ_TIMEOUT = 60.0


class _DownloadClient(Client, threading.local):
    """Also uses `all_proxy`, `.netrc` and cookies. Each thread has its own cookies.

    Some data portals redirect to a login host, which takes the `.netrc` login, and then send a
    cookie with the redirect back to the file.
    """

    error = SourceError
    ca_variables = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")

    def __init__(self) -> None:
        self._cookies = CookieJar()

    def send(
        self, method: str, url: str, headers: HTTPHeaderDict, **options: Any
    ) -> BaseHTTPResponse:
        if "Authorization" not in headers and (login := _netrc_login(Origin.of(url).host)):
            headers["Authorization"] = login
        request = Request(url)  # never sent: the cookie jar takes URLs only in this form
        self._cookies.add_cookie_header(request)
        if cookie := request.get_header("Cookie"):
            headers.setdefault("Cookie", cookie)
        response = super().send(method, url, headers, **options)
        self._cookies.extract_cookies(response, request)  # type: ignore[arg-type]
        return response

    def proxy(self, origin: Origin) -> str | None:
        return find_proxy(origin, use_all_proxy=True)

    def ca_bundle(self) -> str:
        return super().ca_bundle() or certifi.where()


_client = _DownloadClient()


@dataclass(frozen=True)
class HttpTransport:
    """Every request starts at the original URL, which renews a signed redirect that has expired."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)

    def probe(self) -> tuple[str, int | None]:
        with self._request("HEAD", {}) as (response, redirected):
            if response.status < 400 or is_transient(response.status):
                self._check_status(response, redirected)
                return _stamp(response), _size(response)
        # A signed URL is often valid for GET only.
        with self._request("GET", {"Range": "bytes=0-0"}) as (response, redirected):
            if response.status != 416:  # the status for an empty file
                self._check_status(response, redirected)
            return _stamp(response), _size(response)

    @contextmanager
    def open(self, offset: int, end: int | None = None) -> Iterator[FileResponse]:
        """Ask for the bytes from `offset` up to `end`. A server may send more."""
        last = "" if end is None else end - 1
        headers = {"Range": f"bytes={offset}-{last}"} if offset or end else {}
        with self._request("GET", headers) as (response, redirected):
            if offset and response.status == 416:
                # A response without a stamp makes the download start over.
                yield FileResponse(offset, None, "", iter(()))
                return
            self._check_status(response, redirected)
            start = 0
            if response.status == 206:
                match = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                start = int(match[1]) if match else -1
            chunks = iter(lambda: response.read1(1 << 20, decode_content=True), b"")
            strong_stamp = _stamp(response) if _has_strong_validator(response) else ""
            yield FileResponse(start, _size(response), strong_stamp, chunks, _stamp(response))

    @contextmanager
    def _request(
        self, method: str, extra: Mapping[str, str]
    ) -> Iterator[tuple[BaseHTTPResponse, bool]]:
        headers = HTTPHeaderDict(self.headers)
        headers.update({"Accept-Encoding": "identity", **extra})
        shown = without_secrets(self.url)
        timeout = Timeout(connect=CONNECT_TIMEOUT, read=READ_TIMEOUT)
        with _client.request(method, self.url, headers, shown=shown, timeout=timeout) as reply:
            yield reply

    def _check_status(self, response: BaseHTTPResponse, redirected: bool) -> None:
        shown, status = without_secrets(self.url), response.status
        if status in (401, 403):
            if redirected:  # the redirect's signature may have expired
                raise TransientError(denied_cause(shown, status))
            raise DeniedError.of(shown, status)
        if is_transient(status):
            raise TransientError.from_status(shown, status, response.headers)
        if status in (404, 410):
            raise AbsentError(f"{shown} does not exist ({status}). Correct the dataset's `source`.")
        if status not in (200, 206):
            raise SourceError(f"{shown} answers {status}.")


def _netrc_login(host: str) -> str | None:
    """The Authorization header for `host` from the user's netrc file, if that can be read."""
    names = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    path = next(filter(os.path.exists, map(os.path.expanduser, names)), None)
    with suppress(netrc.NetrcParseError, OSError):
        if path and (entry := netrc.netrc(path).authenticators(host)) and any(entry):
            login, account, password = entry
            return basic_auth((login or account).encode(), password.encode())
    return None


def _size(response: BaseHTTPResponse) -> int | None:
    """The size of the whole file, if the headers give it."""
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None
    if response.status in (206, 416):
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = response.headers.get("Content-Length", "")
    return int(size) if size.isdigit() else None


def _stamp(response: BaseHTTPResponse) -> str:
    validator = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
    return f"{validator.removeprefix('W/')} {_size(response)}"


def _has_strong_validator(response: BaseHTTPResponse) -> bool:
    """Whether the stamp is sure to change with the bytes, so that a download may be resumed."""
    headers = response.headers
    if _size(response) is None:
        return False
    if etag := headers.get("ETag"):
        return not etag.startswith("W/")
    # Dates have whole seconds, so a file that was just written could change and keep its date.
    modified, now = (_timestamp(headers.get(name, "")) for name in ("Last-Modified", "Date"))
    return 0 < modified < now - 1


def _timestamp(date: str) -> float:
    with suppress(ValueError):
        return parsedate_to_datetime(date).timestamp()
    return 0.0
