"""Reading a `grid` release into batches: from a disk, or from a URL by one range for each field."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardyard_loaders.cache import CachedFiles, Range, in_parallel
from shardyard_store.formats.grids.grid import Cells, Floats, Targets
from shardyard_store.formats.grids.packed import CHECKSUMS, chunk_name
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.grid_reader import ReleasedStates
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard


class LocalStates(ReleasedStates):
    def _convert(self, target: Floats, stored: NDArray[Any]) -> None:
        if stored.dtype == target.dtype:
            np.copyto(target, stored)
        else:  # torch widens half precision with the CPU's instructions, and NumPy does not
            torch.from_numpy(target).copy_(torch.from_numpy(np.asarray(_Unprotected(stored))))

    def _sample_tables(self) -> list[pa.Table]:
        names = (self._stored.shard_file(shard, SAMPLE_TABLE) for shard in self._split.shards)
        return [map_table(self._stored.folder.where(name), removable=True) for name in names]


class _Unprotected:
    """A read-only array that claims to be writable, as torch warns of any other. Only read it."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


class RemoteStates(LocalStates):
    def __init__(self, release: Release, split: str, *arguments: Any) -> None:
        files = (file for shard in release.split(split).shards for file in shard.files.values())
        self._files = CachedFiles((file.sha256 for file in files), release.ref)
        super().__init__(release, split, *arguments)

    def ranges(self, channels: Sequence[int], times: Iterable[int]) -> Iterator[Range]:
        """The byte ranges that `read` needs for these channels at these times."""
        for time in times:
            shard, table, row, _ = self._chunks[time]
            checksums = table[CHECKSUMS][row].as_py()
            size, sha256 = self._size // len(checksums), shard.files[chunk_name(row)].sha256
            name = self._chunk_file(shard, row)
            file = self._files.open(self._stored.folder, name, sha256, len(checksums))
            for number in (self._packed[channel] for channel in channels):
                yield Range(file, number, number * size, size, checksums[number])

    def _copy(self, channels: Sequence[int], targets: Targets, cells: Cells) -> None:
        for time, target in targets.items():
            for field, each in zip(target, self.ranges(channels, [time]), strict=True):
                data = each.file.read(each.number, each.offset, each.size, each.checksum)
                self._convert(
                    field, np.frombuffer(data, self._dtype).reshape(self.grid.shape)[cells]
                )

    def _sample_tables(self) -> list[pa.Table]:
        return in_parallel(self._sample_table, self._split.shards)

    def _sample_table(self, shard: Shard) -> pa.Table:
        name = self._stored.shard_file(shard, SAMPLE_TABLE)
        return self._files.table(self._stored.folder, name, shard.files[SAMPLE_TABLE])
