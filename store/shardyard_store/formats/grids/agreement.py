"""Checking that the files of one source describe the same thing. Each error names both files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.axes import is_member, is_version_or_lead
from shardyard_store.formats.grids.decoding import is_packed
from shardyard_store.formats.grids.grid_file import Coordinates, GridFile
from shardyard_store.formats.grids.layouts import GridField
from shardyard_store.formats.grids.times import Times
from shardyard_store.formats.grids.units import same_units

Located = tuple[GridFile, GridField]
"""A channel in one file."""

_GREGORIAN = {"standard", "proleptic_gregorian"}
_GREGORIAN_REFORM = int(Times.of_dates(["1582-10-15T00:00"], "standard").seconds[0])
# CMIP and CORDEX name a file's model and member only in these global attributes. The experiment may
# differ, since a scenario continues a historical run.
_SIMULATION = (
    *("source_id", "variant_label", "driving_source_id", "driving_variant_label"),
    *("model_id", "realization", "driving_model_id", "driving_model_ensemble_member"),
)
_NOT_SIMULATED = ("input4MIPs", "obs4MIPs")


def require_same_simulation(files: Sequence[GridFile]) -> None:
    # Forcing data and observations carry these attributes too, but are no simulation.
    files = [x for x in files if str(x.whole.attrs.get("activity_id")) not in _NOT_SIMULATED]
    for name in _SIMULATION:
        found = {str(x.whole.attrs[name]): x for x in files if name in x.whole.attrs}
        if len(found) > 1:
            (ours, file), (theirs, other), *_ = found.items()
            raise SourceError(
                f"{file} has the `{name}` {ours}, and {other} has {theirs}, so they are of "
                "different simulations. Make a dataset of each."
            )


def require_same_calendar(file: GridFile, first: GridFile) -> None:
    ours, theirs = file.times, first.times
    are_equal = min(ours.seconds[0], theirs.seconds[0]) >= _GREGORIAN_REFORM
    if ours.calendar != theirs.calendar and not (
        are_equal and {ours.calendar, theirs.calendar} == _GREGORIAN
    ):
        raise SourceError(
            f"{file} has the calendar {ours.calendar}, and {first} has {theirs.calendar}. "
            "Convert one."
        )


def require_same_grid(
    file: GridFile, first: GridFile, theirs: Coordinates, *, may_lack_coordinates: bool = False
) -> None:
    """Require that `file` is on the grid of `first`, whose coordinates are `theirs`."""
    ours, axes = file.coordinates(), file.axes
    differing = [
        n for n, a, b in zip((axes.y, axes.x), file.shape, first.shape, strict=True) if a != b
    ]
    is_compared = False
    names = (axes.y, axes.x, axes.latitude, axes.longitude)
    for name, one, other in zip(names, ours, theirs, strict=True):
        if one is not None and other is not None and not differing:
            is_compared = True
            if one.ndim != other.ndim:  # vectors, and the same as a mesh
                one, other = (_as_mesh(each, name == axes.latitude) for each in (one, other))
            differing += [] if _are_same_places(one, other) else [name]
    if differing:
        raise SourceError(
            f"{file} has another `{differing[0]}` than {first}. Nothing is regridded, so they "
            "must share one grid."
        )
    has_any = any(each is not None for each in (*ours, *theirs))
    if has_any and not is_compared and not may_lack_coordinates:
        raise SourceError(
            f"Only one of {file} and {first} has coordinates, so they may be on different grids. "
            "Give both the same coordinates."
        )


def require_same_variable(holders: Sequence[Located]) -> None:
    """Compare the files that hold one variable, at any of its levels."""
    first = holders[0]
    # A file may state no units, so the first that does is the one to compare with.
    with_units = next((each for each in holders if each[0].units(each[1].variable)), first)
    for each in holders:
        require_same_units(each, with_units)
        _require_same_levels(each, first)
        (file, field), (other_file, other) = each, first
        ours, theirs = (
            file.whole.variables[field.variable],
            other_file.whole.variables[other.variable],
        )
        unpacked = theirs if is_packed(ours) else ours
        if is_packed(ours) != is_packed(theirs) and unpacked.dtype.kind in "iu":
            raise SourceError(
                f"'{field.base}' is packed in only one of {file} and {other_file}, and the other "
                "holds integers with no `scale_factor`. Restore its packing, or unpack both."
            )


def require_same_channel(name: str, holders: Sequence[Located]) -> None:
    """Compare the files that hold one channel: they must be of one level and one member."""
    seen: dict[str, tuple[Any, GridFile]] = {}
    for file, field in holders:
        labels = _labels(file, field)
        for label, value in labels.items():
            other_value, other_file = seen.setdefault(label, (value, file))
            if value != other_value:
                fix = f"Choose one with `select`, as in select: {{{label}: {other_value}}}."
                if label == "level":
                    fix = f"Name the level, as in '{field.base}@{other_value}'."
                raise SourceError(
                    f"'{name}' has the {label} {other_value} in {other_file}, and {value} in "
                    f"{file}. {fix}"
                )


def require_same_units(one: Located, other: Located) -> None:
    """Compare the units of the values, and those of their levels."""
    (file, field), (other_file, other_field) = one, other
    pairs = {
        "": (field.variable, other_field.variable),
        "the levels of ": (field.structure.coordinate, other_field.structure.coordinate),
    }
    for what, (name, other_name) in pairs.items():
        if not same_units(ours := file.units(name), theirs := other_file.units(other_name)):
            raise SourceError(
                f"The units of {what}'{field.base}' are '{ours}' in {file}, and '{theirs}' in "
                f"{other_file}. Nothing is converted, so convert one of them."
            )


def require_same_level(name: str, one: Located, data: Located) -> None:
    """Require that statistics with a scalar level are for the data's level."""
    ours, theirs = one[1].level, data[1].level
    if ours is not None and theirs is not None and f"{ours:g}" != f"{theirs:g}":
        raise SourceError(
            f"'{name}' has the level {ours:g} in {one[0]}, and {theirs:g} in {data[0]}. Give the "
            "statistics of the data's level."
        )


def require_matchable_levels(one: Located, data: Located) -> None:
    """Statistics with unlabelled levels are matched by index, which needs as many as the data."""
    _require_same_close_levels(one, data)
    (file, field), (data_file, data_field) = one, data
    dimension, axis = field.structure.dimension, data_field.axis
    if not (dimension and field.structure.levels is None and axis and data_field.structure.levels):
        return
    if (count := file.data.sizes[dimension]) != len(axis.values):
        raise SourceError(
            f"{file} has {count} levels of '{field.base}' with no coordinate, and {data_file} has "
            f"{len(axis.values)}, so they cannot be matched. Give `{dimension}` its values."
        )


def _require_same_levels(one: Located, other: Located) -> None:
    """Levels are matched by value. Without values, both files must have equally many."""
    _require_same_close_levels(one, other)
    (file, field), (other_file, other_field) = one, other
    ours, theirs = field.structure, other_field.structure
    if not (ours.dimension and theirs.dimension) or None not in (ours.levels, theirs.levels):
        return
    counts = file.data.sizes[ours.dimension], other_file.data.sizes[theirs.dimension]
    if ours.levels != theirs.levels or counts[0] != counts[1]:
        lacking, dimension = (file, ours) if ours.levels is None else (other_file, theirs)
        raise SourceError(
            f"The levels of '{field.base}' in {file} and in {other_file} cannot be matched, as "
            f"{lacking} has no coordinate for `{dimension.dimension}`. Give it the levels' values."
        )


def _require_same_close_levels(one: Located, other: Located) -> None:
    """Levels that are too close to match by value are read by index, so their order must agree."""
    (file, field), (other_file, other_field) = one, other
    ours, theirs = field.structure, other_field.structure
    are_labelled = all(each.dimension and each.coordinate for each in (ours, theirs))
    if are_labelled and None in (ours.levels, theirs.levels):
        values = file.values(ours.coordinate), other_file.values(theirs.coordinate)
        first, second = (np.asarray(each, np.float32) for each in values)
        if not np.array_equal(first, second, equal_nan=True):
            raise SourceError(
                f"The levels of '{field.base}' differ between {file} and {other_file}, and some "
                "are too close to match by value. Give both the same levels, in the same order."
            )


def _labels(file: GridFile, field: GridField) -> dict[str, Any]:
    """A field's level and ensemble member, and its value on each further dimension of length 1."""
    data = file.data
    members = (str(n) for n, v in data.coords.items() if not v.ndim and is_member(str(n), data))
    names = [*field.structure.single, *file.scalars_of(field.variable, members)]
    labels = {
        name: file.values(name).values.item()
        for name in names
        if name in data.variables and not is_version_or_lead(name, data)
    }
    return labels | ({} if field.level is None else {"level": f"{field.level:g}"})


def _are_same_places(one: Any, other: Any) -> bool:
    """Whether two coordinates differ only by rounding, which is never a good part of a cell."""
    steps = (np.abs(np.diff(one, axis=axis)) for axis in range(one.ndim))
    cell = max((np.median(each[each > 0]) for each in steps if (each > 0).any()), default=np.inf)
    is_shifted = (np.abs(one - other) > cell / 4).any()
    return np.allclose(one, other, atol=1e-4, equal_nan=True) and not is_shifted


def _as_mesh(values: Any, is_latitude: bool) -> Any:
    return values[:, None] if values.ndim == 1 and is_latitude else values
