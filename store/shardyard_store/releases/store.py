"""The layout of a store: the name of each file, and the order in which files are written."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from shardyard_store.errors import StoreError, UsageError
from shardyard_store.io.arrow import map_table
from shardyard_store.io.folder import Folder
from shardyard_store.io.local import work_folder
from shardyard_store.io.opening import open_folder
from shardyard_store.releases.documents import DamagedError, Document
from shardyard_store.releases.index_pages import IndexPages
from shardyard_store.releases.manifest import LastBuild, Manifest, Rejects, Split
from shardyard_store.releases.manifest_format import oldest_format
from shardyard_store.releases.pointers import PointerLog
from shardyard_store.releases.shard_list import MAX_INLINE_SHARDS, ShardList
from shardyard_store.releases.shards import Shard, ShardRecord

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
"""Valid names of datasets and splits. They become file names, and parts of Dagster's names."""

MARKER = "shardyard-store.json"
D = TypeVar("D", bound=Document)

_MAX_SHARDS_WITHOUT_LISTING = 64
_LAST_BUILD = "builds/last.json"
"""The last build's record. It has its own folder, since only a listing gives a file's time."""


class Store:
    """A store's root folder. Opening it writes nothing, and fails if its format is newer."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.folder = open_folder(location)
        self.work = work_folder(self.folder)
        self.exists = Document.read(self.folder, MARKER) is not None

    def __str__(self) -> str:
        return self.folder.location

    def prepare_to_write(self) -> None:
        """Create the store if necessary, and remove the drafts of killed writers."""
        if not self.exists:
            self.folder.create(MARKER, Document().to_bytes())
            self.exists = True
        self.folder.sweep_scratch()

    def dataset_names(self) -> list[str]:
        return list(filter(NAME_PATTERN.fullmatch, self.folder.names("datasets")))

    def dataset(self, name: str) -> "StoredDataset":
        if not NAME_PATTERN.fullmatch(name):
            raise UsageError(f"'{name}' is no dataset name: use letters, digits, '_' and '-'.")
        return StoredDataset(self.folder, name)


class StoredDataset:
    """One dataset's shards, releases and pointers."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.work = work_folder(folder)
        self.name = name
        self.prefix = f"datasets/{name}"
        self.pointers = PointerLog(folder, f"{self.prefix}/pointers")

    def shard_file(self, shard: Shard, file: str) -> str:
        """Return the name, relative to the store, of one of a shard's files."""
        return f"{self.prefix}/{shard.folder}/{file}"

    def shard_path(self, shard: Shard, file: str = "") -> Path:
        path = self.folder.local(self.shard_file(shard, file))
        if path is None:
            raise UsageError(f"This needs a store on a disk, and {self.folder} is not one.")
        return path

    def built_ids(self) -> list[str]:
        """Return the id of every shard that has a record, whatever its fingerprint."""
        return self.folder.names(f"{self.prefix}/records")

    def fingerprints(self, shard_id: str) -> list[str]:
        names = self.folder.names(f"{self.prefix}/records/{shard_id}")
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def record(self, shard_id: str, fingerprint: str) -> ShardRecord | None:
        return self._read(ShardRecord, f"records/{shard_id}/{fingerprint}.json")

    def missing_files(self, shard: Shard) -> list[str]:
        """Return the shard's files that are missing or have the wrong size. None is read."""
        return [
            name
            for name, file in shard.files.items()
            if self.folder.size(self.shard_file(shard, name)) != file.size
        ]

    def incomplete(self, shards: Sequence[Shard]) -> dict[str, str]:
        """Map each incomplete shard's id to a file that is missing or has the wrong size.

        For many remote shards, one listing replaces a request for each file.
        """
        if len(shards) > _MAX_SHARDS_WITHOUT_LISTING and self.folder.local("") is None:
            sizes = {each.name: each.size for each in self.folder.walk(f"{self.prefix}/shards")}
            shards = [
                shard
                for shard in shards
                if any(
                    sizes.get(self.shard_file(shard, n)) != f.size for n, f in shard.files.items()
                )
            ]
        missing = self.folder.map(self.missing_files, shards)
        return {shard.id: names[0] for shard, names in zip(shards, missing, strict=True) if names}

    def damaged(self) -> set[str]:
        """Return the damage marks that `verify` has set on shards, arrays and downloads."""
        return set(self.folder.names(f"{self.prefix}/damaged") if self.folder.listable else ())

    def mark_damaged(self, marks: Iterable[str]) -> None:
        self.folder.map(lambda mark: self.folder.write(f"{self.prefix}/damaged/{mark}", b""), marks)

    def clear_damaged(self, marks: Iterable[str]) -> None:
        if names := [f"{self.prefix}/damaged/{mark}" for mark in marks]:
            self.folder.remove(names)

    def add_shard(self, record: ShardRecord, drafts: Mapping[str, Path]) -> None:
        """Move a shard's validated files into place, and then write its record."""
        if (pages := IndexPages.of(record.shard)) and pages.index in drafts:
            self.add_pages(record.shard, pages, drafts[pages.index])
        for name, draft in drafts.items():
            self.folder.adopt(draft, self.shard_file(record.shard, name))
        self.add_record(record)

    def add_pages(self, shard: Shard, pages: IndexPages, index: Path) -> None:
        """Write the pages of a shard's index, given a verified local copy of that."""
        data = b""
        # A user's recipe may give any file the name of an index.
        with suppress(StoreError, KeyError, AttributeError, IndexError):
            data = b"".join(pages.encode(map_table(index)))
        if data:
            self.folder.write(self.shard_file(shard, pages.file), data)

    def add_record(self, record: ShardRecord) -> None:
        self._write(record, f"records/{record.shard.id}/{record.shard.fingerprint}.json")

    def versions(self) -> list[str]:
        """Return the versions whose manifests exist.

        A web server cannot be listed, so there only versions that a pointer has named are found.
        """
        if not self.folder.listable:
            named = sorted(self.pointers.versions())
            sizes = self.folder.map(self.folder.size, map(self.manifest_file, named))
            return [version for version, size in zip(named, sizes, strict=True) if size]
        names = self.folder.names(f"{self.prefix}/releases")
        return [name[:-5] for name in names if re.fullmatch(r"[0-9a-f]+\.json", name)]

    def manifest_file(self, version: str) -> str:
        return f"{self.prefix}/releases/{version}.json"

    def rejects_file(self, version: str) -> str:
        return f"{self.prefix}/rejects/{version}.json"

    def manifest(self, version: str) -> Manifest | None:
        try:
            found = Manifest.read(self.folder, self.manifest_file(version), version=version)
        except DamagedError as error:
            advice = "Restore it from a backup, or run `shardyard build` on the source as it was."
            raise DamagedError(error.args[0], error.args[1], advice) from error
        if found is None or not found.lists:
            return found

        def bound(shards: Sequence[Shard]) -> Sequence[Shard]:
            if isinstance(shards, ShardList):
                return ShardList(shards.head, self.folder, self.prefix)
            return shards

        return _with_shards(found, bound)

    def rejects(self, version: str) -> Rejects | None:
        return self._read(Rejects, f"rejects/{version}.json")

    def add_release(self, manifest: Manifest, rejects: Rejects, *, as_is: bool = False) -> None:
        """Write a release, in its oldest format. Long lists of shards go into files of their own.

        With `as_is`, a list that the manifest holds stays there, so its readers can still read it.
        """

        def written(shards: Sequence[Shard]) -> Sequence[Shard]:
            if isinstance(shards, ShardList) or (len(shards) > MAX_INLINE_SHARDS and not as_is):
                return ShardList.write(shards, self.folder, self.prefix)
            return shards

        manifest = _with_shards(manifest, written)
        manifest = manifest.model_copy(update={"format": oldest_format(manifest)})
        self._write(rejects, f"rejects/{manifest.version}.json")
        self._write(manifest, f"releases/{manifest.version}.json")

    def last_build(self) -> LastBuild | None:
        try:
            return self._read(LastBuild, _LAST_BUILD)
        except DamagedError as error:
            advice = f"`shardyard build {self.name}` writes it again."
            raise DamagedError(error.args[0], error.args[1], advice) from error

    def last_build_time(self) -> float:
        """Return when the last build ended, by the store's clock, or 0 if none has."""
        return max(
            (
                each.modified
                for each in self.folder.walk(f"{self.prefix}/builds")
                if each.name.endswith(_LAST_BUILD)
            ),
            default=0,
        )

    def set_last_build(self, build: LastBuild) -> None:
        self._write(build, _LAST_BUILD)

    def _read(self, kind: type[D], name: str) -> D | None:
        return kind.read(self.folder, f"{self.prefix}/{name}")

    def _write(self, document: Document, name: str) -> None:
        self.folder.write(f"{self.prefix}/{name}", document.to_bytes())


def _with_shards(
    manifest: Manifest, change: Callable[[Sequence[Shard]], Sequence[Shard]]
) -> Manifest:
    splits: dict[str, Split] = {
        name: split.model_copy(update={"shards": change(split.shards)})
        for name, split in manifest.splits.items()
    }
    return manifest.model_copy(update={"splits": splits})
