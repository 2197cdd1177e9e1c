"""Reading the states of one split of a `grid` release."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardyard_store.errors import StoreError
from shardyard_store.formats.grids import metadata, packed
from shardyard_store.formats.grids.channels import (
    Names,
    at_level,
    canonical_name,
    choose_channels,
    expand_names,
)
from shardyard_store.formats.grids.grid import ALL_CELLS, Cells, Floats, Grid, Targets
from shardyard_store.formats.grids.statistics import measure_tendency_std
from shardyard_store.formats.grids.times import Period, Times
from shardyard_store.io.network_disk import can_map
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.release import Release, wrong_class_error
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard

# A chunk that stays mapped is copied with no page faults, but its page tables cost 0.2% of it.
_MAX_MAPPED_BYTES = 128 << 30
_MAX_MAPPED_CHUNKS = 8192
_GRID_ARRAYS = ("latitudes", "longitudes", "mask")
_WHOLE_SPLIT = Period()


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
        period: Period = _WHOLE_SPLIT,
        static: Names = None,
    ) -> None:
        manifest, stored = release.manifest, release.dataset
        if manifest.recipe != "grid":
            raise wrong_class_error(release.ref, manifest.recipe, "grid")
        self.title = f"{release.ref}, split '{split}'"
        self.version = manifest.version
        self._release, self._stored, self._period = release, stored, period
        self._split_name, self._split = split, release.split(split)
        tables = manifest.tables
        whole = Grid.from_tables(tables | {name: self._load(name) for name in _GRID_ARRAYS})
        self.info: Mapping[str, metadata.ChannelInfo] = metadata.info_from_tables(
            tables, manifest.annotations
        )
        self._select_channels(whole, prognostic, boundary)
        built = tables.get("static", ())
        self._static = (
            built if static is None else expand_names("static", static, built, self.title)
        )

        samples = self._sample_tables()
        seconds = np.concatenate([table["seconds"].to_numpy() for table in samples])
        if "step" in tables:  # it was built with gaps
            period = replace(period, gaps="skip")
        record = Times(tables["calendar"], seconds, tables.get("step", 0))
        indices, self.times = period.pick(record, self.title)
        chunks = [
            _Chunk(shard, table, row, stored.folder.where(self._chunk_file(shard, row)))
            for shard, table in zip(self._split.shards, samples, strict=True)
            for row in range(shard.samples)
        ]
        self._chunks = [chunks[index] for index in indices.tolist()]
        self._dtype = packed.stored_type(tables)
        self._size = self._dtype.itemsize * whole.mask.size
        max_mapped = max(1, min(_MAX_MAPPED_CHUNKS, _MAX_MAPPED_BYTES // self._size))
        mapper = partial(packed.map_state, shape=whole.mask.shape, dtype=self._dtype)
        self._map = lru_cache(max_mapped)(mapper)

    def read(
        self,
        channels: Sequence[int],
        targets: Targets,
        cells: Cells = ALL_CELLS,
        *,
        keep_nan: bool = False,
    ) -> None:
        self._copy(channels, targets, cells)
        if not keep_nan:
            return
        land = ~self.grid.mask[(list(channels), *cells)]
        for time, target in targets.items():
            _, table, row, _ = self._chunks[time]
            without_value = land
            if missing := table["missing"][row].as_py():
                without_value = packed.cells_without_value(target)
                self._require_distinct(np.count_nonzero(without_value > land) - missing, time)
            target[without_value] = np.nan

    def origin(self, time: int) -> tuple[str, str]:
        """Return the id of the shard that holds a time, and the source file that it came from."""
        shard, table, row, _ = self._chunks[time]
        source = table["source"][row].as_py()
        return shard.id, self._split.source if source == "." else source

    @cached_property
    def static(self) -> Mapping[str, Floats]:
        return {name: self._load(metadata.static_table(name)) for name in self._static}

    def coordinates(self) -> dict[str, metadata.Coordinate]:
        return metadata.coordinates_from_tables(self._release.manifest.annotations, self._load)

    def tendency_std(self) -> Floats:
        """Return the recorded values, and measure any others over the times of the statistics."""
        manifest, frequency = self._release.manifest, self._period.frequency
        recorded = manifest.annotations.get("tendency_std") if frequency is None else None
        found = np.array([recorded and recorded[each] for each in self._packed], np.float32)
        if unknown := np.flatnonzero(np.isnan(found)).tolist():
            split = "train" if "train" in manifest.splits else self._split_name
            period = Period(**manifest.params.get("statistics", {}), frequency=frequency)
            names = [self.grid.channels.names[each] for each in unknown]
            training = type(self)(self._release, split, names, (), period)
            found[unknown] = measure_tendency_std(training, range(len(names)))
        return found

    def _copy(self, channels: Sequence[int], targets: Targets, cells: Cells) -> None:
        runs = _runs([self._packed[channel] for channel in channels])
        read: Callable[[slice], NDArray[Any]]
        for time, target in targets.items():
            if self._can_map:
                read = self._state(time).__getitem__
            else:
                path = self._chunks[time].path
                read = partial(packed.read_channels, path, self.grid.shape, self._dtype)
            for in_target, in_chunk in runs:
                self._convert(target[in_target], read(in_chunk)[(slice(None), *cells)])

    @cached_property
    def _can_map(self) -> bool:
        with suppress(OSError):
            return can_map(self._chunks[0].path)
        return False

    def _convert(self, target: Floats, stored: NDArray[Any]) -> None:
        np.copyto(target, stored)

    def _load(self, table: str) -> NDArray[Any]:
        reference = {table: self._release.manifest.tables[table]}
        array: NDArray[Any] = ArrayFiles.of_releases(self._stored).load(reference)[table]
        return array

    def _chunk_file(self, shard: Shard, row: int) -> str:
        return self._stored.shard_file(shard, packed.chunk_name(row))

    def _sample_tables(self) -> list[pa.Table]:
        names = [self._stored.shard_file(shard, SAMPLE_TABLE) for shard in self._split.shards]
        return self._stored.folder.map(self._stored.folder.table, names)

    def _select_channels(self, whole: Grid, prognostic: Names, boundary: Names) -> None:
        """Select channels. A list that is None is as built, minus those in the other list."""
        built = whole.channels
        places = {name: place for place, name in enumerate(built.names)}
        for place, name in enumerate(built.names):
            if (level := self.info[name].level) is not None:
                places.setdefault(at_level(self.info[name].variable, level), place)

        def besides(names: Sequence[str], taken: Names) -> list[str]:
            listed = [taken] if isinstance(taken, str) else taken or ()
            used = {places.get(canonical_name(str(name))) for name in listed}
            return [name for name in names if places[name] not in used]

        if prognostic is None:
            prognostic = besides(built.prognostic, boundary)
        if boundary is None:
            boundary = besides(built.boundary, prognostic)
        channels = choose_channels(prognostic, boundary, places, self.title, derive=False)
        at = self._packed = [places[name] for name in channels.names]
        self.info = {**self.info, **{n: self.info[built.names[places[n]]] for n in channels.names}}
        self.grid = replace(
            whole, channels=channels, mask=whole.mask[at], mean=whole.mean[at], std=whole.std[at]
        )

    def _state(self, time: int) -> NDArray[Any]:
        path = self._chunks[time].path
        # Reading the mapping of a truncated or stale file would kill the process.
        with suppress(OSError):
            if os.stat(path).st_size == self._size:
                return self._map(path)
        raise packed.unusable_chunk_error(path)

    def _require_distinct(self, surplus: int, time: int) -> None:
        """Shards of the first release store a value at the mean as they store a missing one.

        On a large grid a few values meet the mean by chance, and losing those does no harm.
        """
        if surplus > 1e-5 * self.grid.mask.size:
            raise StoreError(
                f"{self.title} does not record which cells have no value at "
                f"{self.times.key(time)}. Raise the dataset's `revision`, and build it again."
            )


def _runs(channels: Sequence[int]) -> list[tuple[slice, slice]]:
    """For each run of consecutive channels, return its slice of the list and of a chunk."""
    starts = [at for at, each in enumerate(channels) if not at or each != channels[at - 1] + 1]
    return [
        (slice(start, stop), slice(channels[start], channels[stop - 1] + 1))
        for start, stop in zip(starts, [*starts[1:], len(channels)], strict=False)
    ]
