"""The tars of one split of an `images` or a `tars` release."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from shardyard_loaders.storage.base import Description
from shardyard_loaders.storage.files import DataFile
from shardyard_loaders.storage.tars import Tar, TarStorage, usual_roles
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.arrow import map_table
from shardyard_store.formats.tar_index import INDEX_FILE, MOST_SUFFIXES, TAR_FILE, TarIndex
from shardyard_store.release import Release
from shardyard_store.shards import SAMPLE_TABLE, Shard

_MEMBER_OF_TASK = {"classification": ["cls"], "multilabel": ["npy"], "retrieval": ["txt"]}


class ReleasedTars(TarStorage):
    def __init__(self, release: Release, split: str | None) -> None:
        manifest = release.manifest
        if split is None:
            split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
        shards = [shard for shard in release.split(split).shards if shard.samples]
        if not all(INDEX_FILE in shard.files for shard in shards):
            raise UsageError(
                f"{release.ref} was made by the recipe '{manifest.recipe}', and holds no tars. "
                "Read it with the dataset class of that recipe."
            )
        # Only plain values are kept, so that the dataset pickles cheaply.
        self._ref = release.ref
        self._root = release.dataset.folder.where(release.dataset.prefix)
        self._folders = [shard.folder for shard in shards]
        self._tars = _find_tars(shards, release.split(split).source, release.ref)
        self._own_writing = "task" in manifest.tables
        if self._own_writing:
            suffixes = _MEMBER_OF_TASK.get(manifest.tables["task"], [])
        else:
            found = (suffix for shard in shards for suffix in shard.details.get("suffixes", ()))
            suffixes = self.names = list(dict.fromkeys(found))
        roles = usual_roles(suffixes, multilabel=manifest.tables.get("task") == "multilabel")
        classes = manifest.tables.get("classes")
        description = Description(
            title=release.ref,
            version=manifest.version,
            arguments={"data": release.ref, "split": split},
            roles=roles,
            classes={roles["label"]: classes} if classes and "label" in roles else {},
            captions_by_line=self._own_writing,
            passed_over=sum(shard.details.get("passed_over", 0) for shard in shards),
            tables=manifest.tables,
        )
        super().__init__(description, (shard.samples for shard in shards))

    @cached_property
    def names(self) -> Sequence[str]:
        shards = map(self._shard, range(len(self._folders)))
        return list(dict.fromkeys(suffix for tar in shards for suffix in tar.members.suffixes))

    @property
    def lists_all_names(self) -> bool:
        return self._own_writing or len(self.names) < MOST_SUFFIXES

    def image_name(self) -> None:
        if not self._own_writing:  # else there is an image, and no index need be opened
            super().image_name()

    def source(self, index: int) -> str:
        tar, row = self._locate(index)
        return str(map_table(self._path(tar.number, SAMPLE_TABLE))["source"][row].as_py())

    def table(self, columns: Sequence[str]) -> pa.Table:
        tables = [map_table(self._path(n, SAMPLE_TABLE)) for n in range(len(self._folders))]
        if missing := [name for name in columns if name not in tables[0].schema.names]:
            raise UsageError(f"{self._ref} has no column '{missing[0]}' in its sample table.")
        return pa.concat_tables(table.select(columns) for table in tables)

    def _open(self, shard: int) -> Tar:
        path, size = self._tars[shard]
        file = DataFile(path or self._path(shard, TAR_FILE), size, release=self._ref)
        index_path = self._path(shard, INDEX_FILE)
        try:
            index = TarIndex(map_table(index_path))
        except StoreError:
            file.check()  # if the whole shard is gone, this tells why
            raise
        if len(index) != self._starts[shard + 1] - self._starts[shard]:
            raise StoreError(f"{index_path} is damaged. Delete it, and run `shardyard build`.")
        return Tar(shard, file, index)

    def _path(self, shard: int, name: str) -> str:
        return f"{self._root}/{self._folders[shard]}/{name}"


def _find_tars(shards: Sequence[Shard], source: str, ref: str) -> list[tuple[str | None, int]]:
    """Each tar's path, if the store does not hold it, and its size."""
    tars: list[tuple[str | None, int]] = []
    root = None
    for shard in shards:
        if TAR_FILE in shard.files:
            tars.append((None, shard.files[TAR_FILE].size))
            continue
        # The source is a folder, a tar or a pattern. Names start at the last folder in it.
        root = root or next(each for each in (Path(source), *Path(source).parents) if each.is_dir())
        path, size = os.path.join(root, shard.details["tar"]), shard.details["size"]
        if not os.path.lexists(path):
            raise StoreError(
                f"{ref} reads '{shard.details['tar']}' from {source}, where it is no more. Put it "
                "back, or correct `source` in the catalog and run `shardyard build`."
            )
        DataFile(path, size, release=ref).check()
        tars.append((path, size))
    return tars
