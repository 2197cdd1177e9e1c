"""Define a dataset's three assets (`raw`, `shards` and `release`) and their checks."""

import warnings
from collections.abc import Iterator

import dagster as dg

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.catalog.schema import check_label
from shardyard_assets.checks.release_checks import RELEASE_CHECKS
from shardyard_assets.orchestration import steps
from shardyard_assets.orchestration.cleanup import RESOURCES, closed_with_run
from shardyard_assets.orchestration.names import RAW_CHECKS, SHARD_CHECKS
from shardyard_assets.orchestration.specs import DatasetSpecs
from shardyard_store.hashing import hash_json

# Starting a run takes seconds, and a partition within a run only hundredths of a second. The engine
# builds a run's partitions in parallel.
_PARTITIONS_PER_RUN = 1000


def dataset_assets(
    dataset: DatasetEntry, specs: DatasetSpecs, load: steps.LoadEntry
) -> list[dg.AssetsDefinition]:
    names, partitions = specs.names, specs.built[0].partitions_def
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        partition_checks = [
            dg.AssetCheckSpec(name, asset=asset, description=text, partitions_def=partitions)
            for asset, checks in ((names.raw, RAW_CHECKS), (names.shards, SHARD_CHECKS))
            for name, text in checks.items()
        ]

    custom_checks = {check_label(each): f"`{each}` passes." for each in dataset.checks.custom}

    # `raw` and `shards` share a step, since the worker that builds a shard also hashes its inputs.
    @dg.multi_asset(
        name=names.step("shards"),
        specs=specs.built,
        pool=dataset.traits.pool,
        check_specs=partition_checks,
        can_subset=True,
        required_resource_keys=set(RESOURCES),
        backfill_policy=dg.BackfillPolicy.multi_run(_PARTITIONS_PER_RUN),
    )
    def shards(context: dg.AssetExecutionContext) -> Iterator[object]:
        yield from closed_with_run(context, steps.materialise_shards(context, names, load))

    @dg.multi_asset(
        name=names.step("release"),
        specs=[specs.release],
        pool=dataset.traits.pool,
        check_specs=[
            dg.AssetCheckSpec(name, asset=names.release, description=text)
            for name, text in (RELEASE_CHECKS | custom_checks).items()
        ],
        can_subset=True,
        required_resource_keys=set(RESOURCES),
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def release(context: dg.AssetExecutionContext) -> Iterator[object]:
        yield from closed_with_run(context, steps.materialise_release(context, names, load))

    return list(dg.with_resources([shards, release], RESOURCES))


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
