"""Reading a `grid` release from a URL, with one byte range for each channel at each time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardyard_loaders.cache import CachedFiles, Range, in_parallel
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.grid import Targets
from shardyard_store.formats.grids.packed import CHECKSUMS, chunk_name
from shardyard_store.formats.grids.times import Date
from shardyard_store.releases.grid_reader import ReleasedStates
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard


class RemoteStates(ReleasedStates):
    def __init__(
        self,
        release: Release,
        split: str,
        prognostic: Names,
        boundary: Names,
        start: Date | None,
        end: Date | None,
    ) -> None:
        files = (file for shard in release.split(split).shards for file in shard.files.values())
        self._files = CachedFiles((file.sha256 for file in files), release.ref)
        super().__init__(release, split, prognostic, boundary, start, end)

    def ranges(self, channels: Sequence[int], times: Iterable[int]) -> Iterator[Range]:
        """The byte ranges that `read` needs for these channels at these times."""
        for time in times:
            shard, table, row, _ = self._chunks[time]
            checksums = table[CHECKSUMS][row].as_py()
            name, size = chunk_name(row), self._size // len(checksums)
            file = self._files.open(
                self._stored.folder,
                self._stored.shard_file(shard, name),
                shard.files[name].sha256,
                len(checksums),
            )
            for number in (self._packed[channel] for channel in channels):
                yield Range(file, number, number * size, size, checksums[number])

    def read(self, channels: Sequence[int], targets: Targets) -> None:
        for time, target in targets.items():
            for field, each in zip(target, self.ranges(channels, [time]), strict=True):
                data = each.file.read(each.number, each.offset, each.size, each.checksum)
                field[...] = np.frombuffer(data, "<f4").reshape(field.shape)

    def _sample_tables(self) -> list[pa.Table]:
        return in_parallel(self._sample_table, self._split.shards)

    def _sample_table(self, shard: Shard) -> pa.Table:
        name = self._stored.shard_file(shard, SAMPLE_TABLE)
        return self._files.table(self._stored.folder, name, shard.files[SAMPLE_TABLE])
