"""Where records lie: in a release, or in Arrow files that are read in place."""

import glob
import os
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardyard_loaders.datasets.base import Origin
from shardyard_loaders.datasets.records_released import RemoteRecords, released_shards
from shardyard_loaders.order import Indices
from shardyard_loaders.remote import Range, in_parallel
from shardyard_loaders.storage.files import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.opening import Location, url_error
from shardyard_store.errors import SourceError, StoreError, UsageError
from shardyard_store.formats.record_fields import (
    Fields,
    fields_from_json,
    fields_to_json,
    join_fields,
)
from shardyard_store.formats.record_index import RECORD_INDEX
from shardyard_store.formats.records import RecordColumns, RecordFile
from shardyard_store.hashing import hash_json
from shardyard_store.manifest import VERSION_LENGTH
from shardyard_store.release import Release
from shardyard_store.shards import SAMPLE_TABLE

# Linux allows a process 65,530 mappings, and a mix has several datasets.
_MOST_MAPPED = 8192


class RecordShard(Protocol):
    def open(self) -> RecordColumns: ...

    def check(self) -> None:
        """Before each read: touching the mapping of a file that has shrunk would be fatal."""

    def source(self, row: int) -> str:
        """The file from which a record first came."""


class Row(NamedTuple):
    file: RecordColumns
    number: int

    @property
    def key(self) -> str:
        return str(self.get("key"))

    @property
    def shard(self) -> str:
        return self.file.path

    def get(self, name: str) -> Any:
        return self.file.get(name, self.number)


@dataclass
class RecordStorage:
    """Records by number, in shards that each process maps when it first needs them."""

    title: str
    """The pinned REF or the path, for messages."""
    version: str
    arguments: dict[str, Any]
    """Plain JSON that opens this again."""
    fields: Fields
    shards: Sequence[RecordShard]
    counts: Sequence[int]
    remote: bool = False
    _mapped: dict[int, RecordColumns] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._starts = [0, *accumulate(self.counts)]
        if not len(self):
            raise SourceError(f"{self.title} holds no records.")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": {}}

    def row(self, index: int) -> Row:
        number = bisect_right(self._starts, index) - 1
        self.shards[number].check()
        file = self._mapped.get(number)
        if file is None:
            file = self._open(number)
        return Row(file, index - self._starts[number])

    def rows(self, indices: Indices) -> list[Row]:
        if self.remote:  # each shard's index takes a request
            numbers = {bisect_right(self._starts, index) - 1 for index in indices.tolist()}
            in_parallel(self._open, numbers - self._mapped.keys())
        return list(map(self.row, indices.tolist()))

    def ranges(self, indices: Indices, names: Collection[str]) -> list[Range]:
        """What reading these fields of these records will ask of a remote store."""
        return [
            each
            for file, row in self.rows(indices)
            if isinstance(file, RemoteRecords)
            for each in file.remote_ranges(row, names)
        ]

    def origin(self, index: int) -> Origin:
        row, shard = self.row(index), self.shards[bisect_right(self._starts, index) - 1]
        return Origin(row.key, row.shard, shard.source(row.number))

    def _open(self, number: int) -> RecordColumns:
        file = self.shards[number].open()
        if len(file) != self.counts[number]:
            raise StoreError(f"{file.path} is damaged. Delete it, and build it again.")
        if len(self._mapped) < _MOST_MAPPED:
            self._mapped[number] = file
        return file


def is_ref(data: object) -> bool:
    if not isinstance(data, str | os.PathLike):
        raise UsageError(f"A dataset's first argument is a REF or a path, not {data!r}.")
    if "://" in str(data):
        raise url_error(str(data))
    return isinstance(data, str) and "/" not in data


def released_records(release: Release, split: str | None) -> RecordStorage:
    manifest = release.manifest
    if split is None:
        split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
    shards = [shard for shard in release.split(split).shards if shard.samples]
    if "fields" not in manifest.tables or not all(RECORD_INDEX in s.files for s in shards):
        raise UsageError(
            f"{release.ref} was made by the recipe '{manifest.recipe}', and holds no records. "
            "Read it with the dataset class of that recipe."
        )
    ref = release.ref
    return RecordStorage(
        title=ref,
        version=manifest.version,
        arguments={"data": ref, "split": split},
        fields=fields_from_json(manifest.tables["fields"]),
        shards=released_shards(release, shards),
        counts=[shard.samples for shard in shards],
        remote=release.dataset.folder.local("") is None,
    )


def records_in_place(data: Location, split: str | None) -> RecordStorage:
    """An Arrow file of records, a glob of them, or a folder that holds them or their splits."""
    place = os.path.abspath(os.path.expanduser(data))
    if "{split}" in place:
        place = place.replace("{split}", split or "train")
    elif os.path.isdir(subfolder := os.path.join(place, split or "train")):
        place = subfolder
    elif split not in (None, "train", os.path.basename(place)):
        raise UsageError(f"{place} has no subfolder '{split}'. To read its files, leave split out.")
    paths = [
        path
        for path in paths_at(place)
        if path.suffix == ".arrow" and path.name not in (SAMPLE_TABLE, RECORD_INDEX)
    ]
    if not paths:
        raise SourceError(f"There are no .arrow files at {place}. Check the path and the split.")
    stamps = [Stamp.of(str(path)) for path in paths]
    merge = partial(merge_summaries, stamps)
    summary = IndexCache().summary(place, stamps, _summarise_in_place, merge)
    shards = [_InPlace(stamp) for stamp in stamps]
    return storage_from(summary, place, {"data": place}, shards)


def paths_at(place: str) -> list[Path]:
    """A file, a folder's content, or what a glob matches. 2.arrow comes before 10.arrow."""
    if os.path.isfile(place):
        return [Path(place)]
    pattern = os.path.join(glob.escape(place), "*") if os.path.isdir(place) else place
    return [Path(path) for path in sorted(glob.glob(pattern), key=lambda path: (len(path), path))]


def summarise_file(file: RecordFile) -> Summary:
    return {"keys": file.keys(), "fields": fields_to_json(file.fields())}


def merge_summaries(stamps: Sequence[Stamp], summaries: list[Summary]) -> Summary:
    """Files read in place pass no checks of a build, so the two that matter most are made here."""
    fields: Fields = {}
    seen: dict[str, str] = {}
    for stamp, summary in zip(stamps, summaries, strict=True):
        if summary["keys"]:
            found, first = fields_from_json(summary["fields"]), next(iter(seen.values()), "")
            fields = join_fields(fields, found, first, stamp.path) if seen else found
        for key in summary["keys"]:
            if key in seen:
                raise SourceError(f"'{key}' is in {seen[key]} and in {stamp.path}. Remove one.")
            seen[key] = stamp.path
    files = [[os.path.basename(stamp.path), stamp.size] for stamp in stamps]
    return {
        "version": hash_json([files, summaries])[:VERSION_LENGTH],
        "fields": fields_to_json(fields),
        "counts": [len(summary["keys"]) for summary in summaries],
    }


def storage_from(
    merged: Mapping[str, Any], title: str, arguments: dict[str, Any], shards: Sequence[RecordShard]
) -> RecordStorage:
    fields = fields_from_json(merged["fields"])
    return RecordStorage(title, merged["version"], arguments, fields, shards, merged["counts"])


class _InPlace(NamedTuple):
    stamp: Stamp

    def open(self) -> RecordFile:
        return RecordFile(self.stamp.path)

    def check(self) -> None:
        DataFile(self.stamp.path, self.stamp.size, modified=self.stamp.modified).check()

    def source(self, row: int) -> str:
        return self.stamp.path


def _summarise_in_place(stamp: Stamp) -> Summary:
    with unchanged(stamp):
        return summarise_file(RecordFile(stamp.path))
