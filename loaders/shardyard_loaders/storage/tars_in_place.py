"""Existing tars, read where they lie. Their indexes are in the node's cache."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardyard_loaders.storage.base import Description
from shardyard_loaders.storage.files import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.tars import Tar, TarStorage, usual_roles
from shardyard_store.errors import SourceError, StoreError, UsageError
from shardyard_store.formats.arrow import map_table, table_to_bytes
from shardyard_store.formats.tar_index import MOST_SUFFIXES, TarIndex, common_suffixes
from shardyard_store.formats.tar_scan import scan_tar
from shardyard_store.hashing import hash_bytes, hash_json
from shardyard_store.manifest import VERSION_LENGTH
from shardyard_store.text import decode_text


class TarsInPlace(TarStorage):
    def __init__(self, paths: Sequence[str], title: str, arguments: dict[str, Any]) -> None:
        self._cache = IndexCache()
        self._stamps = [Stamp.of(path) for path in paths]
        root = os.path.commonpath({os.path.dirname(path) for path in paths})
        summary = self._cache.summary(
            title, self._stamps, partial(_summarise, self._cache), partial(self._merge, root)
        )
        self._names: list[str] = summary["suffixes"]
        folder = Path(root)
        task = "".join(_layout_lines(folder, "dataset_type.txt")).lower()
        roles = usual_roles(self._names, multilabel=task == "multilabel")
        classes = _layout_lines(folder, "classnames.txt") if "label" in roles else []
        description = Description(
            title=title,
            version=summary["version"],
            arguments=arguments,
            roles=roles,
            classes={roles["label"]: classes} if classes else {},
            captions_by_line=task == "retrieval",
            passed_over=summary["passed_over"],
            folder=folder,
        )
        super().__init__(description, summary["counts"])

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def lists_all_names(self) -> bool:
        return len(self._names) < MOST_SUFFIXES

    def source(self, index: int) -> str:
        return self.sample(index).shard

    def table(self, columns: Sequence[str]) -> pa.Table:
        raise UsageError(
            f"{self.description.title} holds tars, which have no columns such as '{columns[0]}'. "
            "Name a folder written by save_to_disk, or a release that has those columns."
        )

    def _open(self, shard: int) -> Tar:
        stamp = self._stamps[shard]
        file = DataFile(stamp.path, stamp.size, modified=stamp.modified)
        return Tar(shard, file, TarIndex(_index(self._cache, stamp)))

    def _merge(self, root: str, summaries: list[Summary]) -> Summary:
        files = [
            [os.path.relpath(stamp.path, root), stamp.size, summary["digest"]]
            for stamp, summary in zip(self._stamps, summaries, strict=True)
        ]
        suffixes = Counter(suffix for summary in summaries for suffix in summary["suffixes"])
        return {
            "version": hash_json(files)[:VERSION_LENGTH],
            "counts": [summary["count"] for summary in summaries],
            "suffixes": [suffix for suffix, _ in suffixes.most_common(MOST_SUFFIXES)],
            "passed_over": sum(summary["passed_over"] for summary in summaries),
        }


def _summarise(cache: IndexCache, stamp: Stamp) -> Summary:
    summary: Summary = json.loads(_index(cache, stamp).schema.metadata[b"summary"])
    return summary


def _index(cache: IndexCache, stamp: Stamp) -> pa.Table:
    path = cache.path([stamp], "arrow")
    with suppress(StoreError):  # not there yet, or cleared away, or cut short
        return map_table(path)
    with unchanged(stamp):
        scanned = scan_tar(stamp.path)
    index = scanned.index
    summary = {
        "count": len(index),
        "suffixes": common_suffixes(index),
        "passed_over": scanned.passed_over,
        "digest": _digest(index),
    }
    cache.write(
        path, table_to_bytes(index.replace_schema_metadata({"summary": json.dumps(summary)}))
    )
    return map_table(path)


def _digest(index: pa.Table) -> str:
    """A hash of the values, since Arrow's bytes may differ between versions of pyarrow."""
    members = index["members"].combine_chunks()
    suffixes, offsets, sizes = members.values.flatten()
    numbers = (members.offsets, suffixes.indices, offsets, sizes)
    hashes = [hash_bytes(each.to_numpy().astype("<i8").tobytes()) for each in numbers]
    return hash_json([index["key"].to_pylist(), suffixes.dictionary.to_pylist(), hashes])


def _layout_lines(folder: Path, name: str) -> list[str]:
    """A file of CLIP_benchmark's layout, which lies beside the tars or beside their folder."""
    for path in (folder / name, folder.parent / name):
        if os.path.isfile(path):
            return read_lines(path)
    return []


def read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in decode_text(path.read_bytes()).rstrip().split("\n")]
    except (OSError, ValueError) as error:
        raise SourceError(f"Cannot read {path}: {error}.") from error
