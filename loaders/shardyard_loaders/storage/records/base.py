"""Records by number, whichever shards hold them; and the opening of a release of them."""

import math
import os
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

from shardyard_loaders.cache import Range, in_parallel
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.opening import url_error
from shardyard_loaders.storage.records.released import RemoteRecords, released_shards
from shardyard_store.errors import SourceError, StoreError, UsageError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordColumns
from shardyard_store.formats.records.fields import Fields, fields_from_json
from shardyard_store.formats.records.index import RECORD_INDEX
from shardyard_store.releases.release import Release

# Linux allows a process 65,530 mappings, and a mix has several datasets.
_MOST_MAPPED = 8192


class RecordShard(Protocol):
    def open(self) -> RecordColumns: ...

    def check(self) -> None:
        """Before each read: touching the mapping of a file that has shrunk would be fatal."""

    def sources(self, rows: range) -> list[str]:
        """The file from which each of these records first came."""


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
    size: float = math.inf
    """The bytes of all records, where that is known."""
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
        [source] = shard.sources(range(row.number, row.number + 1))
        return Origin(row.key, row.shard, source)

    def sources(self, count: int) -> list[str]:
        """Those of the first so many records."""
        return [
            source
            for shard, (start, end) in zip(self.shards, pairwise(self._starts), strict=True)
            if start < count
            for source in shard.sources(range(min(end, count) - start))
        ]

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
        size=sum(shard.files[RECORDS_FILE].size for shard in shards),
    )
