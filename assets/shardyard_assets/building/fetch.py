"""Downloading a dataset's sources, without building anything."""

from dataclasses import dataclass, replace

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.messages import listed
from shardyard_assets.planning.layout import lay_out, with_inputs
from shardyard_assets.planning.plan import remote_files
from shardyard_assets.progress import Progress
from shardyard_assets.releases.in_use import lease_for, record_use
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.releases.store import Store


@dataclass(frozen=True)
class FetchReport:
    files: int = 0
    bytes: int = 0
    failed: int = 0
    error: str = ""


def fetch_dataset(dataset: DatasetEntry, progress: Progress) -> FetchReport:
    try:
        store = Store(dataset.store)
        store.prepare_to_write()
        stored = store.dataset(dataset.name)
        with lease_for(dataset, stored):
            access = SourceAccess(stored, progress, may_fetch=True)
            access.fetching = True
            access.downloads.rehash(stored.damaged())
            for location in dataset.recipe.other_sources():
                access.paths(replace(dataset.splits[0], source=location, parent=None))
            parts = with_inputs(lay_out(dataset, access).parts, access.with_digests)
            record_use(stored, access, None)
            access.downloads.fetch(remote_files(parts))
            access.cache.save()
    except (SourceError, StoreError) as error:
        return FetchReport(failed=1, error=str(error))
    sizes = access.downloads.new_sizes
    causes = list(map(str, access.downloads.failures.values()))
    heading = f"{len(causes):,} of {sum(len(p.inputs) for p in parts):,} downloads failed."
    error_text = listed(heading, causes) if causes else ""
    return FetchReport(len(sizes), sum(sizes), len(causes), error_text)
