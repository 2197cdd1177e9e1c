"""What is the same at every time of a grid, and how one field is normalised by it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.times import Times

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
"""True on water."""
Targets = Mapping[int, Floats]
"""By the number of a time, the contiguous (channel, lat, lon) array to fill with it."""


@dataclass(frozen=True, eq=False)
class Grid:
    channels: Channels
    latitudes: NDArray[np.float64]
    longitudes: NDArray[np.float64]
    mask: Mask
    """(channel, lat, lon)"""
    mean: Floats
    std: Floats

    @classmethod
    def from_tables(cls, tables: Mapping[str, Any]) -> "Grid":
        """From a release's tables, with their arrays loaded."""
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

    def check(self, where: str) -> None:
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

    def normalize(self, field: Floats, channel: int) -> int:
        """In place, with zero on land and for NaN. Returns how many cells on water had a value."""
        with np.errstate(over="ignore", invalid="ignore"):  # land may hold anything
            field -= self.mean[channel]
            field /= self.std[channel]
        known = field == field
        known &= self.mask[channel]
        # NaN times zero is NaN, but its bits times zero are 0.0; and this has no branch to miss.
        bits = field.view(np.int32)
        bits *= known
        return int(np.count_nonzero(known))


class States(Protocol):
    """A grid's normalised state at each of its times, from a release or from a source."""

    title: str
    version: str
    grid: Grid
    times: Times

    def read(self, channels: Sequence[int], targets: Targets) -> None:
        """Land, and water with no value, are zero."""

    def origin(self, time: int) -> tuple[str, str]:
        """The shard and the source file of a time."""
