"""What a store asks of the place where its files lie, on a disk or behind a URL."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")

CHUNK = 1 << 20


class Entry(NamedTuple):
    name: str
    """Relative to the store, not to the folder that was walked."""
    size: int
    modified: float
    """Seconds since 1970, by the clock of whatever holds the file."""


class Folder(ABC):
    """Files named by relative paths with forward slashes. Each appears whole or not at all.

    A folder pickles cheaply, and may be used by several threads and across a fork.
    """

    location: str
    """An absolute path, or a URL without credentials."""
    listable = True
    """Whether `names` and `walk` work. On a web server they raise, as all writing does."""
    fetches = 1
    """How often a file must arrive damaged before the file is blamed, and not a network."""

    @property
    def address(self) -> str:
        """What `open_folder` opens it again by. It may hold a secret: never show or save it."""
        return self.location

    def __str__(self) -> str:
        return self.location

    def where(self, name: str) -> str:
        """A file's path or URL, fit for a message."""
        return f"{self.location}/{name}"

    def local(self, name: str) -> Path | None:
        """A file's path, whether or not it exists, unless the folder lies behind a URL."""
        return None

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A file's bytes, or None if there is no such file."""

    @abstractmethod
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only where the file ends. Raises MissingError."""

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]:
        """A file of any size, piece by piece. Raises MissingError."""

    @abstractmethod
    def table(self, name: str, sha256: str = "") -> pa.Table:
        """An Arrow file: mapped, or else fetched until it has that hash. Raises MissingError."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """A file's size, or None if there is no such file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The sorted names directly inside `folder`, which need not exist."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[Entry]:
        """The files at any depth under `folder`, which need not exist, in no set order."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. Of racing callers whose bytes differ, one gets True."""

    @abstractmethod
    def adopt(self, draft: Path, name: str) -> None:
        """Move a finished file from a `scratch` folder to its name, durably."""

    def put(self, file: Path, name: str) -> None:
        """Copy a local file to its name, durably."""
        with self.scratch() as scratch:
            self.adopt(shutil.copyfile(file, scratch / "file"), name)

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Remove files, in no set order. One that is already gone is no error."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """An empty local folder for drafts. It is removed afterwards."""

    @abstractmethod
    def sweep_scratch(self) -> None:
        """Remove the drafts that killed processes of this machine left behind."""

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """For work that waits on this folder. Behind a URL, many calls run at once."""
        return [function(each) for each in items]
