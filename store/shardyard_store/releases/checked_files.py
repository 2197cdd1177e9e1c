"""Reading a release's file while comparing it with the SHA-256 that the release recorded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.io.folder import Folder
from shardyard_store.releases.shards import Shard, StoredFile
from shardyard_store.releases.store import StoredDataset


class WrongBytesError(StoreError):
    """A release's file is missing, or does not match its checksum."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(where, cause)
        self.problem = f"{where} {cause}"

    def __str__(self) -> str:
        return f"{self.problem}. Run `shardyard verify` on its release, then `shardyard build`."


@dataclass(frozen=True)
class CheckedFile:
    """A file in a folder, with the size and hash that it must have."""

    folder: Folder
    name: str
    expected: StoredFile

    @staticmethod
    def of_shard(stored: StoredDataset, shard: Shard, name: str) -> "CheckedFile":
        return CheckedFile(stored.folder, stored.shard_file(shard, name), shard.files[name])

    def check(self) -> None:
        """Read the whole file, and raise WrongBytesError unless it matches."""
        self._read(None)

    def copy_to(self, target: Path) -> None:
        """Copy the file and verify it. After an error, `target` is left with wrong bytes."""
        self._read(target)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Yield the verified file's path. A remote file is downloaded for the block's duration."""
        if path := self.folder.local(self.name):
            self.check()
            yield path
            return
        with self.folder.scratch() as scratch:
            self.copy_to(scratch / "file")
            yield scratch / "file"

    def _read(self, target: Path | None) -> None:
        where = self.folder.where(self.name)
        for _ in range(self.folder.read_attempts):
            digest = hashlib.sha256()
            try:
                for chunk in _tee(self.folder.chunks(self.name), target):
                    digest.update(chunk)
            except MissingError:
                raise WrongBytesError(where, "is missing") from None
            if digest.hexdigest() == self.expected.sha256:
                return
        raise WrongBytesError(where, "does not match its checksum")


def _tee(chunks: Iterator[bytes], target: Path | None) -> Iterator[bytes]:
    """Yield the chunks, and also write them to `target` if there is one."""
    if target is None:
        yield from chunks
        return
    with open(target, "wb") as file:
        for chunk in chunks:
            file.write(chunk)
            yield chunk
