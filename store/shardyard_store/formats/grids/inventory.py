"""The channels that a source's files offer, and why a variable is not among them."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from shardyard_store.errors import SourceError, UsageError, nearest_hint
from shardyard_store.formats.grids.agreement import Located
from shardyard_store.formats.grids.channels import at_level, base_channel
from shardyard_store.formats.grids.grid_file import GridFile, Openable
from shardyard_store.formats.grids.layouts import GridLayout, Structure
from shardyard_store.formats.grids.masks import DEFAULT_MASK_NAMES
from shardyard_store.formats.grids.selection import NOTHING, Select, chosen_values, position_of
from shardyard_store.formats.grids.units import is_pressure


class Inventory:
    def __init__(self, sources: Sequence[Openable], select: Select = NOTHING) -> None:
        self.files = [GridFile.open(source, select) for source in sources]
        self.title = str(self.files[0]) + (f" and {len(sources) - 1} more" if sources[1:] else "")
        self._require_selectable(select)
        self.layout = GridLayout(self.files)
        self.fields: dict[str, list[Located]] = {}
        """The files that hold each field, with or without a time, under each of its names."""
        self.channels: dict[str, list[Located]] = {}
        """The `fields` that have a time and are not masks."""
        for file in self.files:
            for name, field in self.layout.fields(file).items():
                self.fields.setdefault(name, []).append((file, field))
                if file.has_time(field.variable) and not _is_mask(field.variable):
                    self.channels.setdefault(name, []).append((file, field))

    def require_a_grid(self) -> None:
        """Raise unless some variable varies in time, y and x."""
        for file in self.files:
            if any(_is_on_grid(file, n) and file.has_time(n) for n in self.layout.structures(file)):
                return
        axes, file = self.files[0].axes, self.files[0]
        if groups := file.groups():
            raise SourceError(
                f"{file} keeps its variables in groups ({_some(groups)}), which are not read. Save "
                f"one as a file of its own, from xarray.open_dataset(FILE, group='{groups[0]}')."
            )
        lacking = "time axis" if axes.y else "horizontal axes"
        dimensions = ", ".join(map(str, file.data.dims)) or "none"
        raise SourceError(
            f"{self.title} has no variable with the dimensions time, lat and lon (or y and x), so "
            f"it cannot be read as a grid. Its dimensions are {dimensions}, and no {lacking} can "
            "be told from their names or CF attributes. Rename them, or give their coordinates "
            "units such as 'degrees_north', 'degrees_east' and 'days since 2000-01-01'."
        )

    def explain(self, name: str) -> None:
        """Raise the reason why `name` is not a channel, if it is that of a variable."""
        for variable in (base_channel(name), re.sub(r"@.*|_\d+$", "", base_channel(name))):
            for file in self.files:
                if (structure := self.layout.structures(file).get(variable)) is None:
                    continue
                if not _is_on_grid(file, variable):
                    dimensions = ", ".join(map(str, file.data.variables[variable].dims))
                    raise SourceError(
                        f"'{variable}' in {file} has the dimensions ({dimensions}), and the grid "
                        f"has ({file.axes.y}, {file.axes.x}). Nothing is regridded."
                    )
                if not file.has_time(variable):
                    raise UsageError(f"'{variable}' in {file} has no time. Name it under `static`.")
                _require_no_further_dimension(file, variable, structure)
                if structure.dimension and variable == name:
                    names = ", ".join(self._names_of(variable)[:20])
                    raise UsageError(f"'{variable}' in {file} has levels. Choose from: {names}.")

    def require_none_ignored(self, name: str, static: Collection[str]) -> None:
        """Raise if a file has a channel's variable in another form, at times that others lack."""
        holders = self.channels[name]
        first, field = holders[0]
        having = {file for file, _ in holders}
        for file in (file for file in self.files if file not in having):
            structure = self.layout.structures(file).get(field.variable)
            if structure is None or field.variable in static:
                continue
            has_levels = structure.levels and not _further_dimensions(structure)
            if has_levels and field.structure.levels and name != field.variable:
                continue  # it has only other levels
            if _is_on_grid(file, field.variable) and file.has_time(field.variable):
                _require_no_further_dimension(file, field.variable, structure)
                held = np.concatenate([each.times.seconds for each in having])
                if np.isin(file.times.seconds, held).all():
                    continue
            elif len(set(file.data.variables[field.variable].dims) - {*file.axes.levels}) < 3:
                continue  # statistics, or a climatology
            ours, theirs = (
                ", ".join(map(str, each.data.variables[field.variable].dims))
                for each in (first, file)
            )
            raise SourceError(
                f"'{field.variable}' has the dimensions ({ours}) in {first}, and ({theirs}) in "
                f"{file}, which therefore lacks the channel '{name}'. Give both the same grid and "
                "levels, or leave one out."
            )

    def suggestions(self) -> tuple[list[str], list[str], dict[str, Any]]:
        """A name for each channel, the static fields, and a value for each further dimension."""
        times: dict[str, set[int]] = {}
        static: dict[str, None] = {}
        further: dict[str, Any] = {}
        for file in self.files:
            for variable, structure in self.layout.structures(file).items():
                if variable in file.data.coords or _is_mask(variable):
                    continue
                if _is_on_grid(file, variable) and file.has_time(variable):
                    times.setdefault(variable, set()).update(file.times.seconds[:2].tolist())
                    for dimension in _further_dimensions(structure):
                        further.setdefault(dimension, file.values_along(dimension)[0])
                elif _is_on_grid(file, variable) and variable in self.fields:
                    static[variable] = None
        if any(len(each) > 1 for each in times.values()):
            static |= dict.fromkeys(name for name, each in times.items() if len(each) == 1)
        names = (name for each in times if each not in static for name in self._names_of(each))
        return list(dict.fromkeys(names)), list(static), further

    def _names_of(self, variable: str) -> list[str]:
        """The plainest name of each of a variable's channels, once `select` has made them so."""
        files = [file for file in self.files if variable in self.layout.structures(file)]
        structures = [self.layout.structures(file)[variable] for file in files]
        first = structures[0]
        levels = sorted({level for each in structures for level in each.levels or ()})
        if first.levels and {*first.levels} == {*levels}:
            levels = list(first.levels)  # a file that holds them all gives their order
        fields = {
            name: field
            for name, holders in self.fields.items()
            if (field := holders[0][1]).variable == variable
        }
        if not first.is_vertical or (not first.dimension and len(levels) < 2):
            return [next(iter(fields), variable) if first.is_vertical else variable]
        on_pressures = is_pressure(files[0].units(first.coordinate))
        by_value = on_pressures or not fields or any(s.levels != first.levels for s in structures)
        if levels and by_value:
            return list(dict.fromkeys(at_level(variable, level) for level in levels))
        numbers = sorted({field.number for field in fields.values() if field.number is not None})
        return [f"{variable}_{number}" for number in numbers or [0]]

    def _require_selectable(self, select: Select) -> None:
        for name, wanted in chosen_values(select).items():
            choices = list(dict.fromkeys(v for f in self.files for v in f.choices.get(name, ())))
            if not choices:
                dimensions = {str(each) for file in self.files for each in file.whole.dims}
                raise UsageError(
                    f"`select` names '{name}', which is no dimension of {self.title}. "
                    f"{nearest_hint(name, sorted(dimensions))}"
                )
            if position_of(wanted, choices) is None:
                raise UsageError(
                    f"`select` asks for the {name} {wanted}, and {self.title} has only "
                    f"{_some(choices)}."
                )


def _is_mask(variable: str) -> bool:
    return bool(DEFAULT_MASK_NAMES.fullmatch(variable))


def _is_on_grid(file: GridFile, variable: str) -> bool:
    return {file.axes.y, file.axes.x} <= set(file.data.variables[variable].dims)


def _further_dimensions(structure: Structure) -> tuple[str, ...]:
    return structure.further + (() if structure.is_vertical else (structure.dimension,))


def _require_no_further_dimension(file: GridFile, variable: str, structure: Structure) -> None:
    for dimension in _further_dimensions(structure):
        values = file.values_along(dimension)
        raise UsageError(
            f"'{variable}' in {file} also has the dimension '{dimension}' ({_some(values)}), which "
            f"is not one of levels. Choose one value with `select`, as in select: {{{dimension}: "
            f"{values[0]}}}."
        )


def _some(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values[:6])) + (", ..." if values[6:] else "")
