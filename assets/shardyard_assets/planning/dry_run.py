"""Inspecting a dataset without building or downloading anything."""

from contextlib import suppress
from dataclasses import replace

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.source_access import Network, SourceAccess
from shardyard_assets.planning.layout import lay_out
from shardyard_assets.planning.plan import Plan, make_plan
from shardyard_assets.progress import Progress
from shardyard_store.errors import StoreError
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.store import Store, StoredDataset


def dry_plan(dataset: DatasetEntry, progress: Progress, network: Network = "use") -> Plan:
    """Plan without building. This creates no store, and works on a read-only one."""
    stored = Store(dataset.store).dataset(dataset.name)
    access = SourceAccess(stored, progress, may_fetch=False, network=network)
    plan = make_plan(dataset, stored, access)
    new_arrays = _new_arrays(plan, stored) if plan.repairs else set()
    if stored.built_ids():
        with suppress(StoreError):
            access.cache.save()
    return replace(plan, repairs=[each for each in plan.repairs if each not in new_arrays])


def shard_ids(dataset: DatasetEntry) -> list[str]:
    """The ids of the shards that the source currently divides into. No sample is read."""
    access = SourceAccess(
        Store(dataset.store).dataset(dataset.name), Progress(), may_fetch=False, network="list"
    )
    return [part.id for part in lay_out(dataset, access).parts]


def _new_arrays(plan: Plan, stored: StoredDataset) -> set[str]:
    """The summary's arrays that the latest release lacks. Only a build writes them."""
    with suppress(StoreError):
        if plan.latest and (manifest := stored.manifest(plan.latest)):
            arrays = ArrayFiles.of_releases(stored)
            new = {*arrays.files(plan.summary).values()} - {*arrays.files(manifest.tables).values()}
            return set(map(stored.folder.where, new))
    return set()
