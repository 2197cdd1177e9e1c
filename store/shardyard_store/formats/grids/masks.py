"""Finding a source's water masks, and matching each channel to the mask of its level."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.formats.grids.agreement import Located
from shardyard_store.formats.grids.decoding import unpack
from shardyard_store.formats.grids.grid import Mask
from shardyard_store.formats.grids.grid_file import GridFile
from shardyard_store.formats.grids.layouts import GridField, GridLayout, LevelAxis
from shardyard_store.formats.grids.selection import Select
from shardyard_store.formats.grids.units import is_pressure, same_units

DEFAULT_MASK_NAMES = re.compile(r"wetmask(_\d+)?|mask_\d+")
_LEVEL = re.compile(r"(.+)_(\d+)")

Masks = dict[int, Located]
"""Maps a level's number to the file and the place in it that hold its mask."""


def find_masks(
    files: Sequence[GridFile], layout: GridLayout, names: re.Pattern[str] = DEFAULT_MASK_NAMES
) -> Masks:
    """The masks whose names match `names`. For each level, the first file that has one wins."""
    masks: Masks = {}
    for file in files:
        for name, field in layout.fields(file).items():
            if names.fullmatch(name) and "@" not in name:
                match = _LEVEL.fullmatch(name)
                masks.setdefault(int(match[2]) if match else 0, (file, field))
    return masks


def named_masks(
    given: str,
    base: Path,
    files: Sequence[GridFile],
    layout: GridLayout,
    select: Select,
    where: str,
) -> Masks:
    """The masks that the `mask` parameter names: a file relative to `base`, or else a variable."""
    if (path := base / Path(given).expanduser()).exists():
        files = [GridFile.open(path, select)]
        masks = find_masks(files, layout)
        if not masks and len(files[0].data.data_vars) == 1:
            only = re.escape(str(next(iter(files[0].data.data_vars))))
            masks = find_masks(files, layout, re.compile(rf"{only}(_\d+)?"))
    else:
        masks = find_masks(files, layout, re.compile(rf"{re.escape(given)}(_\d+)?"))
    if not masks:
        names = (str(name) for file in files for name in file.data.data_vars)
        raise SourceError(
            f"`mask` is '{given}', which is neither a variable of {where} nor a file with "
            f"`wetmask`, `mask_0` or only one variable. {nearest_hint(given, names)}"
        )
    return masks


def mask_level(masks: Masks, name: str, field: GridField | None, where: str) -> int:
    """The key in `masks` for a channel. `field` is None for a boundary channel."""
    level = 0 if field is None else _own_level(masks, field)
    if level is None or level not in masks:
        shown = field.number if field and level is None else level
        raise SourceError(
            f"{where}: '{name}' needs a mask of level {shown}, and there is none. "
            f"Add `mask_{shown}`, or a `wetmask` with every level."
        )
    return level


def read_mask(file: GridFile, field: GridField) -> Mask:
    """Read one mask on the file's whole grid. Zero and missing values are land."""
    axes = file.axes
    with file.reading():
        part = file.stored(field.variable, field.indexers() | {axes.time: 0})
        stored = part.transpose(axes.y, axes.x).values
        values = unpack(part, stored)
    missing = file.missing_data(field.variable).find(stored, values)
    water: Mask = (np.nan_to_num(values) != 0) & ~missing
    return water


def _own_level(masks: Masks, field: GridField) -> int | None:
    """The key of a prognostic channel's mask, or None if the masks lack its level."""
    if field.number is None:
        return 0
    ours, otherwise = field.axis, None if field.needs_level_mask else 0
    theirs = next((mask.axis for _, mask in masks.values() if mask.structure.levels), None)
    if ours and theirs and field.level is not None and _are_same_levels(ours, theirs):
        number = theirs.number(field.level)
        return number if number in masks else otherwise
    is_scalar = field.variable == field.base and not field.structure.dimension
    if is_scalar or (ours and theirs and not same_units(ours.units, theirs.units)):
        return 0
    if field.number in masks:
        return field.number
    return 0 if ours and is_pressure(ours.units) else otherwise


def _are_same_levels(ours: LevelAxis, theirs: LevelAxis) -> bool:
    """Whether two axes, which may have different names, can be matched by value."""
    only_count = (np.diff(theirs.values) == 1).all() and theirs.values[0] in (0, 1)
    share_values = not only_count and (ours.holds(theirs) or theirs.holds(ours))
    return ours is theirs or (share_values and same_units(ours.units, theirs.units))
