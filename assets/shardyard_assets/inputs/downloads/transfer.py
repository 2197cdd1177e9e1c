"""One download: resumed where that is safe, verified, and never spliced from two versions."""

import hashlib
import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.downloads.retries import with_retries
from shardyard_assets.inputs.remote_file import PassingError, RemoteFile, Transport
from shardyard_assets.progress import Advance
from shardyard_store.errors import ChecksumError, SourceError
from shardyard_store.hashing import hash_json
from shardyard_store.io.processes import has_ended, this_process

_NO_STAMP = "none"
_LEFT = "left"


class Transfer:
    """The partial file is named `IDENTITY.STAMP.OWNER`. Renaming it to one's own name claims it."""

    def __init__(
        self, file: RemoteFile, transport: Transport, folder: Path, stop: threading.Event
    ) -> None:
        self._file = file
        self._transport = transport
        self._folder = folder
        self._stop = stop
        self._owner = f"{this_process()}.{uuid.uuid4().hex[:8]}"
        self._stamp = _NO_STAMP
        self._counted = 0
        self.seen = ""
        """What a probe would give for the bytes that came."""

    def run(self, advance: Advance) -> tuple[Path, str]:
        """The whole file, for the caller to move away, and its SHA-256."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._claim()
        try:
            for _ in range(2):
                with_retries(lambda: self._attempt(advance), self._stop, self._size)
                sha256, stated = self._checksums()
                if stated == self._file.checksum:
                    return self._path(), sha256
                os.truncate(self._path(), 0)
            raise ChecksumError(
                f"{self._file.shown} has the checksum {stated}, twice over, where its source "
                f"states {self._file.checksum}. The file has changed, or the stated one is wrong."
            )
        except BaseException:
            with suppress(OSError):
                if self._size() and self._stamp != _NO_STAMP:
                    self._path().replace(self._path(_LEFT))
                self._path().unlink()
            raise

    def _attempt(self, advance: Advance) -> None:
        offset = self._size() if self._stamp != _NO_STAMP else 0
        with self._transport.open(offset) as reply:
            self.seen = reply.seen
            # With a checksum a splice cannot go unseen, so no promise of the server's is needed.
            promise = reply.stamp or (reply.size is not None and self._file.checksum)
            stamp = hash_json(promise)[:16] if promise else _NO_STAMP
            if reply.offset == 0 or (reply.offset, stamp) != (offset, self._stamp):
                self._path().unlink(missing_ok=True)
                self._stamp = stamp
                if reply.offset:
                    raise PassingError(f"{self._file.shown} changed during its download.")
            with open(self._path(), "ab", buffering=0) as partial:
                for chunk in reply.chunks:
                    view = memoryview(chunk)
                    while view:
                        view = view[partial.write(view) :]
                    advance(max(0, partial.tell() - self._counted))
                    self._counted = max(self._counted, partial.tell())
                    if self._stop.is_set():
                        raise SourceError(f"The download of {self._file.shown} was cancelled.")
        expected = self._file.size if reply.size is None else reply.size
        if expected not in (None, self._size()):
            raise PassingError(f"{self._file.shown} gave {self._size():,} of {expected:,} bytes.")

    def _claim(self) -> None:
        for path in self._folder.glob(f"{self._file.identity}.*"):
            _, stamp, owner = path.name.split(".", 2)
            if owner == _LEFT or has_ended(owner.rpartition(".")[0]):
                with suppress(FileNotFoundError):  # another build was quicker
                    if self._size():
                        path.unlink()
                    else:
                        self._stamp = stamp
                        path.replace(self._path())

    def _checksums(self) -> tuple[str, str]:
        """The SHA-256, and the checksum of the kind that the source states."""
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
        stated = algorithm and f"{algorithm}:{digests[algorithm].hexdigest()}"
        return digests["sha256"].hexdigest(), stated

    def _path(self, owner: str = "") -> Path:
        return self._folder / f"{self._file.identity}.{self._stamp}.{owner or self._owner}"

    def _size(self) -> int:
        with suppress(FileNotFoundError):
            return self._path().stat().st_size
        return 0
