"""Which files a remote source has: asked of its server, or offline, as the last fetch found."""

from collections.abc import Callable
from pathlib import Path

from shardyard_assets.inputs.downloads.url_list import read_url_list
from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.remote_file import RemoteFile, RemoteListing
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_file, hash_json
from shardyard_store.releases.documents import Document
from shardyard_store.releases.store import StoredDataset


class _Remembered(Document):
    is_folder: bool
    files: list[tuple[str, str, str, str, int | None]]


class Listings:
    def __init__(self, stored: StoredDataset, *, offline: bool, remember: bool) -> None:
        self._stored = stored
        self._offline = offline
        self._remember = remember

    def of_url(self, source: SplitSource) -> RemoteListing:
        def ask() -> RemoteListing:
            # The HTTP client is slow to import, and most builds and all workers do without it.
            from shardyard_assets.inputs.downloads.urls import list_url

            return list_url(source.source, source.storage_options)

        return self._listing(
            source, hash_json([source.source, source.storage_options.get("endpoint")]), ask
        )

    def of_url_list(self, source: SplitSource) -> RemoteListing:
        def ask() -> RemoteListing:
            from shardyard_assets.inputs.downloads.urls import list_urls

            return list_urls(read_url_list(Path(source.location)), source.storage_options)

        return self._listing(source, hash_file(source.location), ask)

    def _listing(
        self, source: SplitSource, identity: str, ask: Callable[[], RemoteListing]
    ) -> RemoteListing:
        folder = self._stored.work
        name = f"{self._stored.prefix}/sources/listings/{hash_json([source.split, identity])}.json"
        earlier = folder.read(name)
        if self._offline:
            if earlier is None:
                raise SourceError(
                    f"{source.location} has not been fetched. "
                    f"Run `shardyard fetch {self._stored.name}` where there is a network."
                )
            remembered = _Remembered.from_bytes(earlier, folder.path(name))
            return RemoteListing(
                [RemoteFile(*row) for row in remembered.files], remembered.is_folder
            )
        listing = ask()
        rows = [(f.name, f.shown, f.identity, f.checksum, f.size) for f in listing.files]
        data = _Remembered(is_folder=listing.is_folder, files=rows).to_bytes()
        if self._remember and data != earlier:
            folder.write(name, data)
        return listing
