"""Datasets of gridded fields: `Windows` to train an emulator, and `Rollout` to run one."""

from shardyard_loaders.datasets.grids.base import (
    GridContext,
    GridDataset,
    coordinates_of,
    grid_of,
    open_xarray,
    opening_of,
)
from shardyard_loaders.datasets.grids.windows import Rollout, Windows

__all__ = [
    "GridContext",
    "GridDataset",
    "Rollout",
    "Windows",
    "coordinates_of",
    "grid_of",
    "open_xarray",
    "opening_of",
]
