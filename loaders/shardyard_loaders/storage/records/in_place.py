"""Re-exports `records_in_place`."""

from shardyard_loaders.storage.records.base import records_in_place

__all__ = ["records_in_place"]
