"""Reading samples from an indexed tar, wherever its bytes are.

A subclass of `TarReader` only says how to fetch a range of bytes. Finding a member, verifying its
checksum and choosing the image are the same for the loader, the recipes and the previews.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from shardyard_store.errors import SampleError, ShardyardError, SourceError
from shardyard_store.formats.images.any_format import DecodeOptions
from shardyard_store.formats.images.decoding import EncodedImage, Pixels
from shardyard_store.formats.npy import pixels_header
from shardyard_store.formats.tar.index import TarIndex, explain_no_image
from shardyard_store.formats.tar.members import decode_raw_pixels, find_image


class TarReader(ABC):
    """Random access to the samples of one tar.

    Args:
        path: The tar's path or URL, for messages.
        verify: Compare each member that is read with its checksum, if the index has checksums.
    """

    def __init__(self, path: str, index: TarIndex, *, verify: bool = False) -> None:
        self.path = path
        self.index = index
        self.verify = verify and index.has_checksums

    def sample(self, row: int) -> "TarSample":
        return TarSample(self, row)

    @abstractmethod
    def fetch(self, member: int, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes at `offset`, where member number `member` starts."""

    def fetch_into(self, offset: int, buffers: Sequence[Any]) -> int:
        """Optional: fill `buffers` in turn without a copy, and return the number of bytes read."""
        return 0

    def changed(self, detail: str) -> ShardyardError:
        """Return the error for a member that does not match its checksum."""
        return SourceError(
            f"{self.path} has changed since this release was built: {detail}. "
            "Put it back, or run `shardyard build`."
        )


class TarSample:
    """One sample of a tar. A member is fetched only when it is asked for."""

    __slots__ = ("_members", "_tar", "key")

    def __init__(self, tar: TarReader, row: int) -> None:
        index = tar.index
        self._tar, self._members, self.key = tar, index.members(row), index.key(row)

    @property
    def shard(self) -> str:
        """The path or URL of the sample's tar."""
        return self._tar.path

    @property
    def decode_options(self) -> DecodeOptions:
        return self._tar.index.decode_options

    def names(self) -> Collection[str]:
        """Return the suffixes of the sample's members."""
        return self._members

    def size(self, name: str) -> int:
        """Return the size of a member in bytes, without reading it."""
        return self._tar.index.span(self._members[name])[1]

    def checksum(self, name: str) -> int | None:
        """Return a member's CRC-32, if the index has checksums."""
        return self._tar.index.checksum(self._members[name])

    def get(self, name: str) -> bytes | None:
        """Return the content of the member with the suffix `name`, or None if there is none."""
        if (member := self._members.get(name)) is None:
            return None
        tar = self._tar
        offset, size = tar.index.span(member)  # a call with `*` costs twice as much
        data = tar.fetch(member, offset, size)
        if tar.verify and zlib.crc32(data) != tar.index.checksum(member):
            raise tar.changed(f"'{self.key}.{name}' holds other bytes")
        return data

    def head(self, name: str, limit: int) -> bytes:
        """Return at most `limit` bytes of a member. A partial member cannot be verified."""
        member = self._members[name]
        offset, size = self._tar.index.span(member)
        return self._tar.fetch(member, offset, limit) if size > limit else self.get(name) or b""

    def image_name(self) -> str:
        """Return the suffix of the sample's image. Raises SampleError if it has none."""
        if (name := find_image(self._members)) is None:
            raise SampleError(f"it has {explain_no_image(self._members)}")
        return name

    def image(self, name: str | None = None, exif: bool = True) -> "EncodedImage | RawImage":
        """Return the sample's image, or the member `name` as an image, ready to be decoded."""
        if name is None:
            name = find_image(self._members) or self.image_name()  # the second call raises
        elif name not in self._members:
            raise SampleError(f"its '{name}' is missing")
        if name.endswith("npy"):
            return RawImage(self, name)
        return EncodedImage(
            self.get(name) or b"", exif=exif, options=self._tar.index.decode_options
        )


class RawImage:
    """An image that is stored as a NumPy array, with the `decode` method of `EncodedImage`."""

    __slots__ = ("_name", "_sample")

    def __init__(self, sample: TarSample, name: str) -> None:
        self._sample, self._name = sample, name

    def decode(self, into: Pixels | None = None, at_least: tuple[int, int] | None = None) -> Pixels:
        """Return the pixels. If `into` has their shape, they may be read straight into it."""
        sample, name = self._sample, self._name
        tar = sample._tar
        if into is not None and not tar.verify:
            offset, size = tar.index.span(sample._members[name])
            expected = pixels_header(into.shape)
            header = bytearray(len(expected))
            fits = size == len(header) + into.size
            if fits and tar.fetch_into(offset, (header, into)) == size and header == expected:
                return into
        return self.read_only().copy()

    def read_only(self) -> Pixels:
        """Return the pixels as a view of the member's bytes."""
        return decode_raw_pixels(self._sample.get(self._name) or b"", f"'{self._name}'")
