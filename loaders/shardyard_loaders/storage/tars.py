"""Samples in WebDataset tars, found through each tar's index."""

import zlib
from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardyard_loaders.storage.base import Picture, Storage
from shardyard_loaders.storage.files import DataFile
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images import EncodedImage, Pixels
from shardyard_store.formats.npy import decode_npy, pixels_header
from shardyard_store.formats.tar_index import IMAGE_SUFFIXES, TarIndex, explain_no_image


class Tar(NamedTuple):
    number: int
    file: DataFile
    members: TarIndex


class TarSample:
    __slots__ = ("_file", "_index", "_members", "key")

    def __init__(self, tar: Tar, row: int) -> None:
        _, self._file, self._index = tar
        self._members = self._index.members(row)
        self.key = self._index.key(row)

    @property
    def shard(self) -> str:
        return self._file.path

    def names(self) -> Iterable[str]:
        return self._members

    def get(self, name: str) -> bytes | None:
        if (member := self._members.get(name)) is None:
            return None
        data = self._file.read(*self._index.span(member))
        checksum = self._index.checksum(member)
        if checksum is not None and zlib.crc32(data) != checksum:
            raise self._file.changed(f": '{self.key}.{name}' holds other bytes")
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
            member = members[name]
            checked = self._index.checksum(member) is not None
            return _StoredPixels(self, name, self._file, *self._index.span(member), checked)
        return EncodedImage(self.get(name) or b"", exif=exif)


class _StoredPixels(NamedTuple):
    sample: TarSample
    name: str
    file: DataFile
    offset: int
    size: int
    checked: bool
    """Whether its bytes must be compared with a checksum."""

    def decode(self, into: Pixels | None, at_least: tuple[int, int] | None) -> Pixels:
        sample, name, file, offset, size, checked = self
        if into is not None and not checked:
            # An array of just that shape needs one system call, and no further copy.
            expected = pixels_header(into.shape)
            header = bytearray(len(expected))
            fits = size == len(header) + into.size
            if fits and file.read_into(offset, (header, into)) == size and header == expected:
                return into
        pixels = decode_npy(sample.get(name) or b"")
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise SampleError(f"its '{name}' is {pixels.dtype} {pixels.shape}, not uint8 (H, W, 3)")
        return pixels.copy()


class TarStorage(Storage[Tar]):
    def sample(self, index: int) -> TarSample:
        return TarSample(*self._locate(index))

    def image_name(self) -> None:
        if self.lists_all_names and not any(name in IMAGE_SUFFIXES for name in self.names):
            raise UsageError(
                f"{self.description.title} has {explain_no_image(self.names)}. Name the member "
                "with columns={'image': SUFFIX}, or read any members with Samples."
            )

    @abstractmethod
    def _open(self, shard: int) -> Tar: ...


def usual_roles(suffixes: Iterable[str], *, multilabel: bool = False) -> dict[str, str]:
    """In most tars `npy` is an embedding, so it is the label only where the layout says so."""
    usual = {"label": "npy" if multilabel else "cls", "text": "txt"}
    return {role: suffix for role, suffix in usual.items() if suffix in suffixes}
