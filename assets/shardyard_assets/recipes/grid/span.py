"""A worker's two passes over one span of times: scanning it, and packing it into a shard."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_assets.inputs.listing import Input
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.grid.checks import check_state
from shardyard_assets.recipes.grid.listing import TimeLocation
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.errors import ChecksumError
from shardyard_store.formats.grids import packed
from shardyard_store.formats.grids.grid import Floats, Grid, Mask
from shardyard_store.formats.grids.source import GridSource, Normalizer
from shardyard_store.formats.grids.statistics import Climatology, DailyMeans, RunningMoments
from shardyard_store.formats.grids.times import Times
from shardyard_store.releases.arrays import hash_array

# Read several times at once, because one compressed chunk may hold many.
_BLOCK_BYTES = 256 << 20


class Span:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        locations: list[TimeLocation] = [each.locator for each in inputs]
        self._settings = locations[0].settings
        channels = self._settings.channels
        paths = dict.fromkeys(path for location in locations for path in location.paths)
        self._source = GridSource(list(map(Path, paths)), channels.prognostic, channels.boundary)
        source_times = self._source.times
        self._times = Times(source_times.calendar, np.array([each.seconds for each in locations]))
        if not np.isin(self._times.seconds, source_times.seconds).all():
            raise self._changed_error()
        self._time_indices: list[int] = np.searchsorted(
            source_times.seconds, self._times.seconds
        ).tolist()

    def scan(
        self, base: Path, advance: Advance, *, with_statistics: bool
    ) -> tuple[list[str], dict[str, Any]]:
        """Hash each time, and optionally gather the span's part of the statistics and the mask."""
        source = self._source
        mask = source.mask(self._settings.mask, base)
        moments = [RunningMoments()] * source.shape[0]
        daily = {channel: DailyMeans() for channel in source.derived}
        seen = np.zeros(source.shape, bool)
        digests = []
        for day, (_, state) in zip(self._times.days_of_year(), self._states(mask), strict=True):
            digests.append(hash_array(state))
            for channel, field in enumerate(state if with_statistics else ()):
                finite = np.isfinite(field)
                seen[channel] |= finite
                if channel in daily:
                    daily[channel].add(day, field)
                else:
                    on_water = finite if mask is None else finite & mask[channel]
                    moments[channel] += RunningMoments.of(field[on_water])
            advance(1)
        if not with_statistics:
            return digests, {}
        values: dict[str, Any] = {"moments": [[m.count, m.mean, m.squares] for m in moments]}
        if mask is None:
            values["seen"] = np.packbits(seen)
        for channel, means in daily.items():
            values |= means.to_part(source.channels.names[channel])
        return digests, values

    def pack(self, job: ShardJob) -> pa.Table:
        """Normalise the span, write it into `job.folder`, and return its sample table."""
        grid = Grid.from_tables(job.summary)
        normalize = Normalizer(self._source, grid, Climatology.from_tables(job.summary))
        water = np.count_nonzero(grid.mask)
        missing, checksums = [], []
        states = zip(self._states(grid.mask), job.inputs(), strict=True)
        for row, ((time, state), item) in enumerate(states):
            if hash_array(state) != item.digest:
                raise self._changed_error()
            check_state(state, grid, f"{self._source.file_at(time)}, at {item.key}")
            missing.append(water - sum(normalize(f, time, c) for c, f in enumerate(state)))
            packed.write_state(job.folder, row, state)
            checksums.append(packed.checksums(state))
        packed.write_description(job.folder, grid, self._times)
        return pa.table(
            {
                "key": [each.key for each in self._inputs],
                "source": [each.source for each in self._inputs],
                "content_hash": [each.digest for each in self._inputs],
                "seconds": self._times.seconds,
                "missing": pa.array(missing, pa.int64()),
                packed.CHECKSUMS: pa.array(checksums, pa.list_(pa.uint32())),
            }
        )

    def _states(self, mask: Mask | None) -> Iterator[tuple[int, Floats]]:
        """Yield each time's index in the source, and its raw values in a reused buffer."""
        count = max(1, min(len(self._time_indices), _BLOCK_BYTES // self._settings.state_bytes))
        block = np.empty((count, *self._source.shape), np.float32)
        for start in range(0, len(self._time_indices), count):
            targets = dict(zip(self._time_indices[start : start + count], block, strict=False))
            self._source.read(range(block.shape[1]), targets, mask)
            yield from targets.items()

    def _changed_error(self) -> ChecksumError:
        return ChecksumError(
            f"{self._source.title} changed while it was being read. Run the build again."
        )
