"""The file operations that a store needs, whether it is on a disk or at a URL."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")

CHUNK_SIZE = 1 << 20


class Entry(NamedTuple):
    name: str
    """The file's path relative to the store, not to the folder that was walked."""
    size: int
    modified: float
    """The modification time in seconds since 1970, by the clock of the disk or server."""


class Folder(ABC):
    """Files named by relative paths with forward slashes. Every write is atomic.

    A folder pickles cheaply, and may be used by several threads and across a fork.
    """

    location: str
    """An absolute path, or a URL without credentials."""
    listable = True
    """Whether `names` and `walk` work. On a web server they raise, as every write does."""
    read_attempts = 1
    """How many times to read a damaged file before blaming the file and not the network."""

    @property
    def address(self) -> str:
        """The argument for `open_folder` that reopens this folder. Never show or save it.

        Unlike `location`, it may contain credentials.
        """
        return self.location

    def __str__(self) -> str:
        return self.location

    def where(self, name: str) -> str:
        """A file's path or URL without credentials, for messages."""
        return f"{self.location}/{name}"

    def local(self, name: str) -> Path | None:
        """A file's local path, whether or not the file exists. None in a remote folder."""
        return None

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A file's bytes, or None if there is no such file."""

    @abstractmethod
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Read `size` bytes, or fewer if the file ends first. Raises MissingError."""

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]:
        """Stream a file of any size. Raises MissingError."""

    @abstractmethod
    def table(self, name: str, sha256: str = "") -> pa.Table:
        """Read an Arrow file. Raises MissingError.

        A local file is memory-mapped. A remote one is fetched again if its hash is not `sha256`.
        """

    @abstractmethod
    def size(self, name: str) -> int | None:
        """A file's size, or None if there is no such file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The sorted names directly inside `folder`, which need not exist."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[Entry]:
        """The files at any depth under `folder`, which need not exist, in any order."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. If callers race with different bytes, one gets True."""

    @abstractmethod
    def adopt(self, draft: Path, name: str) -> None:
        """Move a finished file from a `scratch` folder into this folder, durably."""

    def put(self, file: Path, name: str) -> None:
        """Copy a local file into this folder, durably."""
        with self.scratch() as scratch:
            self.adopt(shutil.copyfile(file, scratch / "file"), name)

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Remove files in any order. Files that do not exist are ignored."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """Provide an empty local folder for unfinished files, and remove it afterwards."""

    @abstractmethod
    def sweep_scratch(self) -> None:
        """Remove the scratch folders that killed processes on this machine left behind."""

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map a function that does I/O on this folder. A remote folder uses many threads."""
        return [function(each) for each in items]
