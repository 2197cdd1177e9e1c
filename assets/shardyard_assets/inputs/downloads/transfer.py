"""Downloading one file: resumed when that is safe, verified, and never mixing two versions."""

import hashlib
import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from shardyard_assets.inputs.remote_file import RemoteFile, Transport, retry_source
from shardyard_assets.progress import Advance
from shardyard_store.errors import ChecksumError, SourceError
from shardyard_store.hashing import hash_json
from shardyard_store.io.local import LocalFolder
from shardyard_store.io.processes import has_ended, this_process
from shardyard_store.io.retry import TransientError

_NO_STAMP = "none"
_ABANDONED = "left"


@runtime_checkable
class _WholeFileTransport(Protocol):
    """A transport whose client cannot stream or resume, but writes the file itself."""

    def save(self, folder: Path) -> Path: ...


class Transfer:
    """One download into a partial file named `IDENTITY.STAMP.OWNER`.

    A transfer takes over an abandoned partial file by renaming it with itself as the owner.
    """

    def __init__(
        self, file: RemoteFile, transport: Transport, work: LocalFolder, stop: threading.Event
    ) -> None:
        self._file = file
        self._transport = transport
        self._work = work
        self._folder = work.path("downloads/partial")
        self._stop = stop
        self._owner = f"{this_process()}.{uuid.uuid4().hex[:8]}"
        self._stamp = _NO_STAMP
        self._reported_bytes = 0
        self.received_stamp = ""
        """The stamp of the version that the server sent, in the form that a probe returns."""

    def run(self, advance: Advance) -> tuple[Path, str]:
        """Download the file. Return its path and SHA-256; the caller must move it away."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._claim()
        try:
            for _ in range(2):
                retry_source(lambda: self._attempt(advance), self._stop, self._size)
                sha256, actual = self._checksums()
                if actual == self._file.checksum:
                    return self._path(), sha256
                os.truncate(self._path(), 0)
            raise ChecksumError(
                f"{self._file.shown} was downloaded twice and has the checksum {actual}, but its "
                f"source states {self._file.checksum}. The file changed, or the source is wrong."
            )
        except BaseException:
            with suppress(OSError):
                if self._size() and self._stamp != _NO_STAMP:
                    self._path().replace(self._path(_ABANDONED))
                self._path().unlink()
            raise

    def _attempt(self, advance: Advance) -> None:
        if isinstance(self._transport, _WholeFileTransport):
            with self._work.scratch() as scratch:
                self._transport.save(scratch).replace(self._path())
            advance(self._size() - self._reported_bytes)
            self._reported_bytes = self._size()
            return
        offset = self._size() if self._stamp != _NO_STAMP else 0
        with self._transport.open(offset) as response:
            self.received_stamp = response.stamp
            # A checksum would expose a mix of two versions, so it can replace a strong stamp.
            validator = response.strong_stamp or (response.size is not None and self._file.checksum)
            stamp = hash_json(validator)[:16] if validator else _NO_STAMP
            if response.offset == 0 or (response.offset, stamp) != (offset, self._stamp):
                self._path().unlink(missing_ok=True)
                self._stamp = stamp
                if response.offset:
                    raise TransientError(f"{self._file.shown} changed during its download")
            with open(self._path(), "ab", buffering=0) as partial:
                for chunk in response.chunks:
                    view = memoryview(chunk)
                    while view:
                        view = view[partial.write(view) :]
                    advance(max(0, partial.tell() - self._reported_bytes))
                    self._reported_bytes = max(self._reported_bytes, partial.tell())
                    if self._stop.is_set():
                        raise SourceError(f"The download of {self._file.shown} was cancelled.")
        expected = self._file.size if response.size is None else response.size
        if expected not in (None, self._size()):
            raise TransientError(f"{self._file.shown} sent {self._size():,} of {expected:,} bytes")

    def _claim(self) -> None:
        for path in self._folder.glob(f"{self._file.identity}.*"):
            _, stamp, owner = path.name.split(".", 2)
            if owner == _ABANDONED or has_ended(owner.rpartition(".")[0]):
                with suppress(FileNotFoundError):  # another build claimed it first
                    if self._size():
                        path.unlink()
                    else:
                        self._stamp = stamp
                        path.replace(self._path())

    def _checksums(self) -> tuple[str, str]:
        """The file's SHA-256, and its checksum by the algorithm that the source uses."""
        algorithm = self._file.checksum.partition(":")[0]
        digests: dict[str, Any] = {"sha256": hashlib.sha256()}
        if algorithm == "git":
            digests["git"] = hashlib.sha1(b"blob %d\0" % self._size(), usedforsecurity=False)
        elif algorithm:
            digests[algorithm] = hashlib.new(algorithm, usedforsecurity=False)
        with open(self._path(), "rb") as file:
            while chunk := file.read(1 << 20):
                for digest in digests.values():
                    digest.update(chunk)
        actual = algorithm and f"{algorithm}:{digests[algorithm].hexdigest()}"
        return digests["sha256"].hexdigest(), actual

    def _path(self, owner: str = "") -> Path:
        return self._folder / f"{self._file.identity}.{self._stamp}.{owner or self._owner}"

    def _size(self) -> int:
        with suppress(FileNotFoundError):
            return self._path().stat().st_size
        return 0
