"""Finding a shard's tar. A `tars` release stores only the index, unless it unpacked the tar."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from shardyard_store.formats.tar.index import TAR_FILE
from shardyard_store.io.folder import Folder
from shardyard_store.io.opening import open_folder
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.shards import Shard, StoredFile
from shardyard_store.releases.store import StoredDataset


@dataclass(frozen=True)
class TarLocation(CheckedFile):
    in_store: bool
    """False for a file of the source, which is never written to or removed."""


def download_name(sha256: str) -> str:
    """Return the name in a store of a file that was downloaded, or copied in with a release."""
    return f"downloads/files/{sha256[:2]}/{sha256}"


def indexed_tar(shard: Shard) -> StoredFile | None:
    """Return the size and hash of the tar that a shard indexes but does not hold, if any."""
    if "tar" not in shard.details or TAR_FILE in shard.files:
        return None
    return StoredFile(size=shard.details["size"], sha256=shard.details["sha256"])


def find_tar(stored: StoredDataset, source: str, shard: Shard) -> TarLocation:
    """Find the shard's own tar, else the store's copy, else the file in its split's `source`."""
    if (expected := indexed_tar(shard)) is None:
        name = stored.shard_file(shard, TAR_FILE)
        return TarLocation(stored.folder, name, shard.files[TAR_FILE], in_store=True)
    if stored.folder.size(name := download_name(expected.sha256)) is not None:
        return TarLocation(stored.folder, name, expected, in_store=True)
    return TarLocation(_source_folder(source), shard.details["tar"], expected, in_store=False)


def _source_folder(source: str) -> Folder:
    """Open the folder that tar names are relative to. A source is a folder, tar or pattern."""
    if "://" not in source:
        return open_folder(next(p for p in (Path(source), *Path(source).parents) if p.is_dir()))
    if pattern_or_file := re.search(r"[*?\[{]|\.tar$", source, re.IGNORECASE):
        source = source[: pattern_or_file.start()].rpartition("/")[0]
    return _folder_at(source.rstrip("/"))


_folder_at = lru_cache(64)(open_folder)
