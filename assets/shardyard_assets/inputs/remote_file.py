"""A file at a URL, whatever the protocol."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from shardyard_store.errors import SourceError


@dataclass(frozen=True)
class FileResponse:
    offset: int
    """Where the chunks start. A server that ignores the range gives 0."""
    size: int | None
    """Of the whole file."""
    stamp: str
    """Equal stamps mean equal bytes. It is empty if the server makes no such promise."""
    chunks: Iterator[bytes]
    seen: str = ""
    """What `probe` would give for these bytes."""


class Transport(Protocol):
    def probe(self) -> tuple[str, int | None]:
        """Something that changes when the file does, and its size. No content is fetched."""
        ...

    def open(self, offset: int) -> AbstractContextManager[FileResponse]: ...


@dataclass(frozen=True)
class RemoteFile:
    name: str
    """Relative to the source."""
    shown: str
    """Its URL without credentials."""
    identity: str
    """A hash of its checksum or else of its URL, under which its download is remembered."""
    checksum: str = ""
    """`ALGORITHM:HEX`, if the source states one."""
    size: int | None = None
    transport: Transport | None = field(default=None, repr=False, compare=False)
    """None offline."""


@dataclass(frozen=True)
class RemoteListing:
    files: list[RemoteFile]
    is_folder: bool = False
    """Whether the source names the folder of these files, rather than the files."""


class PassingError(SourceError):
    """A failure that trying again may cure."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


class DeniedError(SourceError):
    """The server wants credentials, or other ones."""

    @classmethod
    def of(cls, shown: str, status: object) -> "DeniedError":
        return cls(
            f"{shown} answers {status}: a token is needed, or a licence must be accepted first. "
            "Give the token in the dataset's `storage_options`, or in HF_TOKEN for Hugging Face."
        )
