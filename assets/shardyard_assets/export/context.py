"""What a layout's writer gets: the release, the target folder and verified shard files."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.progress import Advance
from shardyard_store.errors import UsageError
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard


@dataclass(frozen=True)
class ExportContext:
    release: Release
    folder: Path
    link: bool
    advance: Advance
    """The writer calls this with 1 after each shard."""

    def refuse_links(self) -> None:
        if self.link:
            raise UsageError(
                f"The files of {self.release.ref} are newly written, and cannot be links. "
                "Leave out --link."
            )

    def copy(self, shard: Shard, name: str, target: Path) -> None:
        """Copy or hard-link one of a shard's files, and verify it against the manifest."""
        file = CheckedFile.of_shard(self.release.dataset, shard, name)
        if not self.link:
            file.copy_to(target)
            return
        with file.on_disk() as path:
            _link(path, target)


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
