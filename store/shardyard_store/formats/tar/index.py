"""The index of one WebDataset tar, which says where each sample's members are.

It is an Arrow table with a row for each sample: `key`, and `members`, a list of `suffix`, `offset`
and `size`. The offset points at the member's content, after its header.

The index in a release also has `crc32`, a list with one checksum for each member. With it, a reader
detects a damaged reply, or a change to a tar that the store does not own. If its images must be
decoded with other options than the defaults, they are JSON under `decode` in the schema's metadata.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_store.formats.images.any_format import DEFAULT_OPTIONS, DecodeOptions
from shardyard_store.io.arrow import integers

TAR_FILE = "data.tar"
INDEX_FILE = "index.arrow"

IMAGE_SUFFIXES = (
    "jpg",
    "png",
    "jpeg",
    "webp",
    "image.npy",
    "gif",
    "tif",
    "tiff",
    "bmp",
    "ppm",
    "avif",
    "jxl",
    "jp2",
)
"""A sample's image is the first of these members that it has."""

MAX_SUFFIXES = 256
"""The most suffixes that a summary lists. In some tars, no two samples share a suffix."""


class IndexBuilder:
    """Builds an index table, one sample at a time."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._bounds = [0]
        self._suffixes: list[str] = []
        self._offsets: list[int] = []
        self._sizes: list[int] = []

    def add(self, key: str, members: Iterable[tuple[str, int, int]]) -> None:
        """Append a sample, given the suffix, offset and size of each member."""
        for suffix, offset, size in members:
            self._suffixes.append(suffix)
            self._offsets.append(offset)
            self._sizes.append(size)
        self._keys.append(key)
        self._bounds.append(len(self._offsets))

    def table(self) -> pa.Table:
        members = pa.StructArray.from_arrays(
            [
                pa.array(self._suffixes, pa.string()).dictionary_encode(),
                pa.array(self._offsets, pa.int64()),
                pa.array(self._sizes, pa.int64()),
            ],
            names=["suffix", "offset", "size"],
        )
        return pa.table(
            {
                "key": pa.array(self._keys, pa.string()),
                "members": pa.ListArray.from_arrays(pa.array(self._bounds, pa.int32()), members),
            }
        )


class TarIndex:
    """Zero-copy lookups in an index table, at about a microsecond for each member.

    Members are numbered from 0 across the whole tar, in the order of the index. In a slice,
    number 0 is the tar's `first_member`, and `member_count` is still that of the whole tar.
    """

    def __init__(self, table: pa.Table) -> None:
        keys, members = _as_array(table["key"]), _as_array(table["members"])
        suffixes, offsets, sizes = members.values.flatten()
        self.suffixes: list[str] = suffixes.dictionary.to_pylist()
        self._length = len(keys)
        self._key_bounds = integers(keys, "i")
        self._key_bytes = memoryview(keys.buffers()[2] or b"")
        self._bounds = integers(members, "i")
        self._codes = integers(suffixes.indices, "i")
        self._offsets = integers(offsets, "q")
        self._sizes = integers(sizes, "q")
        metadata = table.schema.metadata or {}
        stored = metadata.get(b"decode")
        self.decode_options = DecodeOptions(**json.loads(stored)) if stored else DEFAULT_OPTIONS
        self.first_member = int(metadata.get(b"first_member", 0))
        self.member_count = int(metadata.get(b"member_count", len(offsets)))
        self.has_checksums: bool = "crc32" in table.schema.names
        self._checksums = None
        if self.has_checksums:
            self._checksums = integers(_as_array(table["crc32"]).values, "I")

    @classmethod
    def of_row(cls, row: Mapping[str, Any], schema: pa.Schema) -> "TarIndex":
        """Make an index of one sample from its row's values, for a reader that fetched no more."""
        builder = IndexBuilder()
        builder.add(row["key"], [(m["suffix"], m["offset"], m["size"]) for m in row["members"]])
        table = builder.table().replace_schema_metadata(schema.metadata)
        return cls(with_checksums(table, [row["crc32"]]) if "crc32" in row else table)

    def __len__(self) -> int:
        return self._length

    def key(self, row: int) -> str:
        return str(self._key_bytes[self._key_bounds[row] : self._key_bounds[row + 1]], "utf-8")

    def members(self, row: int) -> dict[str, int]:
        """Map each suffix of the sample in `row` to its member's number."""
        members = {}
        for number in range(self._bounds[row], self._bounds[row + 1]):
            members[self.suffixes[self._codes[number]]] = number
        return members

    def span(self, member: int) -> tuple[int, int]:
        """Return the offset and size of a member's content."""
        return self._offsets[member], self._sizes[member]

    def checksum(self, member: int) -> int | None:
        return None if self._checksums is None else self._checksums[member]


def slice_index(index: pa.Table, first: int, rows: int) -> pa.Table:
    """Return some rows of an index, which note where their members lie among the tar's."""
    bounds = integers(_as_array(index["members"]), "i")
    place = {b"first_member": str(bounds[first]), b"member_count": str(bounds[len(index)])}
    return index.slice(first, rows).replace_schema_metadata((index.schema.metadata or {}) | place)


def with_checksums(index: pa.Table, checksums: Iterable[Iterable[int]]) -> pa.Table:
    """Add the `crc32` column, given each sample's checksums in the order of its members."""
    return index.append_column("crc32", pa.array(checksums, pa.list_(pa.uint32())))


def with_decode_options(index: pa.Table, options: DecodeOptions) -> pa.Table:
    if options == DEFAULT_OPTIONS:
        return index
    return index.replace_schema_metadata({"decode": json.dumps(asdict(options))})


def common_suffixes(index: pa.Table) -> list[str]:
    """Return up to `MAX_SUFFIXES` of an index's suffixes, the most frequent first."""
    suffixes = _as_array(index["members"]).values.field("suffix")
    counts = np.bincount(suffixes.indices.to_numpy())
    first = np.argsort(-counts, kind="stable")[:MAX_SUFFIXES]
    return [suffixes.dictionary[code].as_py() for code in first.tolist()]


def explain_no_image(suffixes: Iterable[str]) -> str:
    """Say that no suffix is an image's, in words that follow "has" in a message."""
    found = list(suffixes)
    text = f"no image member (jpg, png, jpeg, webp), only {', '.join(map(repr, found[:8]))}"
    if any(suffix.rpartition(".")[2] in IMAGE_SUFFIXES for suffix in found):
        text += "; a key ends at a name's first dot, so a dot inside it goes into the suffix"
    return text


def _as_array(column: pa.ChunkedArray) -> pa.Array:
    # combine_chunks copies even a single chunk.
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
