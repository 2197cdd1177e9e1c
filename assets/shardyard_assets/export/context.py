"""What a layout's writer gets: the release, the target folder and verified shard files."""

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
class ExportContext:
    release: Release
    folder: Path
    link: bool
    advance: Advance
    """The writer calls this with 1 after each shard."""

    def copy(self, shard: Shard, name: str, target: Path) -> None:
        """Copy or hard-link one of a shard's files, and verify it against the manifest."""
        file = CheckedFile.of_shard(self.release.dataset, shard, name)
        if not self.link:
            file.copy_to(target)
            return
        with file.on_disk() as path:
            _link(path, target)

    @contextmanager
    def verified(self, shard: Shard, name: str) -> Iterator[Path]:
        """Yield a local path to one of a shard's files, verified against the manifest."""
        with CheckedFile.of_shard(self.release.dataset, shard, name).on_disk() as path:
            yield path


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
