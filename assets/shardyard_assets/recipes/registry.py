"""Finding a recipe by the name that a catalog gives it."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from shardyard_assets.recipes.interface import Recipe
from shardyard_assets.user_code.references import code_hashes, load_object, require_name
from shardyard_store.errors import UsageError, nearest_hint

_BUILT_IN = {
    "images": "shardyard_assets.recipes.images.recipe:ImagesRecipe",
    "tars": "shardyard_assets.recipes.tars.recipe:TarsRecipe",
    "records": "shardyard_assets.recipes.records.recipe:RecordsRecipe",
    "scenes": "shardyard_assets.recipes.scenes.recipe:ScenesRecipe",
    "grid": "shardyard_assets.recipes.grid.recipe:GridRecipe",
    "posteriors": "shardyard_assets.recipes.posteriors.recipe:PosteriorsRecipe",
    "features": "shardyard_assets.recipes.features.recipe:FeaturesRecipe",
    "view": "shardyard_assets.recipes.view.recipe:ViewRecipe",
}


def find_recipe(name: str, base: Path) -> type[Recipe[Any]]:
    """The class of a built-in recipe, or of a user's recipe named as `module:Class`."""
    if name not in _BUILT_IN and ":" not in name:
        raise UsageError(f"there is no recipe '{name}'. {nearest_hint(name, _BUILT_IN)}")
    recipe = resolve_name(_BUILT_IN[name]) if name in _BUILT_IN else load_object(name, base)
    if not isinstance(recipe, type) or not issubclass(recipe, Recipe):
        raise UsageError(f"{name} is not a subclass of shardyard_assets.recipes.Recipe.")
    if missing := sorted(recipe.__abstractmethods__):
        raise UsageError(f"{name} lacks the methods {', '.join(missing)}.")
    return recipe


def code_of(name: str, recipe: Recipe[Any]) -> dict[str, str]:
    """The hash of each user module that affects the recipe's shards, by module name."""
    references = [*recipe.user_code(), *([] if name in _BUILT_IN else [name])]
    for each in recipe.user_code():
        require_name(each, recipe.base)
    return {k: v for each in references for k, v in code_hashes(each, recipe.base).items()}


def built_in_names() -> list[str]:
    return list(_BUILT_IN)
