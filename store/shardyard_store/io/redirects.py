"""Reading ranges of files that redirect, without asking for the redirect each time.

The Hugging Face Hub sends each request on to a signed URL, and allows only a few such requests a
second. Reading samples through it would soon use them up.
"""

from collections.abc import Mapping
from contextlib import suppress

from shardyard_store.io.http import Origin, RefusedError
from shardyard_store.io.http_ranges import find_redirect, get_range
from shardyard_store.io.remote import FileRange

_MAX_KEPT = 100_000


class KeptRedirects:
    """The URLs to which one folder's files redirect. Each is kept until it fails."""

    def __init__(self, *, expected: bool = False) -> None:
        self._expected = expected
        self._targets: dict[str, str] = {}

    def get_range(
        self, url: str, offset: int, size: int | None, headers: Mapping[str, str]
    ) -> FileRange:
        """As `http_ranges.get_range`. A whole file, such as a pointer, is asked for afresh."""
        if size is not None:
            kept = self._targets.get(url)
            if kept and (part := self._read_target(url, kept, offset, size, headers)):
                return part
            found = self._expected and find_redirect(url, headers)
            if found and (part := self._read_target(url, found, offset, size, headers)):
                return part
        part = get_range(url, offset, size, headers)
        self._expected |= part.redirected
        return part

    def _read_target(
        self, url: str, target: str, offset: int, size: int, headers: Mapping[str, str]
    ) -> FileRange | None:
        """Return None if the target refuses, as it does when its signature has expired."""
        trusted = not headers or Origin.of(url).shares_credentials_with(Origin.of(target))
        part = None
        try:
            with suppress(RefusedError):
                part = get_range(target, offset, size, headers if trusted else {})
        finally:
            if part is None or part.redirected:
                self._targets.pop(url, None)
            elif len(self._targets) < _MAX_KEPT:
                self._targets[url] = target
        return part
