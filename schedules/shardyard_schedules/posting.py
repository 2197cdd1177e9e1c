"""One JSON POST to a URL that is a secret.

urllib3 logs the paths that it asks for, and the errors of requests hold them, so neither is used.
"""

import base64
import json
import os
import ssl
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from shardyard_store.errors import ShardyardError

_TIMEOUT_SECONDS = 10.0


class PostError(ShardyardError):
    def __init__(self, message: str, *, may_pass: bool) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow one with a GET and no body, and call that a success."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def post_json(url: str, body: Mapping[str, Any]) -> None:
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json", "User-Agent": "shardyard"}
    user, _, host = parts.netloc.rpartition("@")
    if user:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    request = Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
    try:
        build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
        return
    except HTTPError as error:
        error.close()
        may_pass = error.code >= 500 or error.code in (408, 429)
        cause = f"it answers {error.code}.{'' if may_pass else ' Check its URL.'}"
    except (OSError, HTTPException, ValueError) as error:
        may_pass = True
        cause = f"{_describe(error.reason if isinstance(error, URLError) else error)}."
    raise PostError(cause, may_pass=may_pass)  # out here, so that it carries no context


def _describe(error: object) -> str:
    """Not in the error's own words, which may hold the URL."""
    if isinstance(error, TimeoutError):
        return f"it gave no answer in {_TIMEOUT_SECONDS:g} s"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its host is not known"
    return f"the connection failed ({type(error).__name__})"
