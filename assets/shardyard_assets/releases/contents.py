"""Listing every file that a release needs, other than its manifest and its list of rejects."""

from dataclasses import dataclass, replace
from typing import Literal

from shardyard_store.io.folder import Folder
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard, StoredFile
from shardyard_store.releases.store import StoredDataset
from shardyard_store.releases.tar_location import download_name, find_tar, indexed_tar
from shardyard_store.releases.views import base_release, base_shard


@dataclass(frozen=True)
class ReleaseFile:
    kind: Literal["shard", "array", "download", "source"]
    """`download` and `source` are tars that a shard only indexes; the latter is not stored."""
    dataset: str
    """The dataset that builds the file, and keeps its damage mark."""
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
    """List a release's files. Those of a view include what it reads of its base.

    Without `find_tars`, the store is not accessed, and each indexed tar is listed as a `download`.
    """
    base = base_release(release)
    stored, folder = base.dataset, base.dataset.folder
    shards = [(s.source, shard) for s in base.manifest.splits.values() for shard in s.shards]
    files = [_shard_file(stored, shard, name) for _, shard in shards for name in shard.files]
    if release.manifest.view:
        own = [shard for split in release.manifest.splits.values() for shard in split.shards]
        files += [_shard_file(release.dataset, s, name) for s in own for name in s.files]
        # Of a shard with no selected sample, only the keys of those left out are ever read.
        files += [_shard_file(stored, base_shard(s), SAMPLE_TABLE) for s in own if not s.samples]
        # Several splits may select from one shard.
        files = list({file.name: file for file in files}.values())
        shards = list({shard.mark: (source, shard) for source, shard in shards}.values())
    arrays = ArrayFiles.of_releases(stored).files(release.manifest.tables)
    files += [
        ReleaseFile("array", stored.name, folder, name, None, name.rpartition("/")[2])
        for name in sorted(set(arrays.values()))
    ]

    def tar(indexed: tuple[str, Shard, StoredFile]) -> ReleaseFile:
        source, shard, file = indexed
        name = download_name(file.sha256)
        download = ReleaseFile("download", stored.name, folder, name, file, file.sha256, shard.id)
        if find_tars and not (location := find_tar(stored, source, shard)).in_store:
            return replace(download, kind="source", folder=location.folder, name=location.name)
        return download

    indexed = [(source, shard, file) for source, shard in shards if (file := indexed_tar(shard))]
    return files + folder.map(tar, indexed)


def datasets_of(release: Release, folder: Folder | None = None) -> list[StoredDataset]:
    """Return the datasets that hold a release's files, in its own store or else in `folder`."""
    view = release.manifest.view
    names = [release.dataset.name, *([view.base_dataset] if view else [])]
    return [StoredDataset(folder or release.dataset.folder, name) for name in names]


def damage_marks(release: Release, folder: Folder | None = None) -> set[str]:
    """Return the marks that `verify` has left in the datasets that hold a release's files."""
    return {mark for stored in datasets_of(release, folder) for mark in stored.damaged()}


def _shard_file(stored: StoredDataset, shard: Shard, name: str) -> ReleaseFile:
    path, expected = stored.shard_file(shard, name), shard.files[name]
    return ReleaseFile("shard", stored.name, stored.folder, path, expected, shard.mark, shard.id)
