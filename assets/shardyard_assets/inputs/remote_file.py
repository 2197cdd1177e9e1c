"""A source file at a URL, and what every download protocol shares: its interface and its errors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from shardyard_store.errors import SourceError
from shardyard_store.io.retry import Budget, GaveUpError, retry

R = TypeVar("R")

_BUDGET = Budget(attempts=6, seconds=0, first_pause=0.5, max_retry_after=300)


@dataclass(frozen=True)
class FileResponse:
    offset: int
    """The position in the file at which `chunks` starts. It is 0 if the server ignores ranges."""
    size: int | None
    """The size of the whole file."""
    strong_stamp: str
    """Equal strong stamps guarantee equal bytes. Empty if the server gives no such guarantee."""
    chunks: Iterator[bytes]
    stamp: str = ""
    """The stamp that `Transport.probe` returns for this version of the file."""


class Transport(Protocol):
    """Access to one remote file. Each call is one attempt, and may raise TransientError."""

    def probe(self) -> tuple[str, int | None]:
        """Return a stamp that changes with the file, and its size, without downloading it."""
        ...

    def open(self, offset: int) -> AbstractContextManager[FileResponse]: ...


@dataclass(frozen=True)
class RemoteFile:
    name: str
    """The file's path relative to the source."""
    shown: str
    """The file's URL without credentials, for messages."""
    identity: str
    """The key in the download cache: a hash of the checksum, or of the URL if there is none."""
    checksum: str = ""
    """The checksum as `ALGORITHM:HEX`, if the source states one."""
    size: int | None = None
    transport: Transport | None = field(default=None, repr=False, compare=False)
    """The download transport; None in offline mode."""


@dataclass(frozen=True)
class RemoteListing:
    files: list[RemoteFile]
    is_folder: bool = False
    """Whether the source names the folder of these files, rather than the files."""


class UnreachableError(SourceError):
    """A source's server still failed after all retries."""


class AbsentError(SourceError):
    """The server has no such file."""


class DeniedError(SourceError):
    """The server rejected the request because credentials are missing or wrong."""

    @classmethod
    def of(cls, shown: str, status: object) -> "DeniedError":
        return cls(f"{denied_cause(shown, status)}.")


def denied_cause(shown: str, status: object) -> str:
    return (
        f"{shown} answers {status}: a token is needed, or a licence must be accepted first. "
        "Give the token in the dataset's `storage_options`, or in HF_TOKEN for Hugging Face"
    )


def retry_source(
    attempt: Callable[[], R],
    stop: threading.Event | None = None,
    progress: Callable[[], int] = lambda: 0,
) -> R:
    """Run `retry` with the budget for a source's server. Raises UnreachableError."""
    try:
        return retry(attempt, lambda failure: _BUDGET, stop, progress)
    except GaveUpError as error:
        raise UnreachableError(f"{error} Run the same command again to continue.") from None
