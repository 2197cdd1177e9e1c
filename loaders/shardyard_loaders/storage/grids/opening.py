"""From the arguments of `Windows` and `Rollout` to the states that they read."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardyard_loaders.storage.grids.remote import RemoteStates
from shardyard_loaders.storage.opening import url_error
from shardyard_store.errors import SourceError, UsageError, needs_extra
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.grid import Mask, States
from shardyard_store.formats.grids.times import Date
from shardyard_store.releases.grid_reader import ReleasedStates
from shardyard_store.releases.release import open_release

Statistics = str | os.PathLike[str] | Mapping[Any, Any]
"""A file or store, an xarray dataset, or a number for each channel's name."""


@dataclass(frozen=True, eq=False)
class Opening:
    """All that it takes to open the same states again, in any process."""

    data: Any
    split: str | None = None
    store: str | os.PathLike[str] | None = field(default=None, repr=False)  # it may hold a login
    prognostic: Names = None
    boundary: Names = None
    means: Statistics | None = None
    stds: Statistics | None = None
    start: Date | None = None
    end: Date | None = None
    climatology: Sequence[Date | None] | None = None
    mask: Mask | None = None

    @property
    def is_release(self) -> bool:
        return isinstance(self.data, str) and "/" not in self.data

    def open(self) -> tuple["Opening", States]:
        """The states, after an opening that is pinned to their version or their absolute place."""
        return self._open_release() if self.is_release else self._open_in_place()

    def arguments(self) -> dict[str, Any]:
        """As plain JSON, for a saved state. Data that only memory holds cannot be named there."""
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.mask is not None or any(map(_is_xarray, given.values())):
            return {}
        return {k: _plain(v) for k, v in given.items() if v is not None and k != "store"}

    def _open_release(self) -> tuple["Opening", States]:
        for name in ("means", "stds", "climatology"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"'{self.data}' is a release, which has its own statistics. Leave out {name}=. "
                    f"To read a store in place, write it with a slash: './{self.data}'."
                )
        if "." in self.data.partition("@")[0]:
            raise UsageError(f"To read a store in place, write it with a slash: './{self.data}'.")
        release = open_release(self.data, self.store)
        splits = list(release.manifest.splits)
        split = self.split or (splits[0] if len(splits) == 1 else "train")
        folder = release.dataset.folder
        kind = RemoteStates if folder.local("") is None else ReleasedStates
        states = kind(release, split, self.prognostic, self.boundary, self.start, self.end)
        pinned = replace(self, data=release.ref, split=split, store=folder.address)
        return pinned, states

    def _open_in_place(self) -> tuple["Opening", States]:
        with needs_extra("grids", "Reading Zarr or NetCDF in place"):
            from shardyard_loaders.storage.grids.in_place import SourceStates
            from shardyard_store.formats.grids.source import GridSource

        data = self.data if _is_xarray(self.data) else self._absolute()
        source = GridSource(
            [data] if _is_xarray(data) else _matches(data), self.prognostic, self.boundary
        )
        means, stds = _statistics(self.means, data, "means"), _statistics(self.stds, data, "stds")
        years = self.climatology
        if years is not None and (not isinstance(years, list | tuple) or len(years) != 2):
            raise UsageError(f"climatology must be a pair of dates, (start, end); not {years!r}.")
        years = (years[0], years[1]) if years else None
        states = SourceStates(source, means, stds, (self.start, self.end), years, self.mask)
        return replace(self, data=data, split=None, means=means, stds=stds), states

    def _absolute(self) -> Path:
        if not isinstance(self.data, str | os.PathLike):
            raise UsageError(f"A dataset's first argument is a REF or a path, not {self.data!r}.")
        given = os.fspath(self.data)
        if "://" in given:
            raise url_error(given)
        if self.split not in (None, "train") and "{split}" not in given:
            raise UsageError(f"{given} has no split '{self.split}'. Pass start= and end= instead.")
        return _place(given.replace("{split}", self.split or "train"))


def _place(given: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(given)))


def _matches(place: Path) -> list[Path]:
    if place.exists() or not glob.has_magic(str(place)):
        return [place]
    if found := sorted(map(Path, glob.glob(str(place), recursive=True))):
        return found
    raise SourceError(f"Nothing matches {place}. Check the pattern.")


def _statistics(given: Statistics | None, data: Any, kind: str) -> Any:
    """What is given, else the file beside the data: OM4_means.zarr for OM4.zarr."""
    if given is not None:
        return given if isinstance(given, Mapping) else _place(given)
    beside = f"{kind}="
    if isinstance(data, Path):
        for suffix in (data.suffix, ".zarr", ".nc"):
            if (path := data.with_name(f"{data.stem}_{kind}{suffix}")).exists():
                return path
        beside += f", put {data.stem}_{kind}{data.suffix} beside {data}"
    raise UsageError(
        f"Data that is read in place needs its statistics. Pass {beside}, or build a release "
        "with the recipe `grid`, which computes them."
    )


def _is_xarray(value: object) -> bool:
    return hasattr(value, "data_vars")


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return {name: float(np.float32(number)) for name, number in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if value is None else str(value)


class OpenStates:
    """States that pickle as the way to open them, and must then still be the same."""

    def __init__(self, opening: Opening) -> None:
        pinned, states = opening.open()
        self.opening: Opening = pinned
        self._version: str = states.version
        self._states: States | None = states

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": None}

    @property
    def states(self) -> States:
        if self._states is None:
            _, states = self.opening.open()
            if states.version != self._version:
                raise SourceError(
                    f"{states.title} has changed since the dataset was opened. Open it again."
                )
            self._states = states
        return self._states
