"""The dataset classes, each with the reader that turns sample indices into a batch."""

from collections.abc import Callable

from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.grids import Rollout, Windows
from shardyard_loaders.datasets.images.images import Images
from shardyard_loaders.datasets.images.trajectories import Trajectories
from shardyard_loaders.datasets.join import Join
from shardyard_loaders.datasets.posteriors.posteriors import Posteriors
from shardyard_loaders.datasets.reader import SkipSample
from shardyard_loaders.datasets.records import Records
from shardyard_loaders.datasets.samples import Samples
from shardyard_loaders.datasets.scenes import Scenes

__all__ = [
    "KINDS",
    "Images",
    "Join",
    "Posteriors",
    "Records",
    "Rollout",
    "Samples",
    "Scenes",
    "SkipSample",
    "Trajectories",
    "Windows",
]

KINDS: dict[str, Callable[..., Dataset]] = {
    "Images": Images,
    "Posteriors": Posteriors,
    "Records": Records,
    "Rollout": Rollout,
    "Samples": Samples,
    "Scenes": Scenes,
    "Trajectories": Trajectories,
    "Windows": Windows,
}
"""The dataset classes, by the names that saved states use."""
