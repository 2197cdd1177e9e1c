"""A gridded source: one store, or several files that divide its times or its variables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.channels import Names, anomalies_of, choose_channels
from shardyard_store.formats.grids.grid import Floats, Mask, Targets
from shardyard_store.formats.grids.grid_file import GridFile, Place
from shardyard_store.formats.grids.masks import (
    USUAL_NAMES,
    find_masks,
    mask_levels,
    named_masks,
    read_mask,
)
from shardyard_store.formats.grids.naming import Levels, Slot
from shardyard_store.formats.grids.times import Times
from shardyard_store.formats.grids.variables import Variable, Wanted, open_variable


@dataclass(frozen=True)
class _Track:
    """Where one channel lies at each time of the source."""

    pieces: list[tuple[Variable, int]]
    """Each file's variable, and the level in it."""
    piece: NDArray[np.int32]
    """-1 where no file has the time."""
    position: NDArray[np.int32]


class GridSource:
    """Its values as they are stored. For a derived channel, those that it is derived from."""

    def __init__(self, places: Sequence[Place], prognostic: Names, boundary: Names) -> None:
        self._files = [GridFile.open(place) for place in places]
        self.title = str(self._files[0]) + (f" and {len(places) - 1} more" if places[1:] else "")
        self._levels = Levels.of(file.data for file in self._files)
        self._slots = {file: _fields(file, self._levels) for file in self._files}
        self.present = list(dict.fromkeys(name for each in self._slots.values() for name in each))
        if not self.present:
            raise SourceError(
                f"{self.title} has no variable with the dimensions time, lat and lon (or y and x)."
            )
        self.channels = choose_channels(prognostic, boundary, self.present, self.title, derive=True)
        names = self.channels.names
        self.derived = [at for at, name in enumerate(names) if name not in self.present]
        self._stored = [name if name in self.present else anomalies_of(name) for name in names]
        self._used = [f for f, slots in self._slots.items() if slots.keys() & set(self._stored)]
        self.latitudes, self.longitudes = self._used[0].coordinates()
        self.shape = (len(names), len(self.latitudes), len(self.longitudes))
        self._file_times = {file: file.times() for file in self._files if self._slots[file]}
        self.times = self._joined_times()
        self._variables: dict[tuple[GridFile, str], Variable] = {}
        self._tracks = [self._track(name) for name in self._stored]

    def read(
        self,
        channels: Sequence[int],
        targets: Targets,
        mask: Mask | None,
        then: Callable[[Floats, int, int], object] = lambda field, time, channel: None,
    ) -> None:
        """Fill the targets, and call `then(field, time, channel)` as each field arrives."""
        work: dict[GridFile, dict[Variable, list[tuple[Wanted, int, int]]]] = {}
        for row, channel in enumerate(channels):
            water = None if mask is None else mask[channel]
            for time, target in targets.items():
                variable, position, level = self._locate(channel, time)
                wanted = Wanted(position, level, target[row], water)
                in_file = work.setdefault(variable.file, {})
                in_file.setdefault(variable, []).append((wanted, time, channel))
        for file, variables in work.items():
            with file.reading():
                for variable, fields in variables.items():
                    arrivals = variable.read([wanted for wanted, _, _ in fields])
                    for (wanted, time, channel), _ in zip(fields, arrivals, strict=True):
                        then(wanted.out, time, channel)

    def units(self) -> list[str]:
        """Each channel's, or "" where its variable states none."""
        variables = (track.pieces[0][0] for track in self._tracks)
        return [str(v.file.data.variables[v.name].attrs.get("units", "")) for v in variables]

    def complete_times(self) -> NDArray[np.intp]:
        """The numbers of the times that every channel has."""
        return np.flatnonzero(np.all([track.piece >= 0 for track in self._tracks], axis=0))

    def require_every_channel(self, times: slice) -> None:
        for channel, track in enumerate(self._tracks):
            self._locate(channel, times.start + int(track.piece[times].argmin()))

    def file_at(self, time: int) -> str:
        """The first of the files that hold a time."""
        track = next(each for each in self._tracks if each.piece[time] >= 0)
        return str(track.pieces[track.piece[time]][0].file)

    def state_at(self, time: int) -> list[Any]:
        """JSON values that change whenever the values at a time may have."""
        found = (self._locate(c, time) for c, t in enumerate(self._tracks) if t.piece[time] >= 0)
        return [[each.name, at, level, each.state(at, level)] for each, at, level in found]

    def extents(self) -> dict[str, list[int] | None]:
        """Each file's first and last second. None for one that is needed at every time.

        The first file to have a variable decides how levels are numbered, which channels are
        derived and what the mask is. Without it, the other files could be read differently.
        """
        firsts = {name: file for file in reversed(self._files) for name in file.data.variables}
        always = {*firsts.values(), *(f for f, _ in find_masks(self._files, self._levels).values())}
        return {
            str(file): self._file_times[file].seconds[[0, -1]].tolist()
            if file in self._file_times and file not in always
            else None
            for file in self._files
        }

    def mask(self, given: str | None = None, base: Path = Path()) -> Mask | None:
        """From the variable or the file `given`, else the source's own, if it has one."""
        if given:
            masks = named_masks(given, base, self._files, self._levels, self.title)
        elif not (masks := find_masks(self._files, self._levels)):
            return None
        levels = mask_levels(masks, self.channels, self.present, self.title)
        read = {level: read_mask(*masks[level], self._used[0]) for level in set(levels)}
        return np.stack([read[level] for level in levels])

    def statistic(self, given: Place | Mapping[str, float], kind: str) -> Floats:
        """One number for each channel, from a file of them. NaN for a derived channel."""
        stored = {at: n for at, n in enumerate(self.channels.names) if at not in self.derived}
        found: Mapping[str, Any]
        if isinstance(given, Path) or hasattr(given, "data_vars"):
            file = GridFile.open(given)  # type: ignore[arg-type]
            slots, where = self._levels.slots(file.data, ()), str(file)
            with file.reading():
                chosen = {n: slots[n].select(file.data) for n in stored.values() if n in slots}
                found = {n: each.values.item() for n, each in chosen.items() if each.size == 1}
        else:
            found, where = given, "the mapping"
        values = np.full(self.shape[0], np.nan, np.float32)
        for at, name in stored.items():
            if name not in found:
                raise SourceError(
                    f"`{kind}`, {where}, lacks the channel '{name}'. It needs one number for each "
                    "channel, under the names that the data has."
                )
            values[at] = found[name]
        return values

    def _joined_times(self) -> Times:
        first, calendar = self._used[0], self._file_times[self._used[0]].calendar
        for file in self._used[1:]:
            file.require_grid_of(first)
            if (other := self._file_times[file].calendar) != calendar:
                raise SourceError(
                    f"{file} has the calendar {other}, and {first} has {calendar}. Convert one."
                )
        seconds = np.concatenate([self._file_times[file].seconds for file in self._used])
        return Times(calendar, np.unique(seconds))

    def _track(self, name: str) -> _Track:
        piece, position = np.full((2, len(self.times)), -1, np.int32)
        pieces: list[tuple[Variable, int]] = []
        for file in self._used:
            if (slot := self._slots[file].get(name)) is None:
                continue
            at = np.searchsorted(self.times.seconds, self._file_times[file].seconds)
            for twice in at[piece[at] >= 0][:1].tolist():
                raise SourceError(
                    f"The time {self.times.key(twice)} of '{name}' is repeated, in "
                    f"{pieces[piece[twice]][0].file} and in {file}. Keep one of the two."
                )
            piece[at], position[at] = len(pieces), np.arange(len(at))
            if (key := (file, slot.variable)) not in self._variables:
                self._variables[key] = open_variable(file, slot.variable, slot.level_dimension)
            pieces.append((self._variables[key], slot.position))
        return _Track(pieces, piece, position)

    def _locate(self, channel: int, time: int) -> tuple[Variable, int, int]:
        track = self._tracks[channel]
        if (piece := track.piece[time]) < 0:
            raise SourceError(
                f"{self.title}: the time {self.times.key(time)} is missing for "
                f"'{self._stored[channel]}'. Restore its file, or set `start` and `end`."
            )
        variable, level = track.pieces[piece]
        return variable, int(track.position[time]), level


def channels_in(places: Sequence[Place]) -> list[str]:
    files = [GridFile.open(place) for place in places]
    levels = Levels.of(file.data for file in files)
    return list(dict.fromkeys(name for file in files for name in _fields(file, levels)))


def _fields(file: GridFile, levels: Levels) -> dict[str, Slot]:
    slots = levels.slots(file.data, file.axes)
    return {name: slot for name, slot in slots.items() if not USUAL_NAMES.fullmatch(name)}
