"""A grid's time-independent data, its normalisation, and the interface for reading states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.metadata import ChannelInfo, Coordinate
from shardyard_store.formats.grids.times import Times

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
"""True on water, false on land."""
Targets = Mapping[int, Floats]
"""Maps a time index to the contiguous (channel, y, x) array that receives its state."""
Cells = tuple[slice, slice]
"""A rectangle of a field."""
ALL_CELLS: Cells = np.s_[:, :]


@dataclass(frozen=True, eq=False)
class Grid:
    """The channels, coordinates and water mask of a grid, and each channel's statistics."""

    channels: Channels
    latitudes: NDArray[np.float64]
    longitudes: NDArray[np.float64]
    """Latitudes and longitudes are both vectors, or on a curvilinear or projected grid (y, x)."""
    mask: Mask
    """(channel, y, x)"""
    mean: Floats
    std: Floats

    @classmethod
    def from_tables(cls, tables: Mapping[str, Any]) -> "Grid":
        """Create a grid from a release's tables, whose arrays must be loaded already."""
        channels = Channels(tuple(tables["prognostic"]), tuple(tables["boundary"]))
        mean, std = (np.array(tables["statistics"][name], np.float32) for name in ("mean", "std"))
        return cls(channels, tables["latitudes"], tables["longitudes"], tables["mask"], mean, std)

    def to_tables(self) -> dict[str, Any]:
        return {
            "prognostic": list(self.channels.prognostic),
            "boundary": list(self.channels.boundary),
            "latitudes": self.latitudes,
            "longitudes": self.longitudes,
            "mask": self.mask,
            "statistics": {"mean": self.mean.tolist(), "std": self.std.tolist()},
        }

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a field."""
        return field_shape(self.latitudes, self.longitudes)

    @property
    def dimensions(self) -> tuple[str, str]:
        return field_dimensions(self.latitudes)

    def place_of(self, row: int, column: int) -> tuple[float, float]:
        """A cell's latitude and longitude."""
        if self.latitudes.ndim == 1:
            return self.latitudes[row], self.longitudes[column]
        return self.latitudes[row, column], self.longitudes[row, column]

    def check(self, where: str) -> None:
        """Raise SourceError if a channel has no water, or statistics that cannot normalise it."""
        for name, mask, mean, std in zip(
            self.channels.names, self.mask, self.mean, self.std, strict=True
        ):
            if not mask.any():
                raise SourceError(
                    f"{where}: '{name}' has no water at all. If a chunk of it or of its mask is "
                    "missing, restore that; else leave the channel out."
                )
            if not (np.isfinite(mean) and np.isfinite(std) and std >= 0):
                raise SourceError(
                    f"{where}: '{name}' has the mean {mean} and the standard deviation {std}, "
                    "which cannot normalise it. Correct the statistics."
                )
            if std == 0:
                raise SourceError(
                    f"{where}: '{name}' has a standard deviation of zero, so it cannot be "
                    "normalised. Leave the channel out, or give other `means` and `stds`."
                )

    def normalize(self, field: Floats, channel: int, cells: Cells = ALL_CELLS) -> Mask:
        """Normalise these cells of a field in place, setting land and NaN to zero.

        Returns the water cells that had a value.
        """
        with np.errstate(over="ignore", invalid="ignore"):  # land may hold anything
            field -= self.mean[channel]
            field /= self.std[channel]
        valid: Mask = field == field
        valid &= self.mask[channel][cells]
        # Multiply the bits as integers, since NaN times zero is NaN as a float. This is also faster
        # than a masked assignment, which branches on every cell.
        bits = field.view(np.int32)
        bits *= valid
        return valid


def field_shape(latitudes: NDArray[Any], longitudes: NDArray[Any]) -> tuple[int, int]:
    return latitudes.shape[0], longitudes.shape[-1]


def field_dimensions(latitudes: NDArray[Any]) -> tuple[str, str]:
    """The names of a field's dimensions in shards, exports and xarray datasets."""
    return ("lat", "lon") if latitudes.ndim == 1 else ("y", "x")


class States(Protocol):
    """Reads a grid's normalised state at any time, from a release or from a source in place."""

    title: str
    version: str
    grid: Grid
    times: Times
    info: Mapping[str, ChannelInfo]
    """The description of each channel and static field, by name."""

    @property
    def static(self) -> Mapping[str, Floats]:
        """The fields with no time, in the source's units."""

    def read(
        self,
        channels: Sequence[int],
        targets: Targets,
        cells: Cells = ALL_CELLS,
        *,
        keep_nan: bool = False,
    ) -> None:
        """Fill `targets` with these cells of these channels.

        Land, and water with no value, are zero, or with `keep_nan` they are NaN.
        """

    def origin(self, time: int) -> tuple[str, str]:
        """The shard and the source file that hold the time with this index."""

    def coordinates(self) -> dict[str, Coordinate]:
        """The coordinates that do not vary in time: `lat`, `lon`, and the source's further ones."""

    def tendency_std(self) -> Floats:
        """Each channel's standard deviation of the change from one time to the next."""
