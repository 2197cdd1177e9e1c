"""Make the asset specs of a catalog's datasets, with a team's key prefix and changes applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import dagster as dg

from shardyard_assets.catalog import Catalog, DatasetEntry
from shardyard_assets.catalog.traits import Freshness
from shardyard_assets.orchestration.markdown import as_markdown
from shardyard_assets.orchestration.names import Names, code_version
from shardyard_store.errors import UsageError
from shardyard_store.releases.store import NAME_PATTERN

SpecHook = Callable[[dg.AssetSpec], dg.AssetSpec]

# The kinds for which Dagster's UI has an icon.
_STORE_KINDS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}


@dataclass(frozen=True)
class DatasetSpecs:
    names: Names
    built: Sequence[dg.AssetSpec]
    """`raw` and `shards`. A dataset whose entry is invalid has neither."""
    release: dg.AssetSpec


def catalog_specs(
    catalog: Catalog, prefix: tuple[str, ...] = (), hook: SpecHook | None = None
) -> dict[str, DatasetSpecs]:
    """The specs of every dataset, by name. If `hook` changes a key, its dependents follow."""
    defaults = {
        name: _default_specs(dataset, Names(name, prefix))
        for name, dataset in catalog.datasets.items()
    } | {
        name: [_broken_spec(Names(name, prefix), problem)]
        for name, problem in catalog.broken.items()
        if NAME_PATTERN.fullmatch(name)
    }
    changed = {
        spec.key: _changed(spec, hook) if hook else spec
        for specs in defaults.values()
        for spec in specs
    }
    renamed = {key: spec.key for key, spec in changed.items() if spec.key != key}
    owners: dict[dg.AssetKey, dg.AssetKey] = {}
    for key, spec in changed.items():
        if (first := owners.setdefault(spec.key, key)) != key:
            raise UsageError(
                f"{first.to_user_string()} and {key.to_user_string()} were both given the key "
                f"{spec.key.to_user_string()}. Each asset needs a key of its own."
            )

    def linked(spec: dg.AssetSpec) -> dg.AssetSpec:
        deps = [
            dg.AssetDep(renamed[dep.asset_key], partition_mapping=dep.partition_mapping)
            if dep.asset_key in renamed
            else dep
            for dep in spec.deps
        ]
        return spec.replace_attributes(deps=deps)

    found = {}
    for name, specs in defaults.items():
        *built, release = (linked(changed[spec.key]) for spec in specs)
        found[name] = DatasetSpecs(replace(Names(name, prefix), renamed=renamed), built, release)
    return found


def _default_specs(dataset: DatasetEntry, names: Names) -> list[dg.AssetSpec]:
    traits, version = dataset.traits, code_version(dataset)
    partitions = dg.DynamicPartitionsDefinition(name=names.partitions)
    recipe = "python" if ":" in dataset.recipe_name else dataset.recipe_name
    cluster = {dataset.engine.kind} & {"slurm", "dask"}
    bucket = {_STORE_KINDS.get(dataset.store.partition("://")[0])} - {None}
    raw = dg.AssetSpec(
        names.raw,
        description="The source's files for each shard, with their checksums.",
        deps=[names.of(parent).release for parent in dataset.parents],
        partitions_def=partitions,
        kinds={"file"},
    )
    shards = dg.AssetSpec(
        names.shards,
        description=f"Checked shards, made by the `{dataset.recipe_name}` recipe.",
        deps=[names.raw],
        partitions_def=partitions,
        code_version=version,
        kinds={recipe, *cluster},
    )
    release = dg.AssetSpec(
        names.release,
        description=traits.description or f"The version that loaders get for `{dataset.name}`.",
        deps=[names.shards],
        code_version=version,
        freshness_policy=_freshness_policy(traits.freshness) if traits.freshness else None,
        kinds={recipe, *map(str, bucket)},
    )
    return [
        _labelled(spec, names).replace_attributes(
            owners=list(dict.fromkeys(traits.owners)), tags=traits.tags, skippable=True
        )
        for spec in (raw, shards, release)
    ]


def _broken_spec(names: Names, problem: str) -> dg.AssetSpec:
    return _labelled(dg.AssetSpec(names.release, description=as_markdown(problem)), names)


def _labelled(spec: dg.AssetSpec, names: Names) -> dg.AssetSpec:
    """Put the spec in its dataset's group, and say what it is, for hooks and the resource."""
    labels = {"shardyard/dataset": names.dataset, "shardyard/asset": spec.key.path[-1]}
    return spec.replace_attributes(group_name=names.group).merge_attributes(metadata=labels)


def _freshness_policy(freshness: Freshness) -> dg.FreshnessPolicy:
    warn = timedelta(seconds=freshness.warn) if freshness.warn else None
    return dg.FreshnessPolicy.time_window(timedelta(seconds=freshness.fail), warn)


def _changed(spec: dg.AssetSpec, hook: SpecHook) -> dg.AssetSpec:
    """Apply `hook`, and refuse a change after which Dagster would misreport builds."""
    new, key = hook(spec), spec.key.to_user_string()
    if not isinstance(new, dg.AssetSpec):
        raise UsageError(f"The new spec of {key} should be an AssetSpec, but it is {new!r}.")
    for attribute in ("partitions_def", "code_version", "skippable"):
        if getattr(new, attribute) != getattr(spec, attribute):
            raise UsageError(f"The `{attribute}` of {key} cannot be changed: Shardyard sets it.")
    kept = {dep.asset_key for dep in new.deps}
    return new.merge_attributes(deps=[dep for dep in spec.deps if dep.asset_key not in kept])
