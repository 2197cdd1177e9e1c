"""Interpreting file metadata and errors from fsspec, whose backends each use their own names."""

from collections.abc import Mapping
from typing import Any

TIME_KEYS = ("LastModified", "mtime", "updated", "last_modified", "modify", "created")
_VALIDATOR_KEYS = ("ETag", "etag", "md5Hash", "generation", *TIME_KEYS)
_AUTH_WORDS = ("Credential", "Auth", "Token", "Profile")


def stamp_of(info: Mapping[str, Any]) -> str:
    """Return text that changes with a file's content, or "" if the backend gives only a size."""
    validator = next((str(info[name]) for name in _VALIDATOR_KEYS if info.get(name)), "")
    return validator and f"{validator} {info['size']}"


def is_auth_error(kind: str) -> bool:
    """Whether an exception's class name, or a server's error code, points to bad credentials."""
    return any(word in kind for word in _AUTH_WORDS)
