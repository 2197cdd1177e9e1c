"""Samples in WebDataset tars, and the loader's two ways to fetch their bytes."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_loaders.cache import CachedFile, Range
from shardyard_loaders.storage.base import LazySample, Storage
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.scanning import SIZE_COLUMNS, scan, scan_sizes
from shardyard_store.errors import SampleError, ShardyardError, UsageError
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.index import TarIndex, explain_no_image
from shardyard_store.formats.tar.members import decode_label, find_image
from shardyard_store.formats.tar.metadata import find_metadata, parse_metadata, scalar_fields
from shardyard_store.formats.tar.reader import TarReader, TarSample
from shardyard_store.releases.sample_table import join_shards, sample_rows, with_metadata

_SMALL_MEMBER_BYTES = 8192
_ANNOTATIONS = {
    "key": pa.string(),
    "label": pa.int64(),
    "labels": pa.list_(pa.int64()),
    "text": pa.string(),
}


class LocalTar(TarReader):
    """A tar on a local or network file system."""

    def __init__(self, file: DataFile, index: TarIndex, *, verify: bool = False) -> None:
        super().__init__(file.path, index, verify=verify)
        self._file = file

    def fetch(self, member: int, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)

    def fetch_into(self, offset: int, buffers: Sequence[Any]) -> int:
        return self._file.read_into(offset, buffers)

    def changed(self, detail: str) -> ShardyardError:
        return self._file.changed(f": {detail}")


class CachedTar(TarReader):
    """A remote tar, read through the node's cache.

    The cache verifies the checksums itself, because it retries a reply that does not match.
    """

    def __init__(self, file: CachedFile, index: TarIndex) -> None:
        super().__init__(file.path, index)
        self._file = file

    def fetch(self, member: int, offset: int, size: int) -> bytes:
        index = self.index
        return self._file.read(index.first_member + member, offset, size, index.checksum(member))

    def ranges(self, row: int, names: Collection[str | None] | None) -> Iterator[Range]:
        """Yield the byte ranges to prefetch for a sample; see `Storage.ranges` for `names`."""
        index = self.index
        for member in _members_to_prefetch(index, row, names):
            number = index.first_member + member
            yield Range(self._file, number, *index.span(member), index.checksum(member))


class TarStorage(Storage[TarReader]):
    """A storage whose shards are indexed tars."""

    def sample(self, index: int) -> TarSample:
        # This inlines `_locate`, whose call is a measurable part of reading a raw image.
        number = bisect_right(self._starts, index) - 1
        if (tar := self._open_shards.get(number)) is None:
            return TarSample(*self._locate(index))
        return TarSample(tar, index - self._starts[number])

    def ranges(
        self, indices: Sequence[int], names: Collection[str | None] | None
    ) -> Iterator[Range]:
        for tar, row in self._locate_all(indices):
            if isinstance(tar, CachedTar):
                yield from tar.ranges(row, names)

    def image_name(self) -> None:
        if self.lists_all_names and not find_image(self.names):
            raise UsageError(
                f"{self.description.title} has {explain_no_image(self.names)}. Name the member "
                "with columns={'image': SUFFIX}, or read any members with Samples."
            )

    def _scanned_table(self, columns: Collection[str] | None) -> pa.Table:
        """Compute columns of the sample table from the members, reading only those it must."""
        if columns is None or set(columns) - {"key", *SIZE_COLUMNS}:
            roles, by_line = self.description.roles, self.description.captions_by_line
            describe = partial(_annotations, roles=roles, by_line=by_line)
            names = [*roles.values(), *filter(None, [find_metadata(self.names)])]
            table = join_shards(scan(self, ["annotations", roles, by_line], names, describe))
        else:
            table = self._keys()
        wants_sizes = columns is None or not set(columns).isdisjoint(SIZE_COLUMNS)
        if wants_sizes and (find_image(self.names) or not self.lists_all_names):
            sizes = scan_sizes(self, None, exif=True)
            for name in SIZE_COLUMNS:
                table = table.drop_columns([each for each in table.column_names if each == name])
                table = table.append_column(name, sizes[name])
        return table

    @abstractmethod
    def _keys(self) -> pa.Table:
        """Return the column `key`, from the tars' indexes."""


def _annotations(
    samples: Iterator[LazySample], roles: Mapping[str, str], by_line: bool
) -> pa.Table:
    """Tabulate labels, captions and JSON fields. A malformed member gives nulls."""
    rows = []
    metadata: list[dict[str, Any]] = []
    for sample in samples:
        row: dict[str, Any] = {"key": sample.key}
        for role, suffix in roles.items():
            if (member := sample.get(suffix)) is None:
                continue
            with suppress(ValueError, SampleError):
                if role == "text":
                    row[role] = next(iter(decode_captions(member, by_line)), "")
                elif isinstance(label := decode_label(member), int):
                    row[role] = label
                else:
                    row["labels"] = np.flatnonzero(label).tolist()
        rows.append(row)
        metadata.append({})
        if name := find_metadata(list(sample.names())):
            with suppress(SampleError):
                metadata[-1] = scalar_fields(parse_metadata(sample.get(name)))
    present = {name for row in rows for name in row}
    schema = pa.schema({name: kind for name, kind in _ANNOTATIONS.items() if name in present})
    return sample_rows(with_metadata(pa.Table.from_pylist(rows, schema), metadata))


def _members_to_prefetch(
    index: TarIndex, row: int, names: Collection[str | None] | None
) -> Iterable[int]:
    """Return the requested members, plus small ones: skipping those would split a request."""
    members = index.members(row)
    if names is None:
        return members.values()
    image = None in names and find_image(members)
    return [
        member
        for name, member in members.items()
        if name in names or name == image or index.span(member)[1] <= _SMALL_MEMBER_BYTES
    ]
