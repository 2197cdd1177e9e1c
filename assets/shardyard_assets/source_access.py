"""How a recipe reaches its source while it lists it."""

from collections.abc import Collection
from pathlib import Path

from shardyard_assets.files import file_input, portable, walk
from shardyard_assets.inputs import Listing, SplitSource
from shardyard_assets.patterns import match_local
from shardyard_assets.progress import Progress
from shardyard_assets.source_cache import SourceCache
from shardyard_assets.unpacking import Unpacked
from shardyard_store.store import StoredDataset


class SourceAccess:
    def __init__(self, stored: StoredDataset, progress: Progress, *, may_fetch: bool) -> None:
        """Without `may_fetch`, a source that must be downloaded or unpacked raises PendingError."""
        self.progress = progress
        self.cache = SourceCache(stored, progress)
        self.unpacked = Unpacked(stored, may_unpack=may_fetch)

    def paths(self, source: SplitSource) -> tuple[Path, list[Path]]:
        """The local files or folders that the source names, and the folder above them all."""
        return match_local(source.source, source.base)

    def files(self, source: SplitSource, suffixes: Collection[str]) -> Listing:
        """An input for each file, keyed by relative name. Folders are searched for `suffixes`."""
        root, paths = self.paths(source)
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
        inputs = [file_input(portable(name), root, name, {}) for name in dict.fromkeys(names)]
        return Listing(inputs, list(map(portable, others)))
