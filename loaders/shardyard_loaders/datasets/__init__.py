"""The dataset classes. Each turns a list of sample numbers into a batch, and keeps no state."""

from collections.abc import Callable

from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.grids.rollout import Rollout
from shardyard_loaders.datasets.grids.windows import Windows
from shardyard_loaders.datasets.images.images import Images
from shardyard_loaders.datasets.images.trajectories import Trajectories
from shardyard_loaders.datasets.posteriors.posteriors import Posteriors
from shardyard_loaders.datasets.records import Records
from shardyard_loaders.datasets.samples import Samples
from shardyard_loaders.datasets.scenes import Scenes

__all__ = [
    "KINDS",
    "Images",
    "Posteriors",
    "Records",
    "Rollout",
    "Samples",
    "Scenes",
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
"""By the names under which saved states know them."""
