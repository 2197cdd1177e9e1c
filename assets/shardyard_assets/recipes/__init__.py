"""Recipes: how each kind of source becomes shards."""

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.interface import Params, Recipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.releases.released_shards import Sample

__all__ = [
    "Input",
    "Listing",
    "Params",
    "Recipe",
    "Sample",
    "ShardJob",
    "SourceAccess",
    "SplitSource",
]
