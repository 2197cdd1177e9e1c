"""Reading existing tars in place. Their indexes are kept in the node's cache."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from shardyard_loaders.storage.base import StorageInfo
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.open_shards import Opened
from shardyard_loaders.storage.tars.base import LocalTar, TarStorage
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.formats.tar.index import MAX_SUFFIXES, TarIndex, common_suffixes
from shardyard_store.formats.tar.members import default_roles
from shardyard_store.formats.tar.reader import TarReader
from shardyard_store.formats.tar.scan import ScannedTar, scan_tar
from shardyard_store.hashing import hash_bytes, hash_json
from shardyard_store.io.arrow import map_table, table_to_bytes
from shardyard_store.io.text import decode_text
from shardyard_store.releases.manifest import VERSION_LENGTH


class TarFiles(Protocol):
    """A list of local or remote tars, each stamped with the state in which it was found."""

    stamps: list[Stamp]
    remote: bool

    @property
    def names(self) -> list[str]:
        """The tars' names, relative to their deepest common folder."""

    @property
    def folder(self) -> Path | None: ...

    def scan(self, stamp: Stamp) -> ScannedTar: ...

    def open(self, stamp: Stamp, index: TarIndex) -> TarReader: ...

    def read_nearby(self, name: str) -> tuple[str, bytes] | None:
        """Return the location and content of a file in the tars' folder or its parent."""


class LocalTars:
    remote = False

    def __init__(self, paths: Sequence[str]) -> None:
        self.stamps = [Stamp.of(path) for path in paths]
        self.folder = Path(os.path.commonpath({os.path.dirname(path) for path in paths}))

    @property
    def names(self) -> list[str]:
        return [os.path.relpath(stamp.path, self.folder) for stamp in self.stamps]

    def scan(self, stamp: Stamp) -> ScannedTar:
        with unchanged(stamp):
            return scan_tar(stamp.path)

    def open(self, stamp: Stamp, index: TarIndex) -> LocalTar:
        return LocalTar(DataFile(stamp.path, stamp.size, modified=stamp.modified), index)

    def read_nearby(self, name: str) -> tuple[str, bytes] | None:
        for path in (self.folder / name, self.folder.parent / name):
            if os.path.isfile(path):
                return str(path), _read(path)
        return None


class TarsInPlace(TarStorage):
    def __init__(self, tars: TarFiles, title: str, arguments: dict[str, Any]) -> None:
        self.remote = tars.remote
        self._tars = tars
        self._cache = IndexCache(remote=tars.remote)
        self._uncached: dict[Stamp, pa.Table] = {}
        summary = self._cache.summary(title, tars.stamps, self._summarise, self._merge)
        self._names: list[str] = summary["suffixes"]
        task = "".join(self._layout_lines("dataset_type.txt")).lower()
        roles = default_roles(self._names, multilabel=task == "multilabel")
        classes = self._layout_lines("classnames.txt") if "label" in roles else []
        description = StorageInfo(
            title=title,
            version=summary["version"],
            arguments=arguments,
            roles=roles,
            classes={roles["label"]: classes} if classes else {},
            captions_by_line=task == "retrieval",
            passed_over=summary["passed_over"],
            folder=tars.folder,
        )
        super().__init__(description, [0, *accumulate(summary["counts"])])

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def lists_all_names(self) -> bool:
        return len(self._names) < MAX_SUFFIXES

    def source(self, index: int) -> str:
        return self.sample(index).shard

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        return self._scanned_table(columns)

    def stamps(self) -> Sequence[Stamp]:
        return self._tars.stamps

    def _keys(self) -> pa.Table:
        return pa.concat_tables(self._index(stamp).select(["key"]) for stamp in self._tars.stamps)

    def _open(self, shard: int, page: int | None) -> Opened[TarReader]:
        stamp = self._tars.stamps[shard]
        return Opened(self._tars.open(stamp, TarIndex(self._index(stamp))))

    def _index(self, stamp: Stamp) -> pa.Table:
        if stamp in self._uncached:
            return self._uncached[stamp]
        path = self._cache.path([stamp], "arrow")
        with suppress(StoreError):  # the entry is missing or truncated
            return map_table(path)
        index = _with_summary(self._tars.scan(stamp))
        with self._cache.if_possible():
            self._cache.write(path, table_to_bytes(index))
            return map_table(path)
        self._uncached[stamp] = index
        return index

    def _summarise(self, stamp: Stamp) -> Summary:
        summary: Summary = json.loads(self._index(stamp).schema.metadata[b"summary"])
        return summary

    def _layout_lines(self, name: str) -> list[str]:
        """Return the lines of a file of CLIP_benchmark's layout, or none if it is absent."""
        found = self._tars.read_nearby(name)
        return _lines(*found) if found else []

    def _merge(self, summaries: list[Summary]) -> Summary:
        tars = zip(self._tars.names, self._tars.stamps, summaries, strict=True)
        files = [[name, stamp.size, summary["digest"]] for name, stamp, summary in tars]
        suffixes = Counter(suffix for summary in summaries for suffix in summary["suffixes"])
        return {
            "version": hash_json(files)[:VERSION_LENGTH],
            "counts": [summary["count"] for summary in summaries],
            "suffixes": [suffix for suffix, _ in suffixes.most_common(MAX_SUFFIXES)],
            "passed_over": sum(summary["passed_over"] for summary in summaries),
        }


def _with_summary(scanned: ScannedTar) -> pa.Table:
    index = scanned.index
    summary = {
        "count": len(index),
        "suffixes": common_suffixes(index),
        "passed_over": scanned.passed_over,
        "digest": _digest(index),
    }
    return index.replace_schema_metadata({"summary": json.dumps(summary)})


def _digest(index: pa.Table) -> str:
    """Hash an index's values. Arrow's bytes may differ between versions of pyarrow."""
    members = index["members"].combine_chunks()
    suffixes, offsets, sizes = members.values.flatten()
    numbers = (members.offsets, suffixes.indices, offsets, sizes)
    hashes = [hash_bytes(each.to_numpy().astype("<i8").tobytes()) for each in numbers]
    return hash_json([index["key"].to_pylist(), suffixes.dictionary.to_pylist(), hashes])


def read_lines(path: Path) -> list[str]:
    return _lines(str(path), _read(path))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error}.") from error


def _lines(where: str, data: bytes) -> list[str]:
    try:
        return [line.strip() for line in decode_text(data, where=where).rstrip().split("\n")]
    except ValueError as error:
        raise SourceError(f"Cannot read {where}: {error}.") from error
