"""Listing a remote source's files. Each listing is saved, so that an offline build can use it."""

from collections.abc import Callable
from pathlib import Path

from shardyard_assets.inputs.downloads.url_list import read_url_list
from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.remote_file import RemoteFile, RemoteListing
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_file, hash_json
from shardyard_store.releases.documents import Document
from shardyard_store.releases.store import StoredDataset


class _SavedListing(Document):
    is_folder: bool
    files: list[tuple[str, str, str, str, int | None]]


class Listings:
    def __init__(self, stored: StoredDataset, *, offline: bool, save: bool) -> None:
        self._stored = stored
        self._offline = offline
        self._save = save

    def of_url(self, source: SplitSource) -> RemoteListing:
        def list_remote() -> RemoteListing:
            # The HTTP client is slow to import, and most builds and all workers do not need it.
            from shardyard_assets.inputs.downloads.urls import list_url

            return list_url(source.source, source.storage_options)

        return self._listing(
            source, hash_json([source.source, source.storage_options.get("endpoint")]), list_remote
        )

    def of_url_list(self, source: SplitSource) -> RemoteListing:
        def list_remote() -> RemoteListing:
            from shardyard_assets.inputs.downloads.urls import list_urls

            return list_urls(read_url_list(Path(source.location)), source.storage_options)

        return self._listing(source, hash_file(source.location), list_remote)

    def _listing(
        self, source: SplitSource, identity: str, list_remote: Callable[[], RemoteListing]
    ) -> RemoteListing:
        folder = self._stored.work
        name = f"{self._stored.prefix}/sources/listings/{hash_json([source.split, identity])}.json"
        saved_bytes = folder.read(name)
        if self._offline:
            if saved_bytes is None:
                raise SourceError(
                    f"{source.location} has not been fetched. "
                    f"Run `shardyard fetch {self._stored.name}` where there is a network."
                )
            saved = _SavedListing.from_bytes(saved_bytes, folder.path(name))
            return RemoteListing([RemoteFile(*row) for row in saved.files], saved.is_folder)
        listing = list_remote()
        rows = [(f.name, f.shown, f.identity, f.checksum, f.size) for f in listing.files]
        data = _SavedListing(is_folder=listing.is_folder, files=rows).to_bytes()
        if self._save and data != saved_bytes:
            folder.write(name, data)
        return listing
