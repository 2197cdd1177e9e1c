"""How to read: datasets, and a loader that gives the same global batches on any number of ranks."""

from shardyard_loaders.datasets import (
    Images,
    Posteriors,
    Records,
    Rollout,
    Samples,
    Scenes,
    Trajectories,
    Windows,
)
from shardyard_loaders.loader import Loader
from shardyard_loaders.mix import Mix

__all__ = [
    "Images",
    "Loader",
    "Mix",
    "Posteriors",
    "Records",
    "Rollout",
    "Samples",
    "Scenes",
    "Trajectories",
    "Windows",
]
