"""Opening the states that `Windows` and `Rollout` read, from a release or in place."""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from shardyard_loaders.storage.grids.released import LocalStates, RemoteStates
from shardyard_store.errors import SourceError, UsageError, needs_extra
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.grid import Mask, States
from shardyard_store.formats.grids.selection import parse_select
from shardyard_store.formats.grids.times import Date, Frequency, Gaps, Period, parse_frequency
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
    static: Names = None
    select: Mapping[str, Any] | None = None
    frequency: Frequency | None = None
    gaps: Gaps | None = None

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
        select = {"select": each} if (each := given.pop("select")) else {}
        return {k: _to_json(v) for k, v in given.items() if v is not None and k != "store"} | select

    @property
    def _period(self) -> Period:
        return Period(self.start, self.end, self.frequency, self.gaps or "error")

    def _open_release(self) -> tuple["GridArguments", States]:
        for name in ("means", "stds", "climatology"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"'{self.data}' is a release, which has its own statistics. Leave out {name}=. "
                    f"To read a store in place, write it with a slash: './{self.data}'."
                )
        if self.select:
            raise UsageError(
                f"'{self.data}' is a release, which holds one selection. Put `select` in its "
                "catalog entry, or take random parts of the grid with crop=."
            )
        if "." in self.data.partition("@")[0]:
            raise UsageError(f"To read a store in place, write it with a slash: './{self.data}'.")
        release = open_release(self.data, self.store)
        splits = list(release.manifest.splits)
        split = self.split or (splits[0] if len(splits) == 1 else "train")
        folder = release.dataset.folder
        reader = RemoteStates if folder.local("") is None else LocalStates
        states = reader(release, split, self.prognostic, self.boundary, self._period, self.static)
        pinned = replace(self, data=release.ref, split=split, store=folder.address)
        return pinned, states

    def _open_in_place(self) -> tuple["GridArguments", States]:
        with needs_extra("grids", "Reading Zarr or NetCDF in place"):  # it imports xarray
            from shardyard_loaders.storage.grids import in_place
            from shardyard_store.formats.grids.source import GridSource

        data = self.data if _is_xarray(self.data) else in_place.source_path(self.data, self.split)
        try:
            select = parse_select({} if self.select is None else self.select)
        except UsageError as error:
            raise UsageError(f"{error}.") from None
        files = in_place.source_files(data)
        source = GridSource(files, self.prognostic, self.boundary, select, self.static)
        means = in_place.find_statistics(self.means, data, "means")
        stds = in_place.find_statistics(self.stds, data, "stds")
        period = self.climatology
        if period is not None and (not isinstance(period, list | tuple) or len(period) != 2):
            raise UsageError(f"climatology must be a pair of dates, (start, end); not {period!r}.")
        period = (period[0], period[1]) if period else None
        states = in_place.SourceStates(source, means, stds, self._period, period, self.mask)
        return replace(self, data=data, split=None, means=means, stds=stds, select=select), states


def _is_xarray(value: object) -> bool:
    return hasattr(value, "data_vars")


def _to_json(value: object) -> Any:
    if isinstance(value, Mapping):
        return {name: float(np.float32(number)) for name, number in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(each) for each in value]
    if isinstance(value, datetime.timedelta):
        return parse_frequency(value)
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
