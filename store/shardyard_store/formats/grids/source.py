"""Reading a gridded source: one store, or files that split its times, variables or levels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids import agreement, masks
from shardyard_store.formats.grids.agreement import Located
from shardyard_store.formats.grids.channels import (
    Names,
    base_channel,
    canonical_name,
    choose_channels,
    expand_names,
)
from shardyard_store.formats.grids.forcings import FORCINGS, compute_forcing
from shardyard_store.formats.grids.geometry import Geometry
from shardyard_store.formats.grids.grid import ALL_CELLS, Cells, Floats, Grid, Mask, Targets
from shardyard_store.formats.grids.grid_file import GridFile, Openable
from shardyard_store.formats.grids.inventory import Inventory
from shardyard_store.formats.grids.metadata import ChannelInfo, is_same_static
from shardyard_store.formats.grids.selection import NOTHING, Select, chosen_values
from shardyard_store.formats.grids.statistics import Climatology
from shardyard_store.formats.grids.times import Times
from shardyard_store.formats.grids.variables import FieldRequest, Variable, open_variable
from shardyard_store.hashing import hash_json

Indices = NDArray[np.intp]
GivenStatistics = Path | xr.Dataset | Mapping[str, float]


class EmptyFieldError(SourceError):
    """A channel has no value on water at one time."""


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
    """Reads a source's raw values. For a derived anomaly, it reads the base channel's.

    `is_checked` skips comparing the files, for a worker that opens some of a checked source.
    """

    def __init__(
        self,
        sources: Sequence[Openable],
        prognostic: Names,
        boundary: Names,
        select: Select = NOTHING,
        static: Names = None,
        *,
        is_checked: bool = False,
    ) -> None:
        self._select = select
        self.chosen = chosen_values(select)
        self._inventory = inventory = Inventory(sources, select)
        self.title, present = inventory.title, inventory.channels
        inventory.require_a_grid()
        self.channels = choose_channels(
            prognostic, boundary, present, self.title, derive=True, explain=inventory.explain
        )
        self.static_names = expand_names("static", static or (), inventory.fields, self.title)
        absent = {c: name for c, name in enumerate(self.channels.names) if name not in present}
        self.computed = [c for c, name in absent.items() if name in FORCINGS]
        self.derived = [c for c in absent if c not in self.computed]
        self._stored = {
            c: base_channel(name) if c in absent else name
            for c, name in enumerate(self.channels.names)
            if c not in self.computed
        }
        used = {file for name in self._stored.values() for file, _ in present[name]}
        self._used = [file for file in inventory.files if file in used]
        self.geometry = Geometry(self._used[0], select)
        self.shape = (len(self.channels.names), *self.geometry.region.shape)
        if not is_checked:
            self._require_agreement()
        seconds = np.concatenate([file.times.seconds for file in self._used])
        self.times = Times(self._used[0].times.calendar, np.unique(seconds))
        self._require_computable(absent)
        self._variables: dict[tuple[GridFile, str], Variable] = {}
        self._levels: dict[Variable, dict[int, int]] = {}
        """For each variable, the level index in it of each channel that it holds."""
        self._indexes = {c: self._index_channel(c, name) for c, name in self._stored.items()}

    def read(
        self,
        channels: Sequence[int],
        targets: Targets,
        mask: Mask | None,
        on_field: Callable[[Floats, int, int], object] = lambda field, time, channel: None,
        cells: Cells = ALL_CELLS,
        declared: Mask | None = None,
    ) -> None:
        """Fill `targets`, and call `on_field(field, time, channel)` as each field is read.

        `mask` says where chunks must exist. `declared` is the source's own mask, if it has one.
        """
        work: dict[GridFile, dict[Variable, list[tuple[FieldRequest, int, int]]]] = {}
        for row, channel in enumerate(channels):
            water = None if mask is None else mask[channel][cells]
            # An anomaly's deviation is also taken over land.
            kept = None if declared is None or channel in self.derived else declared[channel][cells]
            for time, target in targets.items():
                if channel in self.computed:
                    name, places = self.channels.names[channel], self.geometry.of_cells(cells)
                    target[row] = compute_forcing(name, self.times[time : time + 1], *places)
                    on_field(target[row], time, channel)
                    continue
                variable, position, level = self._locate(channel, time)
                request = FieldRequest(position, level, target[row], water, kept)
                in_file = work.setdefault(variable.file, {})
                in_file.setdefault(variable, []).append((request, time, channel))
        region = self.geometry.region.crop(cells)
        for file, variables in work.items():
            with file.reading():
                for variable, fields in variables.items():
                    filled = variable.read([request for request, _, _ in fields], region)
                    for (request, time, channel), _ in zip(fields, filled, strict=True):
                        on_field(request.out, time, channel)

    def holds_only_fill(self, field: Floats, time: int, channel: int) -> bool:
        """Whether a raw field is what Zarr gives for chunks that were never written."""
        if channel in self.computed or np.isnan(fill := self._locate(channel, time)[0].fill):
            return False
        if field.flat[0] != fill and not np.isnan(field.flat[0]):
            return False
        is_fill = field == fill
        return bool(is_fill.any() and (is_fill | np.isnan(field)).all())

    @property
    def has_read_implicit_cells(self) -> bool:
        """Whether a cell read so far was missing, or absent, with no `_FillValue` to say so."""
        return any(variable.implicit_cells for variable in self._variables.values())

    def warnings(self) -> list[str]:
        """How the variables' attributes may mislead, said once for each variable."""
        found: dict[str, str] = {}
        for variable in self._variables.values():
            file, name = variable.file, variable.name
            for attribute in variable.missing.ignored:
                found.setdefault(
                    f"{name} {attribute}",
                    f"The `{attribute}` of '{name}' in {file} does not fit the variable's type, or "
                    "may predate a computation, so it is ignored.",
                )
            if file.is_zarr and np.array_equal(file.whole[name].attrs.get("_FillValue", 1), 0):
                found.setdefault(
                    name,
                    f"'{name}' in {file} declares 0 as its fill value, so every zero is read as "
                    "missing, as xarray reads it. If zeros are data, declare another.",
                )
        return list(found.values())

    def info(self) -> dict[str, ChannelInfo]:
        """The variable, units and level of each channel and static field."""
        names, inventory = self.channels.names, self._inventory
        info = {}
        for channel, name in enumerate(names):
            if channel in self.computed:
                info[name] = ChannelInfo(name, FORCINGS[name].units)
                continue
            info[name] = each = _info_of(name, inventory.channels[self._stored[channel]][0])
            if channel in self.derived and each.level is not None:
                info[name] = each._replace(variable=f"{each.variable}_anomalies")
        static = (name for name in self.static_names if name not in info)
        return info | {name: _info_of(name, inventory.fields[name][0]) for name in static}

    def complete(self) -> Mask:
        """For each time, whether every channel has data."""
        complete: Mask = np.all([index.owner >= 0 for index in self._indexes.values()], axis=0)
        return complete

    def require_every_channel(self, times: Indices) -> None:
        """Raise SourceError if a channel lacks any of these times."""
        for channel, index in self._indexes.items():
            self._locate(channel, int(times[index.owner[times].argmin()]))

    def file_at(self, time: int) -> str:
        """The first file that holds data for this time."""
        index = next(each for each in self._indexes.values() if each.owner[time] >= 0)
        return str(index.variables[index.owner[time]][0].file)

    def stamps(self, times: Indices) -> list[str]:
        """For each time, a hash that changes whenever its data may have changed."""
        region = self.geometry.region
        parts: list[list[Any]] = [[] for _ in times]
        for variable, rows, positions in self._holders(times):
            levels = self._levels[variable]
            where = hash_json([variable.name, list(levels.items()), variable.file.selected])
            stamps = variable.stamps(positions, levels.values(), region)
            for row, position, stamp in zip(rows, positions, stamps, strict=True):
                parts[row].append([where, position, stamp])
        cells = hash_json([region.rows.tolist(), region.columns.tolist()])
        return [hash_json([cells, each]) for each in parts]

    def keep(self, times: Indices) -> None:
        """Note that another worker reads these times too, so that they are downloaded once."""
        for variable, _, positions in self._holders(times):
            for position in positions:
                variable.keep(position, self._levels[variable].values(), self.geometry.region)

    def extents(self) -> dict[str, list[int] | None]:
        """The files that workers need, with their first and last seconds, or None for all times.

        The first file that has a variable or a level decides how levels are numbered, which
        channels are derived and what the mask is. The other files could be read differently without
        it, so it is always needed.
        """
        files, layout = self._inventory.files, self._inventory.layout
        first_files = {
            key: file
            for file in reversed(files)
            for key in (
                *file.whole.variables,
                *(
                    (name, each.coordinate, each.levels)
                    for name, each in layout.structures(file).items()
                ),
            )
        }
        mask_files = (file for file, _ in masks.find_masks(files, layout).values())
        always_needed, used = {*first_files.values(), *mask_files}, set(self._used)
        return {
            str(file): None if file in always_needed else file.times.seconds[[0, -1]].tolist()
            for file in files
            if file in always_needed or file in used
        }

    def mask(self, given: str | None = None, base: Path = Path()) -> Mask | None:
        """The water mask of every channel, or None if the source has no mask.

        `given` names a variable, or a file relative to `base`, to use instead of the source's own.
        """
        inventory = self._inventory
        files, layout = inventory.files, inventory.layout
        if given:
            found = masks.named_masks(given, base, files, layout, self._select, self.title)
        elif not (found := masks.find_masks(files, layout)):
            return None
        fields = {name: inventory.channels[name][0][1] for name in self.channels.prognostic}
        levels = [
            masks.mask_level(found, n, fields.get(n), self.title) for n in self.channels.names
        ]
        for file in {found[level][0] for level in levels}:
            self._require_on_grid(file, may_lack_coordinates=True)
        read = cache(lambda level: self.geometry.region.cut(masks.read_mask(*found[level])))
        for channel, (name, field) in enumerate(fields.items()):
            is_in_doubt = field.may_be_surface and levels[channel] and 0 in found
            if is_in_doubt and self._has_data_in(name, read(0) & ~read(levels[channel])):
                levels[channel] = 0
        return np.stack([read(level) for level in levels])

    def static(self, times: Times) -> dict[str, Floats]:
        """Read the static fields. One that is stored for each time must not change over `times`."""
        return {name: self._read_static(name, times) for name in self.static_names}

    def statistic(self, given: GivenStatistics, kind: str) -> Floats:
        """Read each channel's mean or deviation from a file or a mapping.

        `kind` is `means` or `stds`. Derived anomalies get NaN.
        """
        fields: Mapping[str, Any]
        if isinstance(given, Path | xr.Dataset):
            file = GridFile.open(given, self._select)
            fields = self._inventory.layout.fields(file, on_grid=False)
        else:
            file, fields = None, {canonical_name(str(n)): value for n, value in given.items()}
        values = np.full(self.shape[0], np.nan, np.float32)
        for channel, name in enumerate(self.channels.names):
            if channel in self.computed:
                values[channel] = getattr(FORCINGS[name], kind.removesuffix("s"))
            elif channel not in self.derived:
                found: Any = next(
                    (fields[each] for each in self._aliases(name) if each in fields), None
                )
                if found is not None and file is not None:
                    found = self._read_statistic(name, (file, found))
                if found is None:
                    raise SourceError(
                        f"`{kind}`, {file or 'the mapping'}, lacks the channel '{name}' of "
                        f"{self.title}. It needs one number for each channel, under the names and "
                        "at the levels that the data has."
                    )
                values[channel] = found
        return values

    def _aliases(self, name: str) -> list[str]:
        """The names that mean this channel, and no other."""
        channels = self._inventory.channels
        field = channels[name][0][1]
        others = (
            other
            for other, holders in channels.items()
            if holders[0][1].base == field.base
            if all((each.number, each.level) == (field.number, field.level) for _, each in holders)
        )
        return [name, *sorted(others, key=lambda other: "@" not in other)]

    def _read_statistic(self, name: str, located: Located) -> float | None:
        (file, field), data = located, self._inventory.channels[name][0]
        agreement.require_same_units(located, data)
        agreement.require_matchable_levels(located, data)
        agreement.require_same_level(name, located, data)
        values = file.values(field.variable, field.indexers()).values
        if values.size != 1:
            return None
        return np.nan if file.missing_data(field.variable).is_unwritten(values) else values.item()

    def _has_data_in(self, name: str, cells: Mask) -> bool:
        """Whether a channel's first field holds more than NaN or one filler in these cells."""
        values = self._read_field(self._inventory.channels[name][0], 0)[cells]
        return len(np.unique(values[np.isfinite(values)])) > 1

    def _read_field(self, located: Located, position: int) -> Floats:
        (file, field), out = located, np.empty(self.shape[1:], np.float32)
        request = FieldRequest(position, field.position, out, None)
        with file.reading():
            next(open_variable(file, field).read([request], self.geometry.region))
        return out

    def _read_static(self, name: str, times: Times) -> Floats:
        holders = self._inventory.fields[name]
        agreement.require_same_channel(name, holders)
        places = [(file, field, 0) for file, field in holders if not file.has_time(field.variable)]
        for is_wanted in (lambda seconds: np.isin(seconds, times.seconds), np.ones_like):
            places = places or [
                (file, field, int(position))
                for file, field in holders
                for position in np.flatnonzero(is_wanted(file.times.seconds))
            ]
        ends = places[0], places[-1]
        for file, _, _ in ends:
            self._require_on_grid(file, may_lack_coordinates=True)
        first, last = (self._read_field((file, field), position) for file, field, position in ends)
        if not np.isfinite(first).any():
            raise SourceError(f"The static field '{name}' in {places[0][0]} has no value.")
        if not is_same_static(first, last):
            files = " and ".join(dict.fromkeys(str(each[0]) for each in ends))
            raise SourceError(
                f"'{name}' is named as `static`, but it varies in {files}. Name it as `boundary`."
            )
        return first

    def _require_on_grid(self, file: GridFile, *, may_lack_coordinates: bool = False) -> None:
        if file is not self._used[0]:
            agreement.require_same_grid(
                file,
                self._used[0],
                self.geometry.of_file,
                may_lack_coordinates=may_lack_coordinates,
            )

    def _require_agreement(self) -> None:
        for file in self._used[1:]:
            self._require_on_grid(file)
            agreement.require_same_calendar(file, self._used[0])
        agreement.require_same_simulation(self._used)
        by_variable: dict[tuple[str, bool], dict[GridFile, Located]] = {}
        for name in dict.fromkeys(self._stored.values()):
            holders = self._inventory.channels[name]
            agreement.require_same_channel(name, holders)
            self._inventory.require_none_ignored(name, self.static_names)
            # A surface field may share its name with one on levels, as ERA5's `z` does.
            field = holders[0][1]
            files = by_variable.setdefault((field.variable, name == field.variable), {})
            files |= {each[0]: each for each in holders}
        for files in by_variable.values():
            agreement.require_same_variable(list(files.values()))

    def _require_computable(self, absent: Mapping[int, str]) -> None:
        for name in absent.values():
            self.times.require_calendar(f"'{name}'", self.title)
            if name == "insolation" and not self.geometry.is_geographic:
                raise SourceError(
                    f"{self.title}: 'insolation' needs each cell's latitude and longitude, and the "
                    "grid has none. Add them as coordinates."
                )

    def _index_channel(self, channel: int, name: str) -> _ChannelIndex:
        owner, position = np.full((2, len(self.times)), -1, np.int32)
        variables: list[tuple[Variable, int]] = []
        for file, field in self._inventory.channels[name]:
            times = np.searchsorted(self.times.seconds, file.times.seconds)
            for repeated in times[owner[times] >= 0][:1].tolist():
                raise SourceError(
                    f"The time {self.times.key(repeated)} of '{name}' is repeated, in "
                    f"{variables[owner[repeated]][0].file} and in {file}. Keep one of the two. If "
                    "they differ in a coordinate such as `expver`, choose one with `select`."
                )
            owner[times], position[times] = len(variables), np.arange(len(times))
            if (key := (file, field.variable)) not in self._variables:
                self._variables[key] = open_variable(file, field)
            self._levels.setdefault(self._variables[key], {})[channel] = field.position
            variables.append((self._variables[key], field.position))
        return _ChannelIndex(variables, owner, position)

    def _holders(self, times: Indices) -> Iterator[tuple[Variable, list[int], list[int]]]:
        """Each variable that holds some of these sorted times: which, and at which indices."""
        seconds = self.times.seconds[times]
        for variable in self._variables.values():
            own = variable.file.times.seconds
            rows = np.minimum(np.searchsorted(seconds, own), len(seconds) - 1)
            if len(positions := np.flatnonzero(seconds[rows] == own)):
                yield variable, rows[positions].tolist(), positions.tolist()

    def _locate(self, channel: int, time: int) -> tuple[Variable, int, int]:
        index = self._indexes[channel]
        if (owner := index.owner[time]) < 0:
            held = np.flatnonzero(index.owner >= 0)
            nearest = index.variables[index.owner[held[np.abs(held - time).argmin()]]][0].file
            raise SourceError(
                f"The time {self.times.key(time)} is missing for '{self._stored[channel]}': "
                f"{self.file_at(time)} has that time but not that variable or level, which is in "
                f"{nearest}. Restore its file, set `start` and `end`, or set `gaps` to 'skip'."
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

    def __call__(self, field: Floats, time: int, channel: int, cells: Cells = ALL_CELLS) -> Mask:
        """Normalise these cells of a field in place. Returns the water cells that had a value."""
        source = self._source
        if climatology := self._climatologies.get(channel):
            field -= climatology.for_day(self._days[time], source.title)[cells]
        valid = self._grid.normalize(field, channel, cells)
        if cells == ALL_CELLS and not valid.any():
            picked = "".join(f" of the {name} {value}" for name, value in source.chosen.items())
            raise EmptyFieldError(
                f"{source.file_at(time)}: '{self._grid.channels.names[channel]}'{picked} has no "
                f"value on water at {source.times.key(time)}, so a chunk is missing or was never "
                "written. Restore it, or leave that time out with `start` and `end`, or in a build "
                "with `gaps: skip`."
            )
        return valid


def _info_of(name: str, located: Located) -> ChannelInfo:
    file, field = located
    units = file.units(field.variable)
    if field.level is None or field.axis is None:
        return ChannelInfo(name, units)
    return ChannelInfo(field.base, units, field.level, field.axis.name, field.axis.units)
