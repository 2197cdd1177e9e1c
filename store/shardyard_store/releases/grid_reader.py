"""Reading the states of one split of a `grid` release."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardyard_store.errors import UsageError
from shardyard_store.formats.grids.channels import Names, choose_channels
from shardyard_store.formats.grids.grid import Floats, Grid, Targets
from shardyard_store.formats.grids.packed import chunk_name, map_state, unusable_chunk_error
from shardyard_store.formats.grids.times import Date, Times
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard

# A chunk that stays mapped is copied with no page faults, but its page tables cost 0.2% of it.
_MAX_MAPPED_BYTES = 128 << 30
_MAX_MAPPED_CHUNKS = 8192


class _Chunk(NamedTuple):
    """The file that holds the state at one time."""

    shard: Shard
    table: pa.Table
    """The shard's sample table."""
    row: int
    path: str


class ReleasedStates:
    """The states of a split. `read` maps their chunks, so it needs a store on a disk."""

    def __init__(
        self,
        release: Release,
        split: str,
        prognostic: Names = None,
        boundary: Names = None,
        start: Date | None = None,
        end: Date | None = None,
    ) -> None:
        manifest, stored = release.manifest, release.dataset
        if manifest.recipe != "grid":
            raise UsageError(
                f"{release.ref} was made by the recipe '{manifest.recipe}', and holds no grid. "
                "Read it with the dataset class of that recipe."
            )
        self.title = f"{release.ref}, split '{split}'"
        self.version = manifest.version
        self._split = release.split(split)
        tables = {k: v for k, v in manifest.tables.items() if not k.startswith("climatology")}
        whole = Grid.from_tables(ArrayFiles.of_releases(stored).load(tables))
        self._select_channels(whole, prognostic, boundary)

        self._stored = stored
        samples = self._sample_tables()
        seconds = np.concatenate([table["seconds"].to_numpy() for table in samples])
        times = Times(tables["calendar"], seconds)
        part = times.between(start, end, self.title)
        self.times = times[part]
        self._chunks = [
            _Chunk(shard, table, at, stored.folder.where(stored.shard_file(shard, chunk_name(at))))
            for shard, table in zip(self._split.shards, samples, strict=True)
            for at in range(shard.samples)
        ][part]
        self._size = 4 * whole.mask.size
        max_mapped = max(1, min(_MAX_MAPPED_CHUNKS, _MAX_MAPPED_BYTES // self._size))
        self._map = lru_cache(max_mapped)(partial(map_state, shape=whole.mask.shape))

    def read(self, channels: Sequence[int], targets: Targets) -> None:
        """Copy `channels` of each time in `targets` into that time's array."""
        runs = _runs([self._packed[channel] for channel in channels])
        for time, target in targets.items():
            state = self._state(time)
            for in_target, packed in runs:
                np.copyto(target[in_target], state[packed])

    def origin(self, time: int) -> tuple[str, str]:
        """Return the id of the shard that holds a time, and the source file that it came from."""
        shard, table, row, _ = self._chunks[time]
        source = table["source"][row].as_py()
        return shard.id, self._split.source if source == "." else source

    def _sample_tables(self) -> list[pa.Table]:
        names = [self._stored.shard_file(shard, SAMPLE_TABLE) for shard in self._split.shards]
        return self._stored.folder.map(self._stored.folder.table, names)

    def _select_channels(self, whole: Grid, prognostic: Names, boundary: Names) -> None:
        """Select channels. A list that is None is as built, minus those in the other list."""
        built = whole.channels
        if prognostic is None:
            prognostic = [name for name in built.prognostic if name not in _as_list(boundary)]
        if boundary is None:
            boundary = [name for name in built.boundary if name not in _as_list(prognostic)]
        channels = choose_channels(prognostic, boundary, built.names, self.title, derive=False)
        at = self._packed = [built.names.index(name) for name in channels.names]
        self.grid = replace(
            whole, channels=channels, mask=whole.mask[at], mean=whole.mean[at], std=whole.std[at]
        )

    def _state(self, time: int) -> Floats:
        path = self._chunks[time].path
        # Reading the mapping of a truncated or stale file would kill the process.
        with suppress(OSError):
            if os.stat(path).st_size == self._size:
                return self._map(path)
        raise unusable_chunk_error(path)


def _as_list(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def _runs(channels: Sequence[int]) -> list[tuple[slice, slice]]:
    """For each run of consecutive channels, return its slice of the list and of a chunk."""
    starts = [at for at, each in enumerate(channels) if not at or each != channels[at - 1] + 1]
    return [
        (slice(start, stop), slice(channels[start], channels[stop - 1] + 1))
        for start, stop in zip(starts, [*starts[1:], len(channels)], strict=False)
    ]
