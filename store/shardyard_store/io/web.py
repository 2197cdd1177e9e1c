"""A folder on a plain web server. It can be read, but neither listed nor written."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlsplit

from shardyard_store.errors import MissingError, StoreError, UsageError
from shardyard_store.io.folder import Entry
from shardyard_store.io.http import RefusedError, split_login
from shardyard_store.io.redirects import KeptRedirects
from shardyard_store.io.remote import FileRange, RemoteFolder


class WebFolder(RemoteFolder):
    listable = False
    fix = "Check the URL and the network."

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError(
                "A store's URL has no valid host and port. In a password, write '/', '?' and '#' "
                "as %2F, %3F and %23."
            ) from None
        host = parts.netloc.rpartition("@")[2]
        self.location = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
        self._address = url
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = split_login(url)[1]
        self._redirects = KeptRedirects()

    @property
    def address(self) -> str:
        return self._address

    def _get(self, name: str, offset: int, size: int | None) -> FileRange:
        url = f"{self.location}/{quote(name, errors='surrogateescape')}{self._query}"
        try:
            return self._redirects.get_range(url, offset, size, self._headers)
        except RefusedError as refusal:
            if refusal.status in (404, 410):
                raise MissingError(self.where(name)) from None
            raise StoreError(
                f"{self.where(name)} answers {refusal.status}. If the server wants a login, put it "
                "in the URL, as in https://USER:PASSWORD@HOST. It must answer 404 for a file that "
                "is not there."
            ) from None

    def names(self, folder: str) -> list[str]:
        self._refuse("listed")

    def walk(self, folder: str) -> Iterator[Entry]:
        self._refuse("listed")

    def write(self, name: str, data: bytes) -> None:
        self._refuse("written to")

    def create(self, name: str, data: bytes) -> bool:
        self._refuse("written to")

    def adopt(self, draft: Path, name: str) -> None:
        self._refuse("written to")

    def remove(self, names: Iterable[str]) -> None:
        self._refuse("written to")

    def _refuse(self, action: str) -> NoReturn:
        raise StoreError(
            f"{self} is a web server, which cannot be {action}. Name the folder or the bucket that "
            "it serves, or take a release from it with `shardyard copy`."
        )
