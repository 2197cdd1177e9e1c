"""A record of the cached files that a dataset's source uses, so that `gc` need not read sources."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.downloads import url_list
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_store.io.folder import Entry
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.documents import DamagedError, Document
from shardyard_store.releases.leases import DOWNLOADS, Lease
from shardyard_store.releases.store import StoredDataset


class InUse(Document):
    downloads: dict[str, str] = {}
    """The checksum that the source states for each download, by the download's identity."""
    unpacked: list[str] = []
    summaries: list[str] = []
    arrays: list[str] = []


def lease_for(dataset: DatasetEntry, stored: StoredDataset) -> Lease:
    """Return the lease for building a dataset. It also covers the workers, wherever they run."""
    scopes = [dataset.name, *dataset.ancestors]
    sources = [*(split.source for split in dataset.splits), *dataset.recipe.other_sources()]
    if any("://" in each or Path(each).suffix.lower() in url_list.SUFFIXES for each in sources):
        scopes.append(DOWNLOADS)
    return Lease(stored.folder, *scopes)


def record_use(
    stored: StoredDataset, access: SourceAccess, summary: Mapping[str, Any] | None
) -> None:
    """Record what a listing used. Without a `summary`, the previous one's files stay in use."""
    earlier, _ = read_use(stored)
    before = earlier or InUse()
    summaries, arrays = access.summaries.used | set(before.summaries), before.arrays
    if summary is not None:
        summaries = access.summaries.used
        arrays = sorted(ArrayFiles.of_releases(stored).files(summary).values())
    use = InUse(
        downloads=access.downloads.used,
        unpacked=sorted(access.unpacked.used),
        summaries=sorted(summaries),
        arrays=arrays,
    )
    if use != earlier:
        stored.work.write(_file_name(stored), use.to_bytes())


def read_use(stored: StoredDataset) -> tuple[InUse | None, float]:
    """Return the record and its modification time. Newer files may be an unfinished build's."""
    with suppress(DamagedError, FileNotFoundError):
        modified = stored.work.path(_file_name(stored)).stat().st_mtime
        if use := InUse.read(stored.work, _file_name(stored)):
            return use, modified
    return None, 0


def downloads_in_use(stored: StoredDataset) -> dict[str, str]:
    """Return the recorded downloads, and those of newer listings.

    A listing is saved before its files are fetched, so a killed fetch loses none of them.
    """
    use, since = read_use(stored)
    found = dict(use.downloads) if use else {}
    for entry in stored.work.walk(f"{stored.prefix}/sources/listings"):
        if entry.modified >= since:
            found |= _downloads_of_listing(stored, entry)
    return found


def _downloads_of_listing(stored: StoredDataset, entry: Entry) -> dict[str, str]:
    with suppress(ValueError, TypeError, LookupError):
        rows = json.loads(stored.work.read(entry.name) or b"")["files"]
        return {identity: checksum for _, _, identity, checksum, _ in rows}
    return {}


def _file_name(stored: StoredDataset) -> str:
    return f"{stored.prefix}/sources/in-use.json"
