"""How to read: datasets, and a loader that gives the same global batches on any number of ranks."""

from shardyard_loaders.datasets import (
    Images,
    Join,
    Posteriors,
    Records,
    Rollout,
    Samples,
    Scenes,
    SkipSample,
    Trajectories,
    Windows,
)
from shardyard_loaders.datasets.grids import open_xarray
from shardyard_loaders.loader import Loader
from shardyard_loaders.mix import Mix

__all__ = [
    "Images",
    "Join",
    "Loader",
    "Mix",
    "Posteriors",
    "Records",
    "Rollout",
    "Samples",
    "Scenes",
    "SkipSample",
    "Trajectories",
    "Windows",
    "open_xarray",
]
