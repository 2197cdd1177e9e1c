"""Define a dataset's assets (`source`, `raw`, `shards` and `release`) and their checks."""

import warnings
from collections.abc import Callable, Iterator

import dagster as dg

from shardyard_assets.building.build import BuildReport
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.catalog.schema import check_label
from shardyard_assets.checks.release_checks import RELEASE_CHECKS
from shardyard_assets.orchestration import steps
from shardyard_assets.orchestration.cleanup import RESOURCES, closed_with_run
from shardyard_assets.orchestration.names import PARTITION_CHECKS, RAW_CHECKS, SHARD_CHECKS
from shardyard_assets.orchestration.partitions import MAX_PARTITIONS
from shardyard_assets.orchestration.specs import DatasetSpecs
from shardyard_assets.progress import Progress
from shardyard_store.hashing import hash_json


def dataset_assets(
    dataset: DatasetEntry, specs: DatasetSpecs, load: steps.LoadEntry
) -> list[dg.AssetsDefinition]:
    source = dg.AssetsDefinition(specs=list(filter(None, [specs.source])))
    return [source, _shards_asset(dataset, specs, load), release_asset(dataset, specs, load)]


def _shards_asset(
    dataset: DatasetEntry, specs: DatasetSpecs, load: steps.LoadEntry
) -> dg.AssetsDefinition:
    """Define `raw` and `shards` as one step: the worker that builds a shard hashes its inputs."""
    names, partitions = specs.names, specs.built[0].partitions_def
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        checks = [
            dg.AssetCheckSpec(
                name,
                asset=asset,
                description=text,
                blocking=True,
                partitions_def=partitions if name in PARTITION_CHECKS else None,
            )
            for asset, described in ((names.raw, RAW_CHECKS), (names.shards, SHARD_CHECKS))
            for name, text in described.items()
        ]

    @dg.multi_asset(
        name=names.step("shards"),
        specs=specs.built,
        pool=dataset.traits.pool,
        check_specs=checks,
        can_subset=True,
        required_resource_keys=set(RESOURCES),
        # Each run lists the source. The engine builds a run's partitions in parallel.
        backfill_policy=dg.BackfillPolicy.multi_run(MAX_PARTITIONS),
    )
    def shards(context: dg.AssetExecutionContext) -> Iterator[object]:
        yield from closed_with_run(context, steps.materialise_shards(context, specs, load))

    return dg.with_resources([shards], RESOURCES)[0]


def release_asset(
    dataset: DatasetEntry,
    specs: DatasetSpecs,
    load: steps.LoadEntry,
    progress: Progress | None = None,
    on_report: Callable[[BuildReport], object] = lambda report: None,
) -> dg.AssetsDefinition:
    """The step of every build, whether a click, a job, an automation or a command starts it."""
    names = specs.names
    custom_checks = {check_label(each): f"`{each}` passes." for each in dataset.checks.custom}

    @dg.multi_asset(
        name=names.step("build"),
        specs=[specs.release],
        pool=dataset.traits.pool,
        check_specs=[
            dg.AssetCheckSpec(name, asset=names.release, description=text, blocking=True)
            for name, text in (RELEASE_CHECKS | custom_checks).items()
        ],
        can_subset=True,
        required_resource_keys=set(RESOURCES),
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def release(context: dg.AssetExecutionContext) -> Iterator[object]:
        events = steps.materialise_release(context, specs, load, progress, on_report)
        yield from closed_with_run(context, events)

    return dg.with_resources([release], RESOURCES)[0]


def broken_asset(specs: DatasetSpecs, problem: str) -> dg.AssetsDefinition:
    """A placeholder for a dataset whose catalog entry is invalid, which shows the error."""
    names = specs.names

    # The hash keeps step names unique: the error may be that `a-b` and `a_b` have the same name.
    @dg.multi_asset(
        name=names.step(f"broken_{hash_json(names.dataset)[:8]}"),
        specs=[specs.release],
    )
    def broken() -> None:
        raise dg.Failure(f"{problem} Then reload the definitions.")

    return broken
