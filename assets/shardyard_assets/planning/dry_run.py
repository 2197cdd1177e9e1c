"""Inspecting a dataset without building or downloading anything."""

from contextlib import suppress

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.planning.layout import lay_out
from shardyard_assets.planning.plan import Plan, make_plan
from shardyard_assets.progress import Progress
from shardyard_store.errors import StoreError
from shardyard_store.releases.store import Store


def dry_plan(dataset: DatasetEntry, progress: Progress) -> Plan:
    """Plan without building. This creates no store, and works on a read-only one."""
    stored = Store(dataset.store).dataset(dataset.name)
    access = SourceAccess(stored, progress, may_fetch=False)
    plan = make_plan(dataset, stored, access)
    if stored.built_ids():
        with suppress(StoreError):
            access.cache.save()
    return plan


def shard_ids(dataset: DatasetEntry) -> list[str]:
    """The ids of the shards that the source currently divides into. No sample is read."""
    access = SourceAccess(
        Store(dataset.store).dataset(dataset.name), Progress(), may_fetch=False, network="list"
    )
    return [part.id for part in lay_out(dataset, access).parts]
