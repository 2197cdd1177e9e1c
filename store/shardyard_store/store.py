"""Where each thing lies in a store, and the order in which it is written."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from shardyard_store.documents import DamagedError, Document
from shardyard_store.errors import UsageError
from shardyard_store.folders import Folder, LocalFolder, open_folder
from shardyard_store.hashing import hash_json
from shardyard_store.locate import cache_folder
from shardyard_store.manifest import LastBuild, Manifest, Rejects
from shardyard_store.pointers import PointerLog
from shardyard_store.shards import Shard, ShardRecord

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
"""Names of datasets and splits. They become file names, and parts of Dagster's names."""

MARKER = "shardyard-store.json"
D = TypeVar("D", bound=Document)


class Store:
    """Opening a store writes nothing, and refuses one of a newer format."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.folder = open_folder(location)
        self.work = _work_folder(self.folder)
        marker = self.folder.read(MARKER)
        self.exists = marker is not None
        if marker is not None:
            Document.from_bytes(marker, self.folder.where(MARKER))

    def __str__(self) -> str:
        return self.folder.location

    def prepare_to_write(self) -> None:
        """Create the store if need be, and clear what killed writers left."""
        if not self.exists:
            self.folder.create(MARKER, Document().to_bytes())
            self.exists = True
        self.folder.sweep_scratch()

    def dataset_names(self) -> list[str]:
        return self.folder.names("datasets")

    def dataset(self, name: str) -> "StoredDataset":
        if not NAME_PATTERN.fullmatch(name):
            raise UsageError(f"'{name}' is no dataset name: use letters, digits, '_' and '-'.")
        return StoredDataset(self.folder, name)


class StoredDataset:
    """One dataset's shards, releases and pointers."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.work = _work_folder(folder)
        self.name = name
        self.prefix = f"datasets/{name}"
        self.pointers = PointerLog(folder, f"{self.prefix}/pointers")

    def shard_file(self, shard: Shard, file: str) -> str:
        """The name, in `folder`, of one of a shard's files."""
        return f"{self.prefix}/{shard.folder}/{file}"

    def shard_path(self, shard: Shard, file: str = "") -> Path:
        path = self.folder.local(self.shard_file(shard, file))
        if path is None:
            raise UsageError(f"This needs a store on a disk, and {self.folder} is not one.")
        return path

    def built_ids(self) -> list[str]:
        """The ids of the shards that were ever built, from whatever inputs."""
        return self.folder.names(f"{self.prefix}/records")

    def fingerprints(self, shard_id: str) -> list[str]:
        names = self.folder.names(f"{self.prefix}/records/{shard_id}")
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def record(self, shard_id: str, fingerprint: str) -> ShardRecord | None:
        return self._read(ShardRecord, f"records/{shard_id}/{fingerprint}.json")

    def missing_files(self, shard: Shard) -> list[str]:
        """The shard's files that are gone or have another size. No content is read."""
        return [
            name
            for name, file in shard.files.items()
            if self.folder.size(self.shard_file(shard, name)) != file.size
        ]

    def add_shard(self, record: ShardRecord, drafts: Mapping[str, Path]) -> None:
        """Move validated drafts into place, then write the record that makes them a shard."""
        for name, draft in drafts.items():
            self.folder.adopt(draft, self.shard_file(record.shard, name))
        self._write(record, f"records/{record.shard.id}/{record.shard.fingerprint}.json")

    def versions(self) -> list[str]:
        names = self.folder.names(f"{self.prefix}/releases")
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def manifest(self, version: str) -> Manifest | None:
        name = f"releases/{version}.json"
        manifest = self._read(Manifest, name)
        if manifest and not version == manifest.version == manifest.content_version():
            where = self.folder.where(f"{self.prefix}/{name}")
            raise DamagedError(where, "its content does not hash to its version")
        return manifest

    def rejects(self, version: str) -> Rejects | None:
        return self._read(Rejects, f"rejects/{version}.json")

    def add_release(self, manifest: Manifest, rejects: Rejects) -> None:
        self._write(rejects, f"rejects/{manifest.version}.json")
        self._write(manifest, f"releases/{manifest.version}.json")

    def last_build(self) -> LastBuild | None:
        return self._read(LastBuild, "last-build.json")

    def set_last_build(self, build: LastBuild) -> None:
        self._write(build, "last-build.json")

    def _read(self, kind: type[D], name: str) -> D | None:
        name = f"{self.prefix}/{name}"
        data = self.folder.read(name)
        return None if data is None else kind.from_bytes(data, self.folder.where(name))

    def _write(self, document: Document, name: str) -> None:
        self.folder.write(f"{self.prefix}/{name}", document.to_bytes())


def _work_folder(folder: Folder) -> LocalFolder:
    """Where downloads, unpacked sources and their hashes lie: the store itself, if it is local."""
    if isinstance(folder, LocalFolder):
        return folder
    return LocalFolder(cache_folder() / "builds" / hash_json(folder.location)[:16])
