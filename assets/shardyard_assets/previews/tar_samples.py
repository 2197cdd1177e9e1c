"""Reading a few samples of a release's tars for a preview, fetching only their own bytes."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from shardyard_assets.previews.arrow_ranges import read_exactly
from shardyard_assets.previews.sampler import MAX_SAMPLE_BYTES, SamplePosition, Sampler, spread
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import EncodedImage
from shardyard_store.formats.tar.index import INDEX_FILE, TarIndex
from shardyard_store.formats.tar.members import find_image
from shardyard_store.formats.tar.reader import TarReader, TarSample
from shardyard_store.releases.tar_location import TarLocation

MAX_TEXT_BYTES = 4096
"""The most bytes of a text member that a preview reads."""
_MAX_PIXELS = 200_000_000
"""The pixel budget of one preview. Ordinary JPEGs are exempt: they are decoded at an eighth."""
_THUMBNAIL_SIDE = 400


class _RangeReader(TarReader):
    """Fetches each member with a request of its own."""

    def __init__(self, tar: TarLocation, index: TarIndex) -> None:
        super().__init__(tar.folder.where(tar.name), index, verify=True)
        self._tar = tar

    def fetch(self, member: int, offset: int, size: int) -> bytes:
        return read_exactly(self._tar.folder, self._tar.name, offset, size)


class LocatedSample(TarSample):
    """A sample of a preview, with the sizes that the preview's budget is planned by."""

    replaced: Mapping[str, Any]
    """The columns that a view gives it."""
    results: Mapping[str, Any]
    """What a model computed from it, to be shown beside it."""

    @property
    def image_suffix(self) -> str | None:
        return find_image(self.names())

    @property
    def image_bytes(self) -> int:
        return self.size(suffix) if (suffix := self.image_suffix) else 0


class Thumbnail(NamedTuple):
    image: Image.Image | None
    size: tuple[int, int] | None
    """The stored image's width and height, if they are known."""
    problem: str = ""


def locate(sampler: Sampler, positions: Iterable[SamplePosition]) -> list[LocatedSample]:
    """Find the samples at `positions`, reading only their own rows of each index."""

    def find(position: SamplePosition) -> LocatedSample:
        file, row = sampler.open(position.shard, INDEX_FILE), position.row
        values = {name: file.column(name, row, row + 1)[0] for name in file.schema.names}
        index = TarIndex.of_row(values, file.schema)
        tar = sampler.released(position.shard).locate_tar()
        sample = LocatedSample(_RangeReader(tar, index), 0)
        sample.replaced, sample.results = sampler.replaced(position), {}
        return sample

    return sampler.folder.map(find, positions)


def within_budget(samples: Sequence[LocatedSample]) -> list[LocatedSample]:
    """Choose evenly spaced samples whose images fit the byte budget, and at least one."""
    for count in range(len(samples), 0, -1):
        chosen = [samples[at] for at in spread(count, len(samples))]
        if sum(sample.image_bytes for sample in chosen) <= MAX_SAMPLE_BYTES:
            break
    return chosen


def thumbnail(sample: LocatedSample, among: int) -> Thumbnail:
    """Decode a thumbnail within 1/`among` of the preview's pixel budget."""
    if (suffix := sample.image_suffix) is None:
        return Thumbnail(None, None, "no image")
    if sample.image_bytes > MAX_SAMPLE_BYTES:
        return Thumbnail(None, None, "too large to show")
    try:
        if suffix.endswith("npy"):
            pixels = sample.image().decode()
            height, width, _ = pixels.shape
        else:
            data = sample.get(suffix) or b""
            encoded = EncodedImage(data, options=sample.decode_options)
            if encoded.shape is None and _pixel_count(data) > max(16e6, _MAX_PIXELS / among):
                return Thumbnail(None, None, "too large to show")
            pixels = encoded.decode(at_least=(_THUMBNAIL_SIDE // 2, _THUMBNAIL_SIDE // 2))
            height, width, _ = encoded.shape or pixels.shape
    except SampleError:
        return Thumbnail(None, None, "cannot be decoded")
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return Thumbnail(image, (width, height))


def _pixel_count(data: bytes) -> int:
    with suppress(Exception):  # a damaged image is reported when it is decoded
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "TIFF", "GIF"])
        return image.width * image.height
    return 0
