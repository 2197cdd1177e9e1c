"""Load a catalog into validated dataset entries. No source is read."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from shardyard_assets.catalog.schema import (
    CatalogSettings,
    CheckSettings,
    DatasetSettings,
    checked_name,
)
from shardyard_assets.catalog.traits import Timing, Traits
from shardyard_assets.catalog.webhook import Webhook, read_webhook
from shardyard_assets.catalog.yaml_tree import Branch
from shardyard_assets.engines import EngineSettings
from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.recipes.interface import Recipe, SelectingRecipe
from shardyard_assets.recipes.registry import find_recipe
from shardyard_assets.settings import SplitSettings
from shardyard_assets.user_code.references import describe_error
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.io.locate import catalog_path, read_catalog_tree, resolve_location


@dataclass(frozen=True)
class DatasetEntry:
    name: str
    store: str
    recipe_name: str
    recipe: Recipe[Any]
    revision: int | str
    splits: tuple[SplitSource, ...]
    checks: CheckSettings
    engine: EngineSettings
    parent: str | None = None
    """The name of the dataset that `from:` refers to."""
    parents: tuple[str, ...] = ()
    """The names of all datasets that it reads: `parent`, and those that its recipe joins."""
    ancestors: tuple[str, ...] = ()
    """`parents`, their parents, and so on."""
    offline: bool = False
    """Whether to use earlier downloads only, and make no network requests."""
    traits: Traits = field(default_factory=Traits)

    @property
    def schedule(self) -> Timing | None:
        return self.traits.schedule

    @property
    def verify(self) -> Timing | None:
        return self.traits.verify


@dataclass(frozen=True)
class Catalog:
    path: Path
    store: str
    datasets: dict[str, DatasetEntry]
    broken: dict[str, str]
    """The error message of each invalid entry, by name. The valid entries can still be used."""
    webhook: Webhook | None = None

    def select(self, names: Sequence[str] = ()) -> list[DatasetEntry]:
        """Return the named datasets, or all of them, with parents before their children."""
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

    def with_descendants(self, name: str) -> list[DatasetEntry]:
        """Return a dataset and all its descendants, with parents before their children."""
        found = {name: self.select([name])[0]}
        for dataset in self.datasets.values():
            if not found.keys().isdisjoint(dataset.parents):
                found[dataset.name] = dataset
        return list(found.values())


def load_catalog(given: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> Catalog:
    """Load a catalog's file, or its content as a dict, whose folder is the working one."""
    if isinstance(given, Mapping):
        root = Branch.of_dict(given)
    else:
        root = Branch(file := catalog_path(given), read_catalog_tree(file))
    path = root.file
    settings = root.validate(CatalogSettings, skip=["datasets", "webhook"])
    webhook = read_webhook(root.child("webhook"))
    store = resolve_location(settings.store, path.parent)
    entries = root.child("datasets")
    if not isinstance(entries.node, yaml.MappingNode) and entries.node and entries.node.value:
        raise entries.error("this should give each dataset's name, and its keys indented under it.")
    datasets: dict[str, DatasetEntry] = {}
    broken: dict[str, str] = {}
    by_folded_name: dict[str, str] = {}
    branches = {str(key): entry for key, entry in entries.children().items()}

    def load(name: str, path: tuple[str, ...] = ()) -> DatasetEntry:
        """Load a dataset after its parents, so that `datasets` ends up in build order.

        `path` leads to it: a dataset's name, then "from" or "joins", and so on.
        """
        entry = branches[name]

        def parent(ref: str, where: Branch, link: str) -> DatasetEntry:
            wanted = ref.partition("@")[0]
            if wanted not in branches:
                raise where.error(
                    f"there is no dataset '{wanted}'. {nearest_hint(wanted, branches)}"
                )
            if wanted in (*path, name)[::2]:
                raise where.error(
                    f"this makes a cycle: {' '.join((*path, name, link, wanted))}. "
                    "Remove one of these links."
                )
            return load(wanted, (*path, name, link))

        if name not in datasets:
            # Dagster's names cannot contain '-', and some file systems ignore case.
            similar = by_folded_name.setdefault(name.lower().replace("-", "_"), name)
            if similar != name:
                raise entry.error(f"this name is too much like '{similar}'. Rename one of them.")
            datasets[name] = _load_dataset(name, entry, store, settings.engine, parent)
        return datasets[name]

    for name in branches:
        try:
            load(name)
        except UsageError as error:
            broken[name] = str(error)
    for name in list(datasets):
        try:
            others = [
                str(key) for key in branches[name].children() if key not in Traits.model_fields
            ]
            traits = branches[name].validate(Traits, skip=others)
            datasets[name] = replace(datasets[name], traits=traits)
        except UsageError as error:
            broken[name] = str(error)
            del datasets[name]
    return Catalog(path, store, datasets, broken, webhook)


def _load_dataset(
    name: str,
    entry: Branch,
    store: str,
    engine: EngineSettings,
    load_parent: Callable[[str, Branch, str], DatasetEntry],
) -> DatasetEntry:
    try:
        checked_name(name)
    except ValueError as error:
        raise entry.error(f"'{name}' is not allowed: {error}.") from None
    base = entry.file.parent
    settings = entry.validate(DatasetSettings, skip=["params", *Traits.model_fields])
    try:
        recipe_class = find_recipe(settings.recipe, base)
    except UsageError as error:
        raise entry.child("recipe").error(str(error)) from None
    parent = None
    if settings.parent:
        if not recipe_class.derives:
            fix = " To read a release, its class sets `derives = True`." * (":" in settings.recipe)
            raise entry.child("from").error(f"the {settings.recipe} recipe needs a `source`.{fix}")
        parent = load_parent(settings.parent, entry.child("from"), "from")
    elif issubclass(recipe_class, SelectingRecipe):
        raise entry.error(f"the {settings.recipe} recipe needs `from`, which names a dataset.")
    engine, checks = settings.engine or engine, settings.checks
    if parent and "max_shrink" not in checks.model_fields_set:
        checks = checks.model_copy(update={"max_shrink": 1})  # the parent already passed this check
    try:
        recipe = recipe_class(entry.child("params").validate(recipe_class.Params), base)
        splits = tuple(_splits(settings, entry, parent, recipe_class.Split))
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # a user's faulty recipe must not break other datasets
        cause = describe_error(error, base)
        raise entry.child("recipe").error(f"{settings.recipe} raised {cause}.") from error
    try:
        recipe.check_splits(splits)
    except ValueError as error:
        raise entry.child("splits").error(f"{error}.") from None
    parents = [parent] if parent else []
    for key, ref in recipe.joins().items():
        where = reduce(Branch.child, key.split(".")[:2], entry.child("params"))
        parents.append(load_parent(ref, where, "joins"))
    return DatasetEntry(
        name=name,
        store=store,
        recipe_name=settings.recipe,
        recipe=recipe,
        revision=settings.revision,
        splits=splits,
        parent=parent.name if parent else None,
        parents=tuple(dict.fromkeys(each.name for each in parents)),
        ancestors=tuple(dict.fromkeys(n for each in parents for n in (each.name, *each.ancestors))),
        checks=checks,
        engine=engine.model_copy(update={"folder": resolve_location(engine.folder, base)}),
    )


def _splits(
    settings: DatasetSettings,
    entry: Branch,
    parent: DatasetEntry | None,
    model: type[SplitSettings],
) -> Iterator[SplitSource]:
    splits = list(settings.splits)
    if parent and "splits" not in settings.model_fields_set:
        splits = [each.split for each in parent.splits]
    for split in splits:
        own = entry.child("splits").child(split).validate(model)
        source = own.source or settings.source or ""
        if source and parent:
            raise entry.error("it has both `from` and a `source`. Keep one of them.")
        if not source and not parent:
            raise entry.error(f"the split '{split}' has no `source`.")
        source = source.replace("{split}", split)
        yield SplitSource(
            split, source, entry.file.parent, settings.storage_options, settings.parent, own
        )
