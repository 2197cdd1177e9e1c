"""Recipes: how each kind of source becomes shards."""

from pkgutil import resolve_name
from typing import Any

from shardyard_assets.recipes.interface import Params, Recipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.errors import UsageError, nearest_hint

__all__ = ["Params", "Recipe", "ShardJob", "find_recipe"]

_BUILT_IN = {
    "images": "shardyard_assets.recipes.images.recipe:ImagesRecipe",
}


def find_recipe(name: str) -> type[Recipe[Any]]:
    if name not in _BUILT_IN:
        raise UsageError(f"there is no recipe '{name}'. {nearest_hint(name, _BUILT_IN)}")
    recipe: type[Recipe[Any]] = resolve_name(_BUILT_IN[name])
    return recipe
