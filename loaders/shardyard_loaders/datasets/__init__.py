"""The dataset classes. Each turns a list of sample numbers into a batch, and keeps no state."""

from collections.abc import Callable

from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.images import Images
from shardyard_loaders.datasets.records import Records
from shardyard_loaders.datasets.samples import Samples
from shardyard_loaders.datasets.scenes import Scenes
from shardyard_loaders.datasets.trajectories import Trajectories

__all__ = ["KINDS", "Images", "Records", "Samples", "Scenes", "Trajectories"]

KINDS: dict[str, Callable[..., Dataset]] = {
    "Images": Images,
    "Records": Records,
    "Samples": Samples,
    "Scenes": Scenes,
    "Trajectories": Trajectories,
}
"""By the names under which saved states know them."""
