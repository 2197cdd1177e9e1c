"""Arrow files of records that belong to no release, and the checks that a build would make."""

import glob
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.base import RecordShard, RecordStorage
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.records.arrow_file import RecordFile
from shardyard_store.formats.records.fields import (
    Fields,
    fields_from_json,
    fields_to_json,
    join_fields,
)
from shardyard_store.formats.records.index import RECORD_INDEX
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH
from shardyard_store.releases.shards import SAMPLE_TABLE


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

    def sources(self, rows: range) -> list[str]:
        return [self.stamp.path] * len(rows)


def _summarise_in_place(stamp: Stamp) -> Summary:
    with unchanged(stamp):
        return summarise_file(RecordFile(stamp.path))
