"""What a layout is handed to export one release."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.progress import Advance
from shardyard_store.errors import UsageError
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard


@dataclass(frozen=True)
class Export:
    release: Release
    folder: Path
    link: bool
    advance: Advance

    def place(self, shard: Shard, name: str, target: Path) -> None:
        """`copy`, for a shard of which one file is wanted."""
        self.copy(shard, name, target)
        self.advance(1)

    def copy(self, shard: Shard, name: str, target: Path) -> None:
        """Copy or link one of a shard's files, which must still be what the manifest says."""
        file = CheckedFile.of_shard(self.release.dataset, shard, name)
        if not self.link:
            file.copy_to(target)
            return
        with file.on_disk() as path:
            _link(path, target)

    @contextmanager
    def verified(self, shard: Shard, name: str) -> Iterator[Path]:
        """For a layout that writes its files anew from one of a shard's."""
        with CheckedFile.of_shard(self.release.dataset, shard, name).on_disk() as path:
            yield path
        self.advance(1)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOTSUP):
            raise
        raise UsageError(
            f"Cannot link to {source}: {error.strerror}. Export to the store's own file system, "
            "or leave out --link."
        ) from error
