"""The reader of released tar shards, which the loader, the recipes and the previews share.

`TarContents` says what a split's samples hold, from the manifest alone. `TarShard` knows the files
of one shard. Samples are read through a `TarReader`, which the caller provides with a way to fetch
bytes; `TarShard.on_disk` provides one for reading a whole shard.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardyard_store.errors import StoreError
from shardyard_store.formats.tar.index import INDEX_FILE, MAX_SUFFIXES, TAR_FILE, TarIndex
from shardyard_store.formats.tar.members import default_roles
from shardyard_store.formats.tar.reader import TarReader
from shardyard_store.formats.tar.stream import FileReader
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.shard_list import MULTILINE_CAPTIONS as MULTILINE_CAPTIONS
from shardyard_store.releases.shard_list import Contents
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard
from shardyard_store.releases.store import StoredDataset
from shardyard_store.releases.tar_location import TarLocation, find_tar, indexed_tar

_SUFFIXES_OF_TASK = {"classification": ["cls"], "multilabel": ["npy"], "retrieval": ["txt"]}

ReadTable = Callable[[CheckedFile], pa.Table]
"""Fetches one of a shard's Arrow files."""


def holds_tars(shards: Iterable[Shard]) -> bool:
    """Whether every shard has an index, and holds or names the tar that it describes."""
    return Contents.of(shards).tars


def tar_identity(shard: Shard) -> str:
    """Return a string that changes whenever the content of a numbered member does.

    It covers the index too, which numbers the members and omits those of rejected samples.
    """
    tar = indexed_tar(shard) or shard.files[TAR_FILE]
    return tar.sha256 + shard.files[INDEX_FILE].sha256


@dataclass(frozen=True)
class TarContents:
    """What the samples of some tar shards hold."""

    suffixes: list[str]
    lists_all_suffixes: bool
    """False if the tars have more suffixes than a manifest lists."""
    roles: dict[str, str]
    """The suffixes that hold `label` and `text`, as far as the samples have them."""
    classes: list[str]
    from_images_recipe: bool
    """If true, every sample has an image."""
    captions_by_line: bool
    """Whether each line of a `txt` member is a caption, rather than all of them one."""
    skipped_members: int
    """How many members belong to no sample, such as folders and hidden files."""

    @classmethod
    def of(cls, tables: Mapping[str, Any], shards: Iterable[Shard] | Contents) -> "TarContents":
        """Describe `shards`, given the release-wide `tables` of their manifest."""
        contents = shards if isinstance(shards, Contents) else Contents.of(shards)
        suffixes = contents.suffixes
        has_task = "task" in tables
        wanted = _SUFFIXES_OF_TASK.get(tables["task"], []) if has_task else suffixes
        annotations = [suffix for suffix in wanted if suffix in suffixes]  # a split may have none
        return cls(
            suffixes=suffixes,
            lists_all_suffixes=has_task or len(suffixes) < MAX_SUFFIXES,
            roles=default_roles(annotations, multilabel=tables.get("task") == "multilabel"),
            classes=tables.get("classes", []),
            from_images_recipe=has_task,
            captions_by_line=has_task and not contents.multiline_captions,
            skipped_members=contents.passed_over,
        )


@dataclass(frozen=True)
class TarShard:
    """The tar, the index and the sample table of one released shard.

    Row i of the sample table describes row i of the index.
    """

    stored: StoredDataset
    source: str
    """The source of the shard's split, which still holds the tars of a `tars` release."""
    shard: Shard

    @property
    def holds_tar(self) -> bool:
        """False if the shard only indexes its tar, which may then change without notice."""
        return TAR_FILE in self.shard.files

    def locate(self) -> TarLocation:
        """Find the tar. In a remote store, this costs a request unless the shard holds it."""
        return find_tar(self.stored, self.source, self.shard)

    def index(self, read: ReadTable) -> TarIndex:
        file = self._file(INDEX_FILE)
        if len(index := TarIndex(read(file))) != self.shard.samples:
            where = file.folder.where(file.name)
            raise StoreError(f"{where} is damaged. Delete it, and run `shardyard build`.")
        return index

    def sample_table(self, read: ReadTable) -> pa.Table:
        return read(self._file(SAMPLE_TABLE))

    @contextmanager
    def on_disk(self) -> Iterator[tuple[TarReader, pa.Table]]:
        """Open the whole shard, and yield its reader and its sample table.

        Remote files are downloaded for the duration of the block. Every file is compared with
        its SHA-256 first, and one that differs raises WrongBytesError.
        """
        location = self.locate()
        with (
            self._file(INDEX_FILE).on_disk() as index_path,
            self._file(SAMPLE_TABLE).on_disk() as table_path,
            location.on_disk() as tar_path,
            open(tar_path, "rb") as file,
        ):
            index = self.index(lambda _: map_table(index_path))
            reader = FileReader(file, location.folder.where(location.name), index)
            yield reader, map_table(table_path)

    def _file(self, name: str) -> CheckedFile:
        return CheckedFile.of_shard(self.stored, self.shard, name)
