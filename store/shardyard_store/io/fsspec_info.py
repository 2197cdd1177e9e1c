"""Interpreting file metadata and errors from fsspec, whose backends each use their own names."""

import re
import ssl
from collections.abc import Iterator, Mapping
from typing import Any

TIME_KEYS = ("LastModified", "mtime", "updated", "last_modified", "modify", "created")
_VALIDATOR_KEYS = ("ETag", "etag", "md5Hash", "generation", *TIME_KEYS)
_AUTH_WORDS = ("Credential", "Auth", "Token", "Profile")
# gcsfs drops these statuses. A listing is "not found" only if its bucket is.
_GCSFS_WORDING = {
    "Forbidden: ": (403, ""),
    "Bad Request: |Bucket is requester pays": (400, ""),
    "b/[^/]+/o$": (404, "NoSuchBucket"),
}


def stamp_of(info: Mapping[str, Any]) -> str:
    """Return text that changes with a file's content, or "" if the backend gives only a size."""
    validator = next((str(info[name]) for name in _VALIDATOR_KEYS if info.get(name)), "")
    return validator and f"{validator} {info['size']}"


def is_auth_error(kind: str) -> bool:
    """Whether an exception's class name, or a server's error code, points to bad credentials."""
    return any(word in kind for word in _AUTH_WORDS)


def is_untrusted(error: BaseException) -> bool:
    """Whether a client failed because it does not trust the server's certificate."""
    return any(isinstance(each, ssl.SSLCertVerificationError) for each in _causes(error))


def response_of(error: BaseException) -> tuple[int, str, Mapping[str, str]]:
    """The HTTP status, error code and headers behind a client's exception, if it has any."""
    causes = list(_causes(error, implicit=False))
    if any(type(each).__module__ == "aiohttp.http_exceptions" for each in causes):
        return 0, "", {}  # aiohttp itself gives the status 400 to a reply that was cut short
    for each in causes:
        if isinstance(reply := getattr(each, "response", None), dict):  # botocore
            sent = reply.get("ResponseMetadata", {})
            code = reply.get("Error", {}).get("Code") or ""
            return sent.get("HTTPStatusCode", 0), code, sent.get("HTTPHeaders", {})
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(each, name, None), int) and status >= 400:
                headers = getattr(reply, "headers", {})
                return status, headers.get("x-ms-error-code", ""), headers
        for wording, (status, code) in _GCSFS_WORDING.items():
            if re.match(wording, str(each)):
                return status, code, {}
    return 0, "", {}


def _causes(error: BaseException | None, *, implicit: bool = True) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if implicit else None)
