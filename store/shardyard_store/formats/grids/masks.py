"""Finding a source's water masks, and matching each channel to the mask of its level."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.grid import Mask
from shardyard_store.formats.grids.grid_file import GridFile
from shardyard_store.formats.grids.layouts import ChannelLocation, Levels

DEFAULT_MASK_NAMES = re.compile(r"wetmask(_\d+)?|mask_\d+")
_LEVEL = re.compile(r"(.+)_(\d+)")

Masks = dict[int, tuple[GridFile, ChannelLocation]]
"""Maps a level to the file and the place in it that hold its mask."""


def find_masks(
    files: Sequence[GridFile], levels: Levels, names: re.Pattern[str] = DEFAULT_MASK_NAMES
) -> Masks:
    """The masks whose names match `names`. For each level, the first file that has one wins."""
    masks: Masks = {}
    for file in files:
        for name, location in levels.channel_locations(file.data, file.axes[1:]).items():
            if names.fullmatch(name):
                match = _LEVEL.fullmatch(name)
                masks.setdefault(int(match[2]) if match else 0, (file, location))
    return masks


def named_masks(
    given: str, base: Path, files: Sequence[GridFile], levels: Levels, where: str
) -> Masks:
    """The masks that the `mask` parameter names: a file relative to `base`, or else a variable."""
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
    """The mask level of each channel. `present` lists all of the source's channels."""
    levels = []
    for name in channels.names:
        match = _LEVEL.fullmatch(name) if name in channels.prognostic else None
        # A trailing number is not always a level index, as in `t_850`.
        is_level = match and (int(match[2]) in masks or f"{match[1]}_0" in present)
        level = int(match[2]) if match and is_level else 0
        if level not in masks:
            raise SourceError(
                f"{where}: '{name}' needs a mask of level {level}, and there is none. "
                f"Add `mask_{level}`, or a `wetmask` with every level."
            )
        levels.append(level)
    return levels


def read_mask(file: GridFile, location: ChannelLocation, reference: GridFile) -> Mask:
    """Read one mask, which must be on the grid of `reference`. Zero and NaN are land."""
    file.require_same_grid(reference)
    time, lat, lon = file.axes
    with file.reading():
        first = location.select(file.data).isel({time: 0}, missing_dims="ignore")
        values = first.load().transpose(lat, lon).values
    water: Mask = np.nan_to_num(values) != 0
    return water
