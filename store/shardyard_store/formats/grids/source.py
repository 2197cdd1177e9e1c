"""Reading a gridded source: one store, or several files that split its times or variables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.channels import Names, base_channel, choose_channels
from shardyard_store.formats.grids.grid import Floats, Grid, Mask, Targets
from shardyard_store.formats.grids.grid_file import GridFile, PathOrDataset
from shardyard_store.formats.grids.layouts import ChannelLocation, Levels
from shardyard_store.formats.grids.masks import (
    DEFAULT_MASK_NAMES,
    find_masks,
    mask_levels,
    named_masks,
    read_mask,
)
from shardyard_store.formats.grids.statistics import Climatology
from shardyard_store.formats.grids.times import Times
from shardyard_store.formats.grids.variables import FieldRequest, Variable, open_variable


@dataclass(frozen=True)
class _ChannelIndex:
    """Which file holds one channel at each time of the source, and where in that file."""

    variables: list[tuple[Variable, int]]
    """For each file that has the channel: its variable, and the channel's level index in it."""
    owner: NDArray[np.int32]
    """For each time, the index in `variables` of the one that holds it; -1 if none does."""
    position: NDArray[np.int32]
    """For each time, its index along that variable's time axis."""


class GridSource:
    """Reads a source's raw values. For a derived channel, it reads the base channel's."""

    def __init__(
        self, sources: Sequence[PathOrDataset], prognostic: Names, boundary: Names
    ) -> None:
        self._files = [GridFile.open(source) for source in sources]
        self.title = str(self._files[0]) + (f" and {len(sources) - 1} more" if sources[1:] else "")
        self._levels = Levels.of(file.data for file in self._files)
        self._locations = {file: _channels_of(file, self._levels) for file in self._files}
        self.present = list(
            dict.fromkeys(name for each in self._locations.values() for name in each)
        )
        if not self.present:
            raise SourceError(
                f"{self.title} has no variable with the dimensions time, lat and lon (or y and x)."
            )
        self.channels = choose_channels(prognostic, boundary, self.present, self.title, derive=True)
        names = self.channels.names
        self.derived = [c for c, name in enumerate(names) if name not in self.present]
        self._stored = [name if name in self.present else base_channel(name) for name in names]
        self._used = [f for f in self._files if self._locations[f].keys() & set(self._stored)]
        self.latitudes, self.longitudes = self._used[0].coordinates()
        self.shape = (len(names), len(self.latitudes), len(self.longitudes))
        self._file_times = {file: file.times() for file in self._files if self._locations[file]}
        self.times = self._joined_times()
        self._variables: dict[tuple[GridFile, str], Variable] = {}
        self._indexes = [self._index_channel(name) for name in self._stored]

    def read(
        self,
        channels: Sequence[int],
        targets: Targets,
        mask: Mask | None,
        on_field: Callable[[Floats, int, int], object] = lambda field, time, channel: None,
    ) -> None:
        """Fill `targets`, and call `on_field(field, time, channel)` as each field is read."""
        work: dict[GridFile, dict[Variable, list[tuple[FieldRequest, int, int]]]] = {}
        for row, channel in enumerate(channels):
            water = None if mask is None else mask[channel]
            for time, target in targets.items():
                variable, position, level = self._locate(channel, time)
                request = FieldRequest(position, level, target[row], water)
                in_file = work.setdefault(variable.file, {})
                in_file.setdefault(variable, []).append((request, time, channel))
        for file, variables in work.items():
            with file.reading():
                for variable, fields in variables.items():
                    filled = variable.read([request for request, _, _ in fields])
                    for (request, time, channel), _ in zip(fields, filled, strict=True):
                        on_field(request.out, time, channel)

    def units(self) -> list[str]:
        """The units of each channel, or "" if its variable declares none."""
        variables = (index.variables[0][0] for index in self._indexes)
        return [str(v.file.data.variables[v.name].attrs.get("units", "")) for v in variables]

    def complete_times(self) -> NDArray[np.intp]:
        """The indices of the times at which every channel has data."""
        return np.flatnonzero(np.all([index.owner >= 0 for index in self._indexes], axis=0))

    def require_every_channel(self, times: slice) -> None:
        """Raise SourceError if a channel lacks any of these times."""
        for channel, index in enumerate(self._indexes):
            self._locate(channel, times.start + int(index.owner[times].argmin()))

    def file_at(self, time: int) -> str:
        """The first file that holds data for this time."""
        index = next(each for each in self._indexes if each.owner[time] >= 0)
        return str(index.variables[index.owner[time]][0].file)

    def stamps_at(self, time: int) -> list[Any]:
        """JSON values that change whenever the data at this time may have changed."""
        found = (self._locate(c, time) for c, i in enumerate(self._indexes) if i.owner[time] >= 0)
        return [
            [each.name, position, level, each.stamp(position, level)]
            for each, position, level in found
        ]

    def extents(self) -> dict[str, list[int] | None]:
        """Each file's first and last time in seconds, or None for a file needed at all times.

        The first file that has a variable decides how levels are numbered, which channels are
        derived and what the mask is. The other files could be read differently without it, so it is
        always needed.
        """
        first_files = {name: file for file in reversed(self._files) for name in file.data.variables}
        mask_files = (file for file, _ in find_masks(self._files, self._levels).values())
        always_needed = {*first_files.values(), *mask_files}
        return {
            str(file): self._file_times[file].seconds[[0, -1]].tolist()
            if file in self._file_times and file not in always_needed
            else None
            for file in self._files
        }

    def mask(self, given: str | None = None, base: Path = Path()) -> Mask | None:
        """The water mask of every channel, or None if the source has no mask.

        `given` names a variable, or a file relative to `base`, to use instead of the source's own.
        """
        if given:
            masks = named_masks(given, base, self._files, self._levels, self.title)
        elif not (masks := find_masks(self._files, self._levels)):
            return None
        levels = mask_levels(masks, self.channels, self.present, self.title)
        read = {level: read_mask(*masks[level], self._used[0]) for level in set(levels)}
        return np.stack([read[level] for level in levels])

    def statistic(self, given: PathOrDataset | Mapping[str, float], kind: str) -> Floats:
        """Read each channel's mean or deviation from a file or a mapping.

        Derived channels get NaN. `kind` is the parameter's name, for errors.
        """
        stored = {c: n for c, n in enumerate(self.channels.names) if c not in self.derived}
        found: Mapping[str, Any]
        if isinstance(given, Path) or hasattr(given, "data_vars"):
            file = GridFile.open(given)  # type: ignore[arg-type]
            located, where = self._levels.channel_locations(file.data, ()), str(file)
            with file.reading():
                chosen = {n: located[n].select(file.data) for n in stored.values() if n in located}
                found = {n: each.values.item() for n, each in chosen.items() if each.size == 1}
        else:
            found, where = given, "the mapping"
        values = np.full(self.shape[0], np.nan, np.float32)
        for c, name in stored.items():
            if name not in found:
                raise SourceError(
                    f"`{kind}`, {where}, lacks the channel '{name}'. It needs one number for each "
                    "channel, under the names that the data has."
                )
            values[c] = found[name]
        return values

    def _joined_times(self) -> Times:
        first, calendar = self._used[0], self._file_times[self._used[0]].calendar
        for file in self._used[1:]:
            file.require_same_grid(first)
            if (other := self._file_times[file].calendar) != calendar:
                raise SourceError(
                    f"{file} has the calendar {other}, and {first} has {calendar}. Convert one."
                )
        seconds = np.concatenate([self._file_times[file].seconds for file in self._used])
        return Times(calendar, np.unique(seconds))

    def _index_channel(self, name: str) -> _ChannelIndex:
        owner, position = np.full((2, len(self.times)), -1, np.int32)
        variables: list[tuple[Variable, int]] = []
        for file in self._used:
            if (location := self._locations[file].get(name)) is None:
                continue
            times = np.searchsorted(self.times.seconds, self._file_times[file].seconds)
            for repeated in times[owner[times] >= 0][:1].tolist():
                raise SourceError(
                    f"The time {self.times.key(repeated)} of '{name}' is repeated, in "
                    f"{variables[owner[repeated]][0].file} and in {file}. Keep one of the two."
                )
            owner[times], position[times] = len(variables), np.arange(len(times))
            if (key := (file, location.variable)) not in self._variables:
                self._variables[key] = open_variable(
                    file, location.variable, location.level_dimension
                )
            variables.append((self._variables[key], location.position))
        return _ChannelIndex(variables, owner, position)

    def _locate(self, channel: int, time: int) -> tuple[Variable, int, int]:
        index = self._indexes[channel]
        if (owner := index.owner[time]) < 0:
            raise SourceError(
                f"{self.title}: the time {self.times.key(time)} is missing for "
                f"'{self._stored[channel]}'. Restore its file, or set `start` and `end`."
            )
        variable, level = index.variables[owner]
        return variable, int(index.position[time]), level


class Normalizer:
    """Derives anomalies from a source's raw fields, and normalises them.

    Builds and in-place readers both use it, so they give the same values.
    """

    def __init__(
        self, source: GridSource, grid: Grid, climatologies: Sequence[Climatology]
    ) -> None:
        self._source = source
        self._grid = grid
        self._climatologies = {grid.channels.names.index(c.name): c for c in climatologies}
        self._days = source.times.days_of_year() if climatologies else []

    def __call__(self, field: Floats, time: int, channel: int) -> int:
        """Normalise a field in place. Returns the number of water cells that had a value."""
        source = self._source
        if climatology := self._climatologies.get(channel):
            field -= climatology.for_day(self._days[time], source.title)
        if not (valid := self._grid.normalize(field, channel)):
            raise SourceError(
                f"{source.title}: '{self._grid.channels.names[channel]}' has no value on water at "
                f"{source.times.key(time)}, so a chunk is missing or was never written. "
                "Restore it, or set `start` and `end` to leave that time out."
            )
        return valid


def channels_in(sources: Sequence[PathOrDataset]) -> list[str]:
    """The names of all channels that these files offer."""
    files = [GridFile.open(source) for source in sources]
    levels = Levels.of(file.data for file in files)
    return list(dict.fromkeys(name for file in files for name in _channels_of(file, levels)))


def _channels_of(file: GridFile, levels: Levels) -> dict[str, ChannelLocation]:
    """A file's time-varying channels, without its masks."""
    located = levels.channel_locations(file.data, file.axes)
    return {name: each for name, each in located.items() if not DEFAULT_MASK_NAMES.fullmatch(name)}
