"""A worker's two passes over one span of times: scanning it, and packing it into a shard."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_assets.inputs.listing import Input
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.grid.checks import check_range, check_state
from shardyard_assets.recipes.grid.listing import TimeLocation
from shardyard_assets.recipes.grid.summary import FINDINGS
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
        self._locations: list[TimeLocation] = [each.locator for each in inputs]
        self._settings = settings = self._locations[0].settings
        before = self._locations[0].previous
        located = [before, *self._locations] if before else self._locations
        paths = dict.fromkeys(path for location in located for path in location.paths)
        addresses, channels = settings.addresses, settings.channels
        files = [addresses[path].open() if path in addresses else Path(path) for path in paths]
        self._source = source = GridSource(
            files, channels.prognostic, channels.boundary, settings.select, is_checked=True
        )
        seconds = [each.seconds for each in located]
        if not np.isin(seconds, source.times.seconds).all():
            raise self._changed_error()
        indices = np.searchsorted(source.times.seconds, seconds)
        self._time_before = int(indices[0]) if before else None
        self._time_indices: list[int] = indices[-len(inputs) :].tolist()
        # The scans of two neighbouring spans both read the time at their border.
        source.keep(np.unique(indices[[0, -1]] if before else indices[-1:]))

    def scan(self, base: Path, advance: Advance) -> tuple[list[str], dict[str, Any]]:
        """Hash each time, and gather the span's part of the statistics and the mask."""
        source, names = self._source, self._source.channels.names
        mask = source.mask(self._settings.mask, base)
        statistics = _SpanStatistics(source, mask)
        if self._time_before is not None:
            [(_, state)] = self._states([self._time_before], mask, mask)
            statistics.precede(state)
        digests, empty = [], []
        only_fill: dict[str, list[str]] = {}
        states = self._states(self._time_indices, mask, mask)
        for item, location, (time, state) in zip(
            self._inputs, self._locations, states, strict=True
        ):
            digests.append(self._digest(state))
            has_value = state == state if mask is None else (state == state) & mask
            if not has_value.any(axis=(1, 2)).all():
                empty.append([item.key, digests[-1]])
            for channel, field in enumerate(state):
                if source.holds_only_fill(field, time, channel):
                    only_fill.setdefault(names[channel], []).append(item.key)
            if location.in_statistics:
                statistics.add(state, time, follows=location.previous is not None)
            advance(1)
        found = {"empty": empty, "only fill": only_fill}
        implicit = digests[:1] if source.has_read_implicit_cells else []
        return digests, found | {"implicit": implicit} | statistics.to_part()

    def pack(self, job: ShardJob, base: Path) -> pa.Table:
        """Normalise the span, write it into `job.folder`, and return its sample table."""
        source, grid = self._source, Grid.from_tables(job.summary)
        dtype = packed.stored_type(job.summary)
        normalize = Normalizer(source, grid, Climatology.from_tables(job.summary))
        skipped = job.summary.get(FINDINGS, {}).get("empty", ())
        water, valid = np.count_nonzero(grid.mask), np.empty(source.shape, bool)
        items: list[Input] = []
        missing, checksums = [], []
        states = self._states(self._time_indices, grid.mask, source.mask(self._settings.mask, base))
        for (time, state), item in zip(states, job.inputs(), strict=True):
            if self._digest(state) != item.digest:
                raise self._changed_error()
            if item.digest in skipped:
                continue
            where = f"{source.file_at(time)}, at {item.key}"
            check_state(state, grid, where)
            for channel, field in enumerate(state):
                valid[channel] = normalize(field, time, channel)
            missing.append(water - np.count_nonzero(valid))
            stored = packed.encode_state(state, dtype, valid if missing[-1] else None)
            if stored is not state:
                check_range(stored, grid, where)
            packed.write_state(job.folder, len(items), stored)
            checksums.append(packed.checksums(stored))
            items.append(item)
        seconds = np.array([each.locator.seconds for each in items], np.int64)
        packed.write_description(job.folder, grid, Times(job.summary["calendar"], seconds), dtype)
        return pa.table(
            {
                "key": pa.array([each.key for each in items], pa.string()),
                "source": pa.array([each.source for each in items], pa.string()),
                "content_hash": pa.array([each.digest for each in items], pa.string()),
                "seconds": seconds,
                "missing": pa.array(missing, pa.int64()),
                packed.CHECKSUMS: pa.array(checksums, pa.list_(pa.uint32())),
            }
        )

    def _digest(self, state: Floats) -> str:
        """Computed forcings are left out: their last bits may differ from machine to machine."""
        computed = self._source.computed
        return hash_array(np.delete(state, computed, axis=0) if computed else state)

    def _states(
        self, times: list[int], mask: Mask | None, declared: Mask | None
    ) -> Iterator[tuple[int, Floats]]:
        """Yield each time's index in the source, and its raw values in a reused buffer."""
        count = max(1, min(len(times), _BLOCK_BYTES // self._settings.state_bytes))
        block = np.empty((count, *self._source.shape), np.float32)
        for start in range(0, len(times), count):
            targets = dict(zip(times[start : start + count], block, strict=False))
            self._source.read(range(block.shape[1]), targets, mask, declared=declared)
            yield from targets.items()

    def _changed_error(self) -> ChecksumError:
        return ChecksumError(
            f"{self._source.title} changed while it was being read. Run the build again."
        )


class _SpanStatistics:
    """One span's part of the statistics, the climatology and an inferred mask."""

    def __init__(self, source: GridSource, mask: Mask | None) -> None:
        self._source, self._mask = source, mask
        self._moments = [RunningMoments()] * source.shape[0]
        self._tendencies = [RunningMoments()] * source.shape[0]
        self._daily = {channel: DailyMeans() for channel in source.derived}
        self._seen: Mask | None = None
        self._previous = np.empty(source.shape, np.float32)

    def precede(self, state: Floats) -> None:
        """Note the state before the next one."""
        np.copyto(self._previous, state)

    def add(self, state: Floats, time: int, *, follows: bool) -> None:
        """Accumulate one state. `follows` says whether the previous one is one step earlier."""
        if self._seen is None:
            self._seen = np.zeros(state.shape, bool)
        for channel, field in enumerate(state):
            finite = np.isfinite(field)
            self._seen[channel] |= finite
            if channel in self._daily:
                [day] = self._source.times[time : time + 1].days_of_year()
                self._daily[channel].add(day, field)
                continue
            on_water = finite if self._mask is None else finite & self._mask[channel]
            self._moments[channel] += RunningMoments.of(values := field[on_water])
            if follows:
                with np.errstate(over="ignore"):
                    change = values - self._previous[channel][on_water]
                self._tendencies[channel] += RunningMoments.of(change[np.isfinite(change)])
        self.precede(state)

    def to_part(self) -> dict[str, Any]:
        if self._seen is None:
            return {}
        part: dict[str, Any] = {
            name: [[each.count, each.mean, each.squares] for each in moments]
            for name, moments in (("moments", self._moments), ("tendencies", self._tendencies))
        }
        if self._mask is None:
            part["seen"] = np.packbits(self._seen)
        for channel, means in self._daily.items():
            part |= means.to_part(self._source.channels.names[channel])
        return part
