"""A few samples of a release's tars, each for the price of its own bytes."""

import io
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardyard_assets.previews.ranges import read_exactly
from shardyard_assets.previews.sampler import BUDGET, SamplePosition, Sampler, spread
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.images.decoding import EncodedImage
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, INDEX_FILE
from shardyard_store.releases.tar_location import TarLocation, find_tar

MOST_TEXT = 4096
_MOST_PIXELS = 200_000_000
"""Decoded for one picture. An ordinary JPEG counts for less, as it is decoded at an eighth."""
_THUMBNAIL = 400


class Member(NamedTuple):
    offset: int
    size: int
    checksum: int | None


@dataclass(frozen=True)
class LocatedSample:
    key: str
    tar: TarLocation
    members: dict[str, Member]

    @property
    def image_suffix(self) -> str | None:
        return next((suffix for suffix in IMAGE_SUFFIXES if suffix in self.members), None)

    @property
    def image_bytes(self) -> int:
        return self.members[self.image_suffix].size if self.image_suffix else 0

    def read(self, suffix: str, most: int) -> bytes:
        """The member, or as much as `most` of its start."""
        offset, size, checksum = self.members[suffix]
        data = read_exactly(self.tar.folder, self.tar.name, offset, min(size, most))
        if size <= most and checksum not in (None, zlib.crc32(data)):
            raise SourceError(
                f"{self.tar.folder.where(self.tar.name)} has changed since this release was "
                "built. Put it back, or run `shardyard build`."
            )
        return data


class Thumbnail(NamedTuple):
    image: Image.Image | None
    size: tuple[int, int] | None
    """The stored image's width and height, if they are known."""
    problem: str = ""


def locate(sampler: Sampler, places: Iterable[SamplePosition]) -> list[LocatedSample]:
    stored, source = sampler.release.dataset, sampler.release.split(sampler.split).source

    def find(place: SamplePosition) -> LocatedSample:
        index, row = sampler.open(place.shard, INDEX_FILE), (place.row, place.row + 1)
        [key], [members] = index.column("key", *row), index.column("members", *row)
        sums = index.column("crc32", *row)[0] if "crc32" in index.schema.names else None
        found = {
            m["suffix"]: Member(int(m["offset"]), int(m["size"]), None if sums is None else sums[n])
            for n, m in enumerate(members)
        }
        return LocatedSample(key, find_tar(stored, source, place.shard), found)

    return sampler.folder.map(find, places)


def affordable(samples: Sequence[LocatedSample]) -> list[LocatedSample]:
    """As many as the budget allows, still evenly spaced; and at least one."""
    for count in range(len(samples), 0, -1):
        chosen = [samples[at] for at in spread(count, len(samples))]
        if sum(sample.image_bytes for sample in chosen) <= BUDGET:
            break
    return chosen


def thumbnail(sample: LocatedSample, among: int) -> Thumbnail:
    """One of `among`, which share the time for decoding."""
    if (suffix := sample.image_suffix) is None:
        return Thumbnail(None, None, "no image")
    if sample.image_bytes > BUDGET:
        return Thumbnail(None, None, "too large to show")
    data = sample.read(suffix, BUDGET)
    try:
        if suffix.endswith("npy"):
            pixels = decode_npy(data)
            if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
                raise SampleError("it is not uint8 (H, W, 3)")
            size = pixels.shape[1], pixels.shape[0]
        else:
            encoded = EncodedImage(data)
            if encoded.shape is None and _pixel_count(data) > max(16e6, _MOST_PIXELS / among):
                return Thumbnail(None, None, "too large to show")
            pixels = encoded.decode(at_least=(_THUMBNAIL // 2, _THUMBNAIL // 2))
            height, width, _ = encoded.shape or pixels.shape
            size = width, height
    except SampleError:
        return Thumbnail(None, None, "cannot be decoded")
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return Thumbnail(image, size)


def _pixel_count(data: bytes) -> int:
    with suppress(Exception):  # decoding will tell
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "TIFF", "GIF"])
        return image.width * image.height
    return 0
