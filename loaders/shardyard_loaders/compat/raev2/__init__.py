"""RAEv2's unified loader, over Shardyard's. It reads the project's folders where they lie."""

from shardyard_loaders.compat.raev2.results import DataloaderResult, MixedDataloader
from shardyard_loaders.compat.raev2.targets import prepare_unified_dataloader

__all__ = ["DataloaderResult", "MixedDataloader", "prepare_unified_dataloader"]
