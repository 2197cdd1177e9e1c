"""Recipes whose shards are Arrow records, which `shardyard_loaders.Records` reads."""

from shardyard_assets.recipes.records.base import Record, RecordRecipe

__all__ = ["Record", "RecordRecipe"]
