"""Reading a catalog into datasets that are ready to plan. No source is touched."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardyard_assets.catalog.schema import (
    CatalogSettings,
    CheckSettings,
    DatasetSettings,
    checked_name,
)
from shardyard_assets.catalog.tree import Branch
from shardyard_assets.engines import EngineSettings
from shardyard_assets.inputs import SplitSource
from shardyard_assets.recipes import Recipe, find_recipe
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.locate import catalog_path, read_catalog_tree, resolve_location


@dataclass(frozen=True)
class Dataset:
    name: str
    store: str
    recipe_name: str
    recipe: Recipe[Any]
    revision: int | str
    splits: tuple[SplitSource, ...]
    checks: CheckSettings
    engine: EngineSettings


@dataclass(frozen=True)
class Catalog:
    path: Path
    store: str
    datasets: dict[str, Dataset]
    broken: dict[str, str]
    """Why each entry that is wrong is wrong. The others can still be used."""

    def select(self, names: Sequence[str] = ()) -> list[Dataset]:
        """The named datasets, or all of them."""
        known = [*self.datasets, *self.broken]
        if not known:
            raise UsageError(f"{self.path} lists no datasets. Add one: `shardyard init SOURCE`.")
        for name in names or known:
            if name in self.broken:
                raise UsageError(self.broken[name])
            if name not in known:
                hint = nearest_hint(name, known)
                raise UsageError(f"{self.path} has no dataset '{name}'. {hint}")
        return [dataset for name, dataset in self.datasets.items() if not names or name in names]


def load_catalog(given: str | os.PathLike[str] | None = None) -> Catalog:
    path = catalog_path(given)
    root = Branch(path, read_catalog_tree(path))
    settings = root.validate(CatalogSettings, leaving=["datasets"])
    store = resolve_location(settings.store, path.parent)
    entries = root.child("datasets")
    if not isinstance(entries.node, yaml.MappingNode) and entries.node and entries.node.value:
        raise entries.error("this should give each dataset's name, and its keys below that.")
    datasets, broken = {}, {}
    taken: dict[str, str] = {}
    for key, entry in entries.children().items():
        name = str(key)
        try:
            # Dagster's names have no '-', and some file systems ignore case.
            twin = taken.setdefault(name.lower().replace("-", "_"), name)
            if twin != name:
                raise entry.error(f"this name is too much like '{twin}'. Rename one of them.")
            datasets[name] = _load_dataset(name, entry, store, settings.engine)
        except UsageError as error:
            broken[name] = str(error)
    return Catalog(path, store, datasets, broken)


def _load_dataset(name: str, entry: Branch, store: str, engine: EngineSettings) -> Dataset:
    try:
        checked_name(name)
    except ValueError as error:
        raise entry.error(f"'{name}' is not allowed: {error}.") from None
    base = entry.file.parent
    settings = entry.validate(DatasetSettings, leaving=["params"])
    try:
        recipe_class = find_recipe(settings.recipe, base)
    except UsageError as error:
        raise entry.child("recipe").error(str(error)) from None
    splits = []
    for split, own in settings.splits.items():
        source = own.source or settings.source
        if source is None:
            raise entry.error(f"the split '{split}' has no `source`.")
        splits.append(SplitSource(split, source.replace("{split}", split), base))
    return Dataset(
        name=name,
        store=store,
        recipe_name=settings.recipe,
        recipe=recipe_class(entry.child("params").validate(recipe_class.Params), base),
        revision=settings.revision,
        splits=tuple(splits),
        checks=settings.checks,
        engine=settings.engine or engine,
    )
