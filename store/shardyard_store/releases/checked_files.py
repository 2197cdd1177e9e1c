"""A file whose size and hash a release holds, brought to this machine only if it still has them."""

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
    """A file is missing, or is not what its release says."""

    def __init__(self, where: str, fault: str) -> None:
        super().__init__(where, fault)
        self.fault = f"{where} {fault}"

    def __str__(self) -> str:
        return f"{self.fault}. Run `shardyard verify` on its release, then `shardyard build`."


@dataclass(frozen=True)
class CheckedFile:
    folder: Folder
    name: str
    expected: StoredFile

    @staticmethod
    def of_shard(stored: StoredDataset, shard: Shard, name: str) -> "CheckedFile":
        return CheckedFile(stored.folder, stored.shard_file(shard, name), shard.files[name])

    def check(self) -> None:
        self._read(None)

    def copy_to(self, target: Path) -> None:
        """On an error, `target` is left with wrong bytes."""
        self._read(target)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The file itself if it is local, else a copy that lasts for the block."""
        if path := self.folder.local(self.name):
            self.check()
            yield path
            return
        with self.folder.scratch() as scratch:
            self.copy_to(scratch / "file")
            yield scratch / "file"

    def _read(self, target: Path | None) -> None:
        where = self.folder.where(self.name)
        for _ in range(self.folder.fetches):
            digest = hashlib.sha256()
            try:
                for chunk in _written(self.folder.chunks(self.name), target):
                    digest.update(chunk)
            except MissingError:
                raise WrongBytesError(where, "is missing") from None
            if digest.hexdigest() == self.expected.sha256:
                return
        raise WrongBytesError(where, "does not match its checksum")


def _written(chunks: Iterator[bytes], target: Path | None) -> Iterator[bytes]:
    if target is None:
        yield from chunks
        return
    with open(target, "wb") as file:
        for chunk in chunks:
            file.write(chunk)
            yield chunk
