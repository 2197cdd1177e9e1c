"""Samples in WebDataset tars, and the loader's two ways to fetch their bytes."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from shardyard_loaders.cache import CachedFile, Range
from shardyard_loaders.storage.base import Storage
from shardyard_loaders.storage.data_file import DataFile
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.formats.tar.index import TarIndex, explain_no_image
from shardyard_store.formats.tar.members import find_image
from shardyard_store.formats.tar.reader import TarReader, TarSample

_SMALL_MEMBER_BYTES = 8192


class LocalTar(TarReader):
    """A tar on a local or network file system."""

    def __init__(self, file: DataFile, index: TarIndex, *, verify: bool = False) -> None:
        super().__init__(file.path, index, verify=verify)
        self._file = file

    def fetch(self, member: int, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)

    def fetch_into(self, offset: int, buffers: Sequence[Any]) -> int:
        return self._file.read_into(offset, buffers)

    def changed(self, detail: str) -> ShardyardError:
        return self._file.changed(f": {detail}")


class CachedTar(TarReader):
    """A remote tar, read through the node's cache.

    The cache verifies the checksums itself, because it retries a reply that does not match.
    """

    def __init__(self, file: CachedFile, index: TarIndex) -> None:
        super().__init__(file.path, index)
        self._file = file

    def fetch(self, member: int, offset: int, size: int) -> bytes:
        return self._file.read(member, offset, size, self.index.checksum(member))

    def ranges(self, row: int, names: Collection[str | None] | None) -> Iterator[Range]:
        """Yield the byte ranges to prefetch for a sample; see `Storage.ranges` for `names`."""
        index = self.index
        for member in _members_to_prefetch(index, row, names):
            yield Range(self._file, member, *index.span(member), index.checksum(member))


class TarStorage(Storage[TarReader]):
    """A storage whose shards are indexed tars."""

    def sample(self, index: int) -> TarSample:
        # This inlines `_locate`, whose two calls are a measurable part of reading a raw image.
        number = bisect_right(self._starts, index) - 1
        tar = self._open_shards.get(number) or self._shard(number)
        return TarSample(tar, index - self._starts[number])

    def ranges(
        self, indices: Sequence[int], names: Collection[str | None] | None
    ) -> Iterator[Range]:
        self.open_all(indices)
        for index in indices:
            tar, row = self._locate(index)
            if isinstance(tar, CachedTar):
                yield from tar.ranges(row, names)

    def image_name(self) -> None:
        if self.lists_all_names and not find_image(self.names):
            raise UsageError(
                f"{self.description.title} has {explain_no_image(self.names)}. Name the member "
                "with columns={'image': SUFFIX}, or read any members with Samples."
            )

    @abstractmethod
    def _open(self, shard: int) -> TarReader: ...


def _members_to_prefetch(
    index: TarIndex, row: int, names: Collection[str | None] | None
) -> Iterable[int]:
    """Return the requested members, plus small ones: skipping those would split a request."""
    members = index.members(row)
    if names is None:
        return members.values()
    image = None in names and find_image(members)
    return [
        member
        for name, member in members.items()
        if name in names or name == image or index.span(member)[1] <= _SMALL_MEMBER_BYTES
    ]
