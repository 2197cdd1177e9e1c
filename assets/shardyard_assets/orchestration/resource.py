"""The resource that hands a release to a team's own asset."""

from dataclasses import dataclass

import dagster as dg

from shardyard_assets.catalog import load_catalog
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.io.locate import find_store
from shardyard_store.releases.release import open_release


@dataclass(frozen=True)
class PinnedRelease:
    """What a dataset class needs to open one version: `Images(it.ref, store=it.store)`."""

    ref: str
    store: str


class ShardyardResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Finds releases in `store`, or in the store of `catalog`. With neither, as a loader does."""

    catalog: str | None = None
    store: str | None = None

    def release(
        self, ref: str, context: dg.AssetExecutionContext | dg.OpExecutionContext | None = None
    ) -> PinnedRelease:
        """Pin `NAME`, `NAME@TAG` or `NAME@VERSION` to the version that it names at this moment.

        With `context`, the version is written to the run's log and to the asset's metadata.
        """
        try:
            if self.catalog and self.store:
                raise UsageError("ShardyardResource takes a `catalog` or a `store`, not both.")
            store = load_catalog(self.catalog).store if self.catalog else find_store(self.store)
            pinned = open_release(ref, store).ref
        except ShardyardError as error:
            raise dg.Failure(str(error)) from None
        if context:
            context.log.info(f"Reading {pinned}.")
        if isinstance(context, dg.AssetExecutionContext):
            for key in context.selected_asset_keys:
                context.add_asset_metadata({f"release of {ref}": pinned}, asset_key=key)
        return PinnedRelease(pinned, store)
