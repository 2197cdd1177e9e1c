"""Samples in WebDataset tars, found through each tar's index."""

import zlib
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardyard_loaders.cache import CachedFile, Range
from shardyard_loaders.storage.base import Picture, Storage
from shardyard_loaders.storage.data_file import DataFile
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images.decoding import EncodedImage, Pixels
from shardyard_store.formats.npy import decode_npy, pixels_header
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, TarIndex, explain_no_image

_CHEAP_BYTES = 8192


class Tar(NamedTuple):
    number: int
    file: DataFile | CachedFile
    members: TarIndex
    checked: bool = False
    """Whether what is read from a local file is compared with the index's checksums."""


class TarSample:
    __slots__ = ("_checked", "_file", "_index", "_members", "key")

    def __init__(self, tar: Tar, row: int) -> None:
        _, self._file, index, self._checked = tar
        self._index, self._members, self.key = index, index.members(row), index.key(row)

    @property
    def shard(self) -> str:
        return self._file.path

    def names(self) -> Iterable[str]:
        return self._members

    def get(self, name: str) -> bytes | None:
        if (member := self._members.get(name)) is None:
            return None
        file, index = self._file, self._index
        offset, size = index.span(member)  # a call with `*` costs twice as much
        if not isinstance(file, DataFile):
            return file.read(member, offset, size, index.checksum(member))
        data = file.read(offset, size)
        if self._checked and zlib.crc32(data) != index.checksum(member):
            raise file.changed(f": '{self.key}.{name}' holds other bytes")
        return data

    def image(self, name: str | None, exif: bool) -> Picture:
        members = self._members
        if name is None:
            for name in IMAGE_SUFFIXES:
                if name in members:
                    break
            else:
                raise SampleError(f"it has {explain_no_image(members)}")
        elif name not in members:
            raise SampleError(f"its '{name}' is missing")
        if name.endswith("npy"):
            return _StoredPixels(self, name)
        return EncodedImage(self.get(name) or b"", exif=exif)

    def read_pixels(self, name: str, into: Pixels) -> bool:
        """An array of just that shape needs one system call, and no further copy."""
        file = self._file
        if self._checked or not isinstance(file, DataFile):
            return False  # its bytes must be compared with a checksum
        offset, size = self._index.span(self._members[name])
        expected = pixels_header(into.shape)
        header = bytearray(len(expected))
        fits = size == len(header) + into.size
        return fits and file.read_into(offset, (header, into)) == size and header == expected


class _StoredPixels:
    __slots__ = ("_name", "_sample")

    def __init__(self, sample: TarSample, name: str) -> None:
        self._sample, self._name = sample, name

    def decode(self, into: Pixels | None, at_least: tuple[int, int] | None) -> Pixels:
        sample, name = self._sample, self._name
        if into is not None and sample.read_pixels(name, into):
            return into
        pixels = decode_npy(sample.get(name) or b"")
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise SampleError(f"its '{name}' is {pixels.dtype} {pixels.shape}, not uint8 (H, W, 3)")
        return pixels.copy()


class TarStorage(Storage[Tar]):
    def sample(self, index: int) -> TarSample:
        # `_locate`, written out: its two calls are a measurable part of reading a raw image.
        number = bisect_right(self._starts, index) - 1
        tar = self._open_shards.get(number) or self._shard(number)
        return TarSample(tar, index - self._starts[number])

    def ranges(
        self, indices: Sequence[int], names: Collection[str | None] | None
    ) -> Iterator[Range]:
        self.open_all(indices)
        for number in indices:
            (_, file, index, _), row = self._locate(number)
            if isinstance(file, CachedFile):
                for member in _to_fetch(index, row, names):
                    yield Range(file, member, *index.span(member), index.checksum(member))

    def image_name(self) -> None:
        if self.lists_all_names and not any(name in IMAGE_SUFFIXES for name in self.names):
            raise UsageError(
                f"{self.description.title} has {explain_no_image(self.names)}. Name the member "
                "with columns={'image': SUFFIX}, or read any members with Samples."
            )

    @abstractmethod
    def _open(self, shard: int) -> Tar: ...


def _to_fetch(index: TarIndex, row: int, names: Collection[str | None] | None) -> Iterable[int]:
    """The wanted members. Small ones come too, as leaving one out would cut a request in two."""
    members = index.members(row)
    if names is None:
        return members.values()
    image = None in names and next((name for name in IMAGE_SUFFIXES if name in members), None)
    return [
        member
        for name, member in members.items()
        if name in names or name == image or index.span(member)[1] <= _CHEAP_BYTES
    ]


def usual_roles(suffixes: Iterable[str], *, multilabel: bool = False) -> dict[str, str]:
    """In most tars `npy` is an embedding, so it is the label only where the layout says so."""
    usual = {"label": "npy" if multilabel else "cls", "text": "txt"}
    return {role: suffix for role, suffix in usual.items() if suffix in suffixes}
