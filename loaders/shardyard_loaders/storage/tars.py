"""Samples in WebDataset tars, found through each tar's index."""

import zlib
from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardyard_loaders.storage.base import Storage
from shardyard_loaders.storage.files import DataFile
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images import Pixels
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

    def image(self, name: str | None, *, into: Pixels | None) -> bytes | Pixels:
        members = self._members
        if name is None:
            for name in IMAGE_SUFFIXES:
                if name in members:
                    break
            else:
                raise SampleError(f"it has {explain_no_image(members)}")
        stored_pixels = name.endswith("npy")
        if stored_pixels and into is not None and self._read_pixels(members.get(name), into):
            return into
        if (data := self.get(name)) is None:
            raise SampleError(f"the member '{name}' is missing")
        if not stored_pixels:
            return data
        pixels = decode_npy(data)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise SampleError(f"'{name}' is {pixels.dtype} {pixels.shape}, not uint8 (H, W, 3)")
        return pixels.copy()

    def _read_pixels(self, member: int | None, into: Pixels) -> bool:
        """Read an array of just that shape with one system call, and no further copy."""
        if member is None:
            return False
        offset, size = self._index.span(member)
        expected = pixels_header(into.shape)
        if size != len(expected) + into.size:
            return False
        header = bytearray(len(expected))
        if self._file.read_into(offset, (header, into)) != size or header != expected:
            return False
        checksum = self._index.checksum(member)
        return checksum is None or checksum == zlib.crc32(into.data, zlib.crc32(header))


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
