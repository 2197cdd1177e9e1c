"""Listing a source as a build would, while reading a bounded part of its content."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.inputs.walking import is_image, source_file
from shardyard_assets.progress import Progress
from shardyard_store.hashing import hash_json
from shardyard_store.releases.store import Store

MAX_BYTES = 1_200_000_000
"""How much is read of a split's tables or tars, or unpacked of an archive's other files."""
_MAX_IMAGE_BYTES = 50_000_000
_MAX_HASHED_BYTES = 100_000_000
_IMAGES_PER_FOLDER = 8
_SMALL_FILE = 512


class SplitTooLargeError(Exception):
    """The split cannot be listed within the limit."""


class SampledAccess(SourceAccess):
    """Access for `init`, through a store that is thrown away. It uses no network."""

    def __init__(self, scratch: Path, progress: Progress) -> None:
        stored = Store(scratch).dataset("sampled")
        super().__init__(stored, progress, may_fetch=True, network="none")
        self.cache = _UnhashedCache(stored, progress)
        self.sparse: set[str] = set()
        """The unpacked files that have their size, but not their content."""
        self.read_in_part: dict[str, tuple[int, int]] = {}
        """For each split, the number of files that were read, and the number that it has."""
        self._archives: dict[str, str] = {}

    def unpacking(self, archive: Path, folder: Path) -> Callable[[Path, int], bool]:
        """Return a function that says which of an archive's files to fill with their content."""
        self._archives[str(folder)] = str(archive)
        spent: Counter[bool] = Counter()
        images: Counter[Path] = Counter()

        def is_needed(path: Path, size: int) -> bool:
            image = is_image(path.name)
            images[path.parent] += image
            fits = spent[image] + size <= (_MAX_IMAGE_BYTES if image else MAX_BYTES)
            if size <= _SMALL_FILE or (
                fits and not (image and images[path.parent] > _IMAGES_PER_FOLDER)
            ):
                spent[image] += size
                return True
            self.sparse.add(str(path))
            return False

        return is_needed

    def require_content(self, *paths: Path) -> None:
        if not self.sparse.isdisjoint(map(str, paths)):
            raise SplitTooLargeError

    def first_files(self, split: str, paths: Sequence[Path], *, all_or_none: bool) -> list[Path]:
        """As many of a split's tables or tars as the limit allows."""
        totals = accumulate(source_file(path).size for path in paths)
        first = [
            path
            for path, total in zip(paths, totals, strict=True)
            if total <= MAX_BYTES and str(path) not in self.sparse
        ]
        if len(first) < len(paths):
            if all_or_none or not first:
                raise SplitTooLargeError
            self.read_in_part[split] = len(first), len(paths)
        return first

    def has_unpacked(self, archive: Path) -> bool:
        return str(archive) in self._archives.values()

    def shown(self, text: str) -> str:
        """Rewrite unpacked paths as paths in their archives."""
        for folder, archive in self._archives.items():
            text = text.replace(folder, archive)
        return text


class _UnhashedCache(SourceCache):
    """Identifies a large file by its path, size and times, since hashing would read all of it."""

    def hash_all(self, files: Iterable[SourceFile]) -> None:
        small = []  # these include the files beside an image, whose hash a build verifies
        for file in files:
            if file.size > _MAX_HASHED_BYTES:
                self.learn(file, hash_json([ascii(file.path), *file[1:]]))
            else:
                small.append(file)
        super().hash_all(small)
