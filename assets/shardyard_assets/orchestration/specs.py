"""Make the asset specs of a catalog's datasets, with a team's key prefix and changes applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import dagster as dg

from shardyard_assets.catalog import Catalog, DatasetEntry
from shardyard_assets.catalog.traits import Freshness
from shardyard_assets.orchestration.automation import follow_inputs
from shardyard_assets.orchestration.markdown import as_markdown
from shardyard_assets.orchestration.names import Names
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
    source: dg.AssetSpec | None = None
    """The source's spec. Only the sensor gives it a new version, which makes `release` unsynced."""

    @classmethod
    def of(cls, names: Names, specs: Sequence[dg.AssetSpec]) -> "DatasetSpecs":
        *others, release = specs
        # The default condition names assets by their keys, which a hook may have changed since.
        if names.renamed and release.automation_condition == follow_inputs(
            replace(names, renamed={})
        ):
            release = release.replace_attributes(automation_condition=follow_inputs(names))
        return cls(names, others[1:], release, next(iter(others), None))


def default_specs(dataset: DatasetEntry) -> DatasetSpecs:
    names = Names(dataset.name)
    return DatasetSpecs.of(names, _default_specs(dataset, names))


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

    return {
        name: DatasetSpecs.of(
            Names(name, prefix, renamed), [linked(changed[spec.key]) for spec in specs]
        )
        for name, specs in defaults.items()
    }


def _default_specs(dataset: DatasetEntry, names: Names) -> list[dg.AssetSpec]:
    traits, parents = dataset.traits, [names.of(parent).release for parent in dataset.parents]
    partitions = dg.DynamicPartitionsDefinition(name=names.partitions)
    recipe = "python" if ":" in dataset.recipe_name else dataset.recipe_name
    cluster = {dataset.engine.kind} & {"slurm", "dask"}
    bucket = {_STORE_KINDS.get(dataset.store.partition("://")[0])} - {None}
    source = dg.AssetSpec(
        names.source,
        description="The files and settings that it is made from. Each event is a change in them.",
    )
    raw = dg.AssetSpec(
        names.raw,
        description="The source's files for each shard, as they were last seen.",
        deps=parents or [names.source],
        partitions_def=partitions,
        kinds={"file"},
    )
    shards = dg.AssetSpec(
        names.shards,
        description=f"Checked shards, made by the `{dataset.recipe_name}` recipe.",
        deps=[names.raw],
        partitions_def=partitions,
        kinds={recipe, *cluster},
    )
    release = dg.AssetSpec(
        names.release,
        description=traits.description or f"The version that loaders get for `{dataset.name}`.",
        # Dagster calls an asset unsynced only for its direct inputs, and ignores many partitions.
        deps=[names.shards, names.source, *parents],
        automation_condition=follow_inputs(names) if traits.auto else None,
        freshness_policy=_freshness_policy(traits.freshness) if traits.freshness else None,
        kinds={recipe, *map(str, bucket)},
    )
    return [
        _labelled(spec, names).replace_attributes(
            owners=list(dict.fromkeys(traits.owners)), tags=traits.tags, skippable=True
        )
        for spec in (source, raw, shards, release)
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
