"""Listing every file that a release needs, other than its manifest and its list of rejects."""

from dataclasses import dataclass
from typing import Literal

from shardyard_store.io.folder import Folder
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard, StoredFile
from shardyard_store.releases.tar_location import download_name, find_tar, indexed_tar


@dataclass(frozen=True)
class ReleaseFile:
    kind: Literal["shard", "array", "download", "source"]
    """`download` and `source` are tars that a shard only indexes; the latter is not stored."""
    folder: Folder
    name: str
    expected: StoredFile | None
    """The size and hash. None for an array, which is verified by the hash of its values instead."""
    mark: str
    """The name of the damage mark that `verify` sets for this file."""
    shard: str | None = None

    @property
    def where(self) -> str:
        return self.folder.where(self.name)


def release_files(release: Release, *, find_tars: bool = True) -> list[ReleaseFile]:
    """List a release's files.

    Without `find_tars`, the store is not accessed, and each indexed tar is listed as a `download`.
    """
    stored = release.dataset
    folder = stored.folder
    shards = [(s.source, shard) for s in release.manifest.splits.values() for shard in s.shards]
    files = [
        ReleaseFile("shard", folder, stored.shard_file(shard, name), file, shard.mark, shard.id)
        for _, shard in shards
        for name, file in shard.files.items()
    ]
    arrays = ArrayFiles.of_releases(stored).files(release.manifest.tables)
    files += [
        ReleaseFile("array", folder, name, None, name.rpartition("/")[2])
        for name in sorted(set(arrays.values()))
    ]

    def tar(indexed: tuple[str, Shard, StoredFile]) -> ReleaseFile:
        source, shard, file = indexed
        if find_tars and not (location := find_tar(stored, source, shard)).in_store:
            return ReleaseFile(
                "source", location.folder, location.name, file, file.sha256, shard.id
            )
        name = download_name(file.sha256)
        return ReleaseFile("download", folder, name, file, file.sha256, shard.id)

    indexed = [(source, shard, file) for source, shard in shards if (file := indexed_tar(shard))]
    return files + folder.map(tar, indexed)
