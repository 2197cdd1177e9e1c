"""The index of one WebDataset tar: where each sample's members lie.

It is an Arrow table with a row for each sample: `key`, and `members`, a list of `suffix`,
`offset` and `size`. The offset is that of the member's content, past its header.
"""

from collections.abc import Iterable

import pyarrow as pa

TAR_FILE = "data.tar"
INDEX_FILE = "index.arrow"


class IndexBuilder:
    """Collects an index, one whole sample at a time."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._bounds = [0]
        self._suffixes: list[str] = []
        self._offsets: list[int] = []
        self._sizes: list[int] = []

    def add(self, key: str, members: Iterable[tuple[str, int, int]]) -> None:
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
