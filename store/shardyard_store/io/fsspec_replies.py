"""Reading what fsspec's clients answer, each in words of its own."""

from collections.abc import Mapping
from typing import Any

TIMES = ("LastModified", "mtime", "updated", "last_modified", "modify", "created")
_MARKS = ("ETag", "etag", "md5Hash", "generation", *TIMES)
_OF_LOGINS = ("Credential", "Auth", "Token", "Profile")


def stamp_of(info: Mapping[str, Any]) -> str:
    """A text that changes with a file's content, or nothing if the client tells only its size."""
    mark = next((str(info[name]) for name in _MARKS if info.get(name)), "")
    return mark and f"{mark} {info['size']}"


def is_about_login(kind: str) -> bool:
    """Of the name of an error's class, or of the code that a server gave."""
    return any(word in kind for word in _OF_LOGINS)
