"""Reading the table and the samples of a released shard, whether it holds tars, records or a view.

Everything that reads another dataset's samples goes through here, so it works on views too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from shardyard_store.errors import StoreError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordFile, flat_values
from shardyard_store.formats.tar.index import INDEX_FILE, TarIndex
from shardyard_store.formats.tar.reader import TarReader, TarSample
from shardyard_store.formats.tar.stream import FileReader
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.release import Release
from shardyard_store.releases.sample_table import sample_rows
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard
from shardyard_store.releases.store import StoredDataset
from shardyard_store.releases.tar_location import TarLocation, find_tar
from shardyard_store.releases.tar_shards import holds_tars
from shardyard_store.releases.views import (
    LEFT_OUT_FILE,
    ROLE_MEMBERS,
    ROW,
    ROWS_FILE,
    base_shard,
    caption_fields,
    superseded_fields,
    with_view_columns,
)

ReadTable = Callable[[CheckedFile], pa.Table]
"""Fetches one of a shard's Arrow files."""


def read_mapped(file: CheckedFile) -> pa.Table:
    """Map a local Arrow file without reading it. A remote one is fetched and verified."""
    return file.folder.table(file.name, file.expected.sha256)


def read_verified(file: CheckedFile) -> pa.Table:
    """Read an Arrow file, and raise WrongBytesError unless it matches its checksum."""
    if path := file.folder.local(file.name):
        with suppress(OSError), pa.memory_map(str(path)) as mapped:
            if hash_bytes(data := mapped.read_buffer()) == file.expected.sha256:
                return pa.ipc.open_file(data).read_all()
        file.check()  # which says what is wrong
    return read_mapped(file)


@dataclass(frozen=True)
class Sample:
    """One sample of a release, with a view's columns applied. Its data is read on access."""

    key: str
    source: str
    content_hash: str
    """The hash of the sample as it is stored. A view's columns do not change it."""
    columns: Mapping[str, Any]
    """The sample's row of the sample table."""
    members: Mapping[str, bytes] = field(default_factory=dict)
    """For a sample of a tar, the content of each member by its suffix."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """For a record, its fields."""
    replaced: Mapping[str, Any] = field(default_factory=dict)
    """The `columns` that a view has added or replaced."""
    tar: TarSample | None = None
    """The sample of a tar as it is stored, which can find and decode its image."""


@dataclass(frozen=True)
class ReleasedShard:
    """A shard of any release. It pickles cheaply, and opens no file until it is read."""

    stored: StoredDataset
    shard: Shard
    source: str
    """The location of the base's source, which holds the data of a `tars` release."""
    base_dataset: str | None = None
    """For a shard of a view, the name of the dataset whose files hold its samples."""

    @property
    def base(self) -> "ReleasedShard":
        """The shard whose files hold the samples: this one, unless it belongs to a view."""
        if self.base_dataset is None:
            return self
        stored = StoredDataset(self.stored.folder, self.base_dataset)
        return ReleasedShard(stored, base_shard(self.shard), self.source)

    def file(self, name: str) -> CheckedFile:
        return CheckedFile.of_shard(self.stored, self.shard, name)

    def selection(self, read: ReadTable = read_mapped) -> pa.Table | None:
        """Return `ROW` and the view's own columns, or None if this is no shard of a view."""
        return None if self.base_dataset is None else read(self.file(ROWS_FILE))

    def stored_table(self, read: ReadTable = read_mapped) -> pa.Table:
        """Return the shard's rows of `samples.arrow`, with a view's columns applied."""
        return _selected(read(self.base.file(SAMPLE_TABLE)), self.selection(read))

    def table(self, read: ReadTable = read_mapped, *, all_columns: bool = False) -> pa.Table:
        """Return the shard's rows of the sample table; see `sample_rows`."""
        rows = sample_rows(read(self.base.file(SAMPLE_TABLE)), all_columns=all_columns)
        return _selected(rows, self.selection(read))

    def schema(self, read: ReadTable = read_mapped) -> pa.Schema:
        """Return the schema of `table`, without copying any row."""
        stored, selection = read(self.base.file(SAMPLE_TABLE)), self.selection(read)
        return _selected(
            sample_rows(stored[:0]), None if selection is None else selection[:0]
        ).schema

    def left_out(self, read: ReadTable = read_mapped) -> pa.Table | None:
        """Return the sample table of what a view's shard left out, or None if that is nothing.

        The rows are those of the base. They gain `cause` and, with `dedupe`, `duplicate_of`.
        """
        if self.base_dataset is None or LEFT_OUT_FILE not in self.shard.files:
            return None
        base = sample_rows(read(self.base.file(SAMPLE_TABLE)))
        return _selected(base, read(self.file(LEFT_OUT_FILE)))

    def field_table(self, names: Sequence[str]) -> pa.Table:
        """Return those of these fields that the records have. An array becomes a flat list."""
        with self.base.file(RECORDS_FILE).on_disk() as path:
            stored = map_table(path)
        table = pa.table({n: flat_values(stored, n) for n in names if n in stored.column_names})
        selection = self.selection(read_verified)
        return table if selection is None else table.take(selection[ROW])

    def locate_tar(self) -> TarLocation:
        """Find the base's tar. In a remote store, this costs a request unless the base holds it."""
        base = self.base
        return find_tar(base.stored, base.source, base.shard)

    def tar_index(self, read: ReadTable) -> TarIndex:
        """Return the index of the base's tar. Its rows are those of the base's sample table."""
        base = self.base
        file = base.file(INDEX_FILE)
        if len(index := TarIndex(read(file))) != base.shard.samples:
            where = file.folder.where(file.name)
            raise StoreError(f"{where} is damaged. Delete it, and run `shardyard build`.")
        return index

    @contextmanager
    def open(self) -> Iterator["ShardSamples"]:
        """Yield the shard's samples. Remote files are downloaded for the duration of the block.

        Every file is compared with its SHA-256 first, and one that differs raises WrongBytesError.
        """
        base = self.base
        with ExitStack() as stack:
            tar, records = None, None
            if holds_tars([base.shard]):
                location = base.locate_tar()
                index = base.tar_index(lambda each: map_table(stack.enter_context(each.on_disk())))
                file = stack.enter_context(open(stack.enter_context(location.on_disk()), "rb"))
                tar = FileReader(file, location.folder.where(location.name), index)
            elif RECORDS_FILE in base.shard.files:
                records = RecordFile(stack.enter_context(base.file(RECORDS_FILE).on_disk()))
            yield ShardSamples(
                self.table(read_verified, all_columns=True),
                self.selection(read_verified),
                tar,
                records,
            )


def shards_of(release: Release, split: str) -> list[ReleasedShard]:
    """Return the shards of a split in order, including those that have no sample."""
    stored, found = release.dataset, release.split(split)
    if (view := release.manifest.view) is None:
        return [ReleasedShard(stored, shard, found.source) for shard in found.shards]
    source = view.splits[split].base_source
    return [ReleasedShard(stored, shard, source, view.base_dataset) for shard in found.shards]


def all_shards_of(release: Release) -> list[ReleasedShard]:
    return [shard for split in release.manifest.splits for shard in shards_of(release, split)]


class ShardSamples:
    """The samples of an open shard, by row."""

    def __init__(
        self,
        table: pa.Table,
        selection: pa.Table | None,
        tar: TarReader | None,
        records: RecordFile | None,
    ) -> None:
        self.table = table
        """The shard's rows of the sample table, with all columns."""
        self._columns = table.to_pydict()
        self._rows = range(len(table)) if selection is None else selection[ROW].to_pylist()
        self._replaced = [] if selection is None else selection.column_names[1:]
        self._tar, self._records = tar, records
        self._fields = list(records.fields()) if records else []

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        columns = {name: values[index] for name, values in self._columns.items()}
        replaced = {name: columns[name] for name in self._replaced}
        row = self._rows[index]
        sample = partial(
            Sample, columns["key"], columns["source"], columns["content_hash"], columns
        )
        if self._tar:
            tar = self._tar.sample(row)
            members = _Overlay(list(tar.names()), tar.get, _as_members(replaced))
            return sample(members=members, replaced=replaced, tar=tar)
        if self._records:
            get = partial(self._records.get, row=row)
            fields = _Overlay(self._fields, get, _as_fields(replaced, self._fields))
            return sample(fields=fields, replaced=replaced)
        return sample(replaced=replaced)


class _Overlay(Mapping[str, Any]):
    """Stored values, which are read on access, under a view's replacements."""

    def __init__(
        self, names: Sequence[str], read: Callable[[str], Any], replacements: Mapping[str, Any]
    ) -> None:
        self._names = dict.fromkeys([*names, *replacements])
        self._read, self._replacements = read, replacements

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._replacements[name] if name in self._replacements else self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _as_members(replaced: Mapping[str, Any]) -> dict[str, bytes]:
    roles = (role for role in ROLE_MEMBERS if role in replaced)
    return {ROLE_MEMBERS[role]: str(replaced[role]).encode() for role in roles}


def _as_fields(replaced: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    superseded = superseded_fields(replaced, names)
    return {**replaced, **{name: caption_fields(replaced["text"])[name] for name in superseded}}


def _selected(table: pa.Table, selection: pa.Table | None) -> pa.Table:
    """Take the rows that `selection` lists, and add or replace its other columns."""
    if selection is None:
        return table
    return with_view_columns(table, selection.drop_columns(ROW), selection[ROW])
