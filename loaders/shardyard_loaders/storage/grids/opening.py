"""Opening the states that `Windows` and `Rollout` read, from a release or in place."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from shardyard_loaders.storage.grids.remote import RemoteStates
from shardyard_store.errors import SourceError, UsageError, needs_extra
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.grid import Mask, States
from shardyard_store.formats.grids.times import Date
from shardyard_store.releases.grid_reader import ReleasedStates
from shardyard_store.releases.release import open_release

Statistics = str | os.PathLike[str] | Mapping[Any, Any]
"""A file or Zarr store, an xarray dataset, or a mapping from channel names to numbers."""


@dataclass(frozen=True, eq=False)
class GridArguments:
    """The arguments that open a grid's states, in any process."""

    data: Any
    split: str | None = None
    store: str | os.PathLike[str] | None = field(default=None, repr=False)  # may hold credentials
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

    def open(self) -> tuple["GridArguments", States]:
        """Return these arguments, pinned to a version or an absolute path, and the states."""
        return self._open_release() if self.is_release else self._open_in_place()

    def arguments(self) -> dict[str, Any]:
        """The arguments as plain JSON, for a saved state; empty if any exists only in memory."""
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.mask is not None or any(map(_is_xarray, given.values())):
            return {}
        return {k: _to_json(v) for k, v in given.items() if v is not None and k != "store"}

    def _open_release(self) -> tuple["GridArguments", States]:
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
        reader = RemoteStates if folder.local("") is None else ReleasedStates
        states = reader(release, split, self.prognostic, self.boundary, self.start, self.end)
        pinned = replace(self, data=release.ref, split=split, store=folder.address)
        return pinned, states

    def _open_in_place(self) -> tuple["GridArguments", States]:
        with needs_extra("grids", "Reading Zarr or NetCDF in place"):  # it imports xarray
            from shardyard_loaders.storage.grids import in_place

        data = self.data if _is_xarray(self.data) else in_place.source_path(self.data, self.split)
        source = in_place.open_source(data, self.prognostic, self.boundary)
        means = in_place.find_statistics(self.means, data, "means")
        stds = in_place.find_statistics(self.stds, data, "stds")
        period = self.climatology
        if period is not None and (not isinstance(period, list | tuple) or len(period) != 2):
            raise UsageError(f"climatology must be a pair of dates, (start, end); not {period!r}.")
        period = (period[0], period[1]) if period else None
        dates = self.start, self.end
        states = in_place.SourceStates(source, means, stds, dates, period, self.mask)
        return replace(self, data=data, split=None, means=means, stds=stds), states


def _is_xarray(value: object) -> bool:
    return hasattr(value, "data_vars")


def _to_json(value: object) -> Any:
    if isinstance(value, Mapping):
        return {name: float(np.float32(number)) for name, number in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(each) for each in value]
    return None if value is None else str(value)


class ReopenableStates:
    """Open states that are pickled as their `GridArguments`, and reopened on first use after that.

    Reopening raises SourceError if the data has changed.
    """

    def __init__(self, opening: GridArguments) -> None:
        pinned, states = opening.open()
        self.opening: GridArguments = pinned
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
