"""A recipe's access to its source during listing, whether it is on disk or at a URL."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from shardyard_assets.inputs.downloads import url_list
from shardyard_assets.inputs.downloads.cache import Downloads
from shardyard_assets.inputs.downloads.remote_listings import Listings
from shardyard_assets.inputs.listing import Input, Listing, ParentShard, SplitSource
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.remote_file import RemoteFile, RemoteListing
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.inputs.summary_cache import SummaryCache
from shardyard_assets.inputs.unpacking import PendingError, Unpacked
from shardyard_assets.inputs.walking import file_input, normalize_name, source_file, walk
from shardyard_assets.progress import Progress
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.releases.release import Release, open_release
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.store import StoredDataset
from shardyard_store.releases.tar_location import download_name

Network = Literal["use", "list", "none"]
"""How much to use the network. `list` lists a server's files, but probes none for changes."""


class SourceAccess:
    def __init__(
        self,
        stored: StoredDataset,
        progress: Progress,
        *,
        may_fetch: bool,
        network: Network = "use",
    ) -> None:
        """Without `may_fetch`, a source that must be downloaded or unpacked raises PendingError."""
        self.progress = progress
        self.cache = SourceCache(stored, progress)
        self.summaries = SummaryCache(stored, may_create=may_fetch)
        self.unpacked = Unpacked(stored, may_unpack=may_fetch)
        self.downloads = Downloads(stored.work, self.cache, progress, may_probe=network == "use")
        self._listings = Listings(stored, offline=network == "none", save=may_fetch)
        self.offline = network == "none"
        self.may_fetch = may_fetch
        self.may_download = may_fetch and network == "use"
        """Whether a recipe may download things itself, such as a model."""
        self.fetching = False
        """Whether this is `shardyard fetch`, which also downloads what workers would read."""
        self.stored = stored
        self._releases: dict[str, Release] = {}

    def paths(self, source: SplitSource) -> tuple[Path, list[Path]]:
        """The local files or folders that the source names, and the folder above them all.

        A source at a URL is downloaded whole first.
        """
        if (remote := self.remote(source)) is None:
            return match_local(source.source, source.base)
        folder = self.mirror(remote.files)
        if remote.is_folder:
            return folder.parent, [folder]
        return folder, [folder / file.name for file in remote.files]

    def files(self, source: SplitSource, suffixes: Collection[str]) -> Listing:
        """An input for each file, keyed by relative name. Folders are searched for `suffixes`.

        The input of a file at a URL has no `file` until its shard is built.
        """
        if remote := self.remote(source):
            inputs = [
                Input(normalize_name(f.name), normalize_name(f.name), remote=f)
                for f in remote.files
            ]
            if not remote.is_folder:
                return Listing(inputs)
            wanted = [each for each in inputs if each.key.lower().endswith(tuple(suffixes))]
            return Listing(
                wanted, sorted({each.key for each in inputs} - {each.key for each in wanted})
            )
        root, paths = match_local(source.source, source.base)
        if len(paths) == 1 and paths[0] == Path(source.location) and paths[0].is_dir():
            root = paths[0]
        names: list[str] = []
        others: list[str] = []
        for path in paths:
            if not path.is_dir():
                names.append(path.relative_to(root).as_posix())
                continue
            for name in walk(path).files:
                found = names if name.lower().endswith(tuple(suffixes)) else others
                found.append((path / name).relative_to(root).as_posix())
        inputs = [file_input(normalize_name(name), root, name, {}) for name in dict.fromkeys(names)]
        return Listing(inputs, list(map(normalize_name, others)))

    def release(self, ref: str) -> Release:
        """Open a parent or a joined dataset. A REF is resolved once, so all splits see the same."""
        if ref not in self._releases:
            name, pinned, _ = ref.partition("@")
            if not pinned and not StoredDataset(self.stored.folder, name).pointers.read().latest:
                raise PendingError(
                    f"It is made from '{name}', which has no release. Build that first."
                )
            try:
                self._releases[ref] = open_release(ref, self.stored.folder.address)
            except UsageError as error:
                raise UsageError(f"'{self.stored.name}' is made from {ref}, but {error}") from None
        return self._releases[ref]

    def parent_shards(self, source: SplitSource) -> Listing:
        """An input for each shard of the parent's split, whose samples `ShardJob.samples` reads.

        `facts` has the parent's `tables`, and the `recipe` that wrote its samples.
        """
        if not source.parent:
            raise UsageError(
                f"Its recipe reads a release. Name one in `from`, not {source.location}."
            )
        release = self.release(source.parent)
        if source.split not in (splits := release.manifest.splits):
            raise UsageError(
                f"'{self.stored.name}' is made from {release.ref}, which has no split "
                f"'{source.split}'. {nearest_hint(source.split, splits)} A view's split names the "
                "one that it divides in `from`."
            )
        view = release.manifest.view
        inputs = [
            Input(
                key=each.shard.id,
                source=each.shard.id,
                digest=each.shard.checksum,
                parent=ParentShard(**vars(each), position=index),
            )
            for index, each in enumerate(shards_of(release, source.split))
            if each.shard.samples or not view
        ]
        facts = {"recipe": release.manifest.base_recipe, "tables": release.manifest.tables}
        return Listing(inputs, facts=facts)

    def with_digests(self, inputs: Sequence[Input]) -> list[Input]:
        """Fill in the inputs' hashes that are known without reading or downloading anything."""
        filled = list(inputs)
        unknown = {n: x for n, x in enumerate(filled) if not x.digest and not x.problem}
        files = {n: each.file for n, each in unknown.items() if each.file}
        digests = dict(zip(files, self.cache.all_known(list(files.values())), strict=True))
        digests |= {n: self.downloads.digest(x.remote) for n, x in unknown.items() if x.remote}
        for n, digest in digests.items():
            if digest:
                filled[n] = filled[n]._replace(digest=digest)
        return filled

    def downloaded(self, inputs: Sequence[Input]) -> list[Input]:
        """Replace remote inputs with their downloads, after `downloads.fetch`.

        The result holds no URL or token.
        """
        local = []
        for each in inputs:
            if each.remote:
                digest, file = self.downloads.fetched(each.remote)
                each = each._replace(remote=None, digest=digest, file=file)
            local.append(each)
        return local

    def copy_for_readers(self, source: SplitSource, inputs: Sequence[Input]) -> None:
        """Copy downloads that a release reads in place into the store, if its readers need that.

        A local store holds its downloads already. Readers of a remote store read the source
        directly if it is in the same kind of object store. Any other source is copied.
        """
        folder = self.stored.folder
        scheme = f"{folder.location.partition('://')[0]}://"
        if folder.local("") or (source.source.startswith(scheme) and not source.storage_options):
            return
        for each in inputs:
            name, file = download_name(each.digest), each.file
            if (
                file
                and Path(file.path) == self.stored.work.path(name)
                and folder.size(name) != file.size
            ):
                folder.put(Path(file.path), name)

    def remote(self, source: SplitSource) -> RemoteListing | None:
        """List the files of a source at a URL, or of a file of URLs. None for any other source."""
        if "://" in source.source:
            return self._listings.of_url(source)
        path = Path(source.location)
        if path.suffix.lower() in url_list.SUFFIXES and path.is_file():
            file = source_file(path)
            if self.cache.parsed(file, lambda: url_list.is_url_list(path), "is a file of URLs", 1):
                return self._listings.of_url_list(source)
        return None

    def mirror(self, files: list[RemoteFile]) -> Path:
        """Return a folder of symlinks to the downloads, named as the files are in the source."""
        why = "Its source must be downloaded before it can be listed."
        if self.may_fetch:
            self.downloads.fetch(files)
            found = [self.downloads.fetched(file) for file in files]
        else:
            self.downloads.probe(files)
            found = []
            for file in files:
                self.downloads.raise_if_failed(file)
                digest = self.downloads.digest(file)
                if not (local := self.downloads.local(digest)):
                    raise PendingError(why)
                found.append((digest, local))

        def link(folder: Path) -> None:
            for file, (_, local) in zip(files, found, strict=True):
                path = folder / "source" / file.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(os.path.relpath(local.path, path.parent))

        names = {file.name: digest for file, (digest, _) in zip(files, found, strict=True)}
        folder = self.unpacked.folder(["downloads", names], link, why=why) / "source"
        for file, (digest, local) in zip(files, found, strict=True):
            if self.cache.known(local) == digest:
                self.cache.learn(local._replace(path=str(folder / file.name)), digest)
        return folder
