"""Finding a source's masks of water, and the level of them that each channel lies on."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.grid import Mask
from shardyard_store.formats.grids.grid_file import GridFile
from shardyard_store.formats.grids.naming import Levels, Slot

USUAL_NAMES = re.compile(r"wetmask(_\d+)?|mask_\d+")
_LEVEL = re.compile(r"(.+)_(\d+)")

Masks = dict[int, tuple[GridFile, Slot]]
"""Where each level's mask lies."""


def find_masks(
    files: Sequence[GridFile], levels: Levels, names: re.Pattern[str] = USUAL_NAMES
) -> Masks:
    masks: Masks = {}
    for file in files:
        for name, slot in levels.slots(file.data, file.axes[1:]).items():
            if names.fullmatch(name):
                match = _LEVEL.fullmatch(name)
                masks.setdefault(int(match[2]) if match else 0, (file, slot))
    return masks


def named_masks(
    given: str, base: Path, files: Sequence[GridFile], levels: Levels, where: str
) -> Masks:
    """Those in the file `given`, if `base` has one; else in the variable of that name."""
    if (path := base / Path(given).expanduser()).exists():
        files = [GridFile.open(path)]
        masks = find_masks(files, levels)
        if not masks and len(files[0].data.data_vars) == 1:
            masks = find_masks(files, levels, re.compile(".*"))
    else:
        masks = find_masks(files, levels, re.compile(rf"{re.escape(given)}(_\d+)?"))
    if not masks:
        names = (str(name) for file in files for name in file.data.data_vars)
        raise SourceError(
            f"`mask` is '{given}', which is neither a variable of {where} nor a file with "
            f"`wetmask`, `mask_0` or only one variable. {nearest_hint(given, names)}"
        )
    return masks


def mask_levels(
    masks: Masks, channels: Channels, present: Collection[str], where: str
) -> list[int]:
    """Each channel's level. `present` are all the channels that the source has."""
    levels = []
    for name in channels.names:
        match = _LEVEL.fullmatch(name) if name in channels.prognostic else None
        # A name such as `t_850` ends in a number that is no level.
        is_level = match and (int(match[2]) in masks or f"{match[1]}_0" in present)
        level = int(match[2]) if match and is_level else 0
        if level not in masks:
            raise SourceError(
                f"{where}: '{name}' needs a mask of level {level}, and there is none. "
                f"Add `mask_{level}`, or a `wetmask` with every level."
            )
        levels.append(level)
    return levels


def read_mask(file: GridFile, slot: Slot, on_grid_of: GridFile) -> Mask:
    file.require_grid_of(on_grid_of)
    time, lat, lon = file.axes
    with file.reading():
        first = slot.select(file.data).isel({time: 0}, missing_dims="ignore")
        values = first.load().transpose(lat, lon).values
    water: Mask = np.nan_to_num(values) != 0
    return water
