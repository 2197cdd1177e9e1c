"""RAEv2's unified loader, built on Shardyard's. It reads RAEv2's data folders in place."""

from shardyard_loaders.compat.raev2.results import DataloaderResult, MixedDataloader
from shardyard_loaders.compat.raev2.targets import prepare_unified_dataloader

__all__ = ["DataloaderResult", "MixedDataloader", "prepare_unified_dataloader"]
