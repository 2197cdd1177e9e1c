"""Files over HTTP and HTTPS."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime

import requests
import urllib3

from shardyard_assets.inputs.remote_file import DeniedError, FileResponse, PassingError
from shardyard_store.errors import SourceError
from shardyard_store.io.retry import TRANSIENT_STATUS, retry_after
from shardyard_store.io.secrets import without_secrets

TIMEOUT = (15, 60)  # seconds to connect, and between two reads
_threads = threading.local()


class _Session(requests.Session):
    def rebuild_auth(self, request: requests.PreparedRequest, response: requests.Response) -> None:
        """requests keeps `Authorization` from another host. A token may be in any header."""
        if self.should_strip_auth(str(response.request.url), str(request.url)):
            for name in set(map(str.lower, request.headers)) - {
                "range",
                "accept-encoding",
                "user-agent",
            }:
                del request.headers[name]
        super().rebuild_auth(request, response)


@dataclass(frozen=True)
class HttpTransport:
    """Each request starts at the first URL, so a signed redirect that has expired is made anew."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)

    def probe(self) -> tuple[str, int | None]:
        with self._request("HEAD", {}) as response:
            if response.ok or response.status_code in TRANSIENT_STATUS:
                self._check(response)
                return _stamp(response), _size(response)
        # Signed URLs are often good for GET alone.
        with self._request("GET", {"Range": "bytes=0-0"}) as response:
            if response.status_code != 416:  # which an empty file gives
                self._check(response)
            return _stamp(response), _size(response)

    @contextmanager
    def open(self, offset: int) -> Iterator[FileResponse]:
        with self._request("GET", {"Range": f"bytes={offset}-"} if offset else {}) as response:
            if offset and response.status_code == 416:
                yield FileResponse(
                    offset, None, "", iter(())
                )  # with no stamp, the download starts over
                return
            self._check(response)
            start = 0
            if response.status_code == 206:
                match = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                start = int(match[1]) if match else -1
            chunks = iter(lambda: response.raw.read1(1 << 20, decode_content=True), b"")
            stamp = _stamp(response) if _is_strong(response) else ""
            yield FileResponse(start, _size(response), stamp, chunks, _stamp(response))

    @contextmanager
    def _request(self, method: str, more: Mapping[str, str]) -> Iterator[requests.Response]:
        session = _threads.__dict__.setdefault("session", None) or _Session()
        _threads.session = session
        headers = {**self.headers, "Accept-Encoding": "identity", **more}
        shown = without_secrets(self.url)
        # Without an `auth` of ours, a default entry in .netrc would replace the token.
        auth = (lambda request: request) if "authorization" in map(str.lower, headers) else None
        # The library's messages and tracebacks quote URLs and headers, so none is passed on.
        try:
            with session.request(
                method, self.url, headers=headers, auth=auth, stream=True, timeout=TIMEOUT
            ) as response:
                yield response
        except requests.exceptions.SSLError:
            raise SourceError(
                f"The certificate of {shown} is not trusted. REQUESTS_CA_BUNDLE can name yours."
            ) from None
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise PassingError(f"{shown} does not answer in time.") from None
        except (requests.ConnectionError, urllib3.exceptions.HTTPError):
            raise PassingError(f"The connection to {shown} failed.") from None
        except requests.RequestException as error:
            raise SourceError(f"Cannot request {shown}: {type(error).__name__}.") from None

    def _check(self, response: requests.Response) -> None:
        shown, status = without_secrets(self.url), response.status_code
        if status in (401, 403):
            denied = DeniedError.of(shown, status)
            raise PassingError(str(denied)) if response.history else denied
        if status in TRANSIENT_STATUS:
            raise PassingError(f"{shown} answers {status}.", retry_after(response.headers))
        if status in (404, 410):
            raise SourceError(f"{shown} does not exist ({status}). Correct the dataset's `source`.")
        if status not in (200, 206):
            raise SourceError(f"{shown} answers {status}.")


def _size(response: requests.Response) -> int | None:
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None
    whole = response.headers.get("Content-Range", "").rpartition("/")[2]
    size = (
        whole if response.status_code in (206, 416) else response.headers.get("Content-Length", "")
    )
    return int(size) if size.isdigit() else None


def _stamp(response: requests.Response) -> str:
    mark = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
    return f"{mark.removeprefix('W/')} {_size(response)}"


def _is_strong(response: requests.Response) -> bool:
    """Whether the stamp is sure to change with the bytes, so that a download may be resumed."""
    headers = response.headers
    if _size(response) is None:
        return False
    if etag := headers.get("ETag"):
        return not etag.startswith("W/")
    # A date counts seconds, so a file that is only just written could change again unseen.
    return 0 < _time(headers.get("Last-Modified", "")) < _time(headers.get("Date", "")) - 1


def _time(date: str) -> float:
    with suppress(ValueError):
        return parsedate_to_datetime(date).timestamp()
    return 0.0
