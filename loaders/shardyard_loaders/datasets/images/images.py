"""Images with their labels or captions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Batch, Dataset, Identity, Request
from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.images.columns import Columns, choose_columns
from shardyard_loaders.datasets.images.framing import Crop, Framing, ImageBatch, Size
from shardyard_loaders.datasets.transforms import borrowed_generators
from shardyard_loaders.sampling.order import Indices, Seeds
from shardyard_loaders.storage.base import Origin, Picture, Sample, located
from shardyard_loaders.storage.opening import Data, Location, open_storage
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError

_Fetched = tuple[Sample, Picture, tuple[Any, ...]]
"""With the key, and then the columns' values."""


class Images(Dataset):
    """Images from a release, from existing tars, or from a folder written by `save_to_disk`.

    A batch has `key`, `image` (B,3,H,W) and, where the data has them, `label`, or `text` and
    `texts`. Without a transform, `image` is channels-last in memory.

    Args:
        data: A REF. Or, as a `Path` or with a slash, a folder, tar, glob or `{000..009}` range.
        limit: Use only the first so many samples.
        size: A side, or a height and a width. Images are resized to cover it, then cropped.
        flip: Mirror half of the images, at random.
        dtype: uint8, or a floating type for values in 0..1.
        transform: Gets an RGB PIL image, after `size` and `flip`. It gives a tensor or an image.
        columns: What to read beside the image: a list of `label`, `text`, and any members or
            columns; or a mapping from names in the batch, `image` too, to the stored ones.
        exif: Turn images as their EXIF orientation says.
        draft: Decode large JPEGs at a half, quarter or eighth of their size, if that covers `size`.
    """

    def __init__(
        self,
        data: Data,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        size: Size = None,
        crop: Crop = "center",
        flip: bool = False,
        dtype: torch.dtype | str = torch.uint8,
        transform: Callable[[Any], Any] | None = None,
        columns: Columns = None,
        exif: bool = True,
        draft: bool = False,
    ) -> None:
        self._framing = Framing.of(
            size, dtype, transform, crop=crop, flip=flip, exif=exif, draft=draft
        )
        self._storage = open_storage(data, split, store)
        self._image, self._columns = choose_columns(self._storage, columns)
        about = self._storage.description
        label = next((each.stored for each in self._columns if each.names == ("label",)), None)
        self.classes = list(about.classes.get(label or about.roles.get("label", ""), ()))
        """The class names in label order, if they are known."""
        self.passed_over = about.passed_over
        """The tar members that belong to no sample, such as folders and hidden files."""
        identity = Identity("Images", about.arguments)
        if self._image not in (None, "image"):  # without it, the data might not open again
            identity = Identity("Images", about.arguments | {"columns": {"image": self._image}})
        super().__init__(
            identity,
            about.version,
            len(self._storage),
            limit=limit,
            transform=transform,
            remote=self._storage.remote,
        )

    def _ranges(self, indices: Indices, seeds: Seeds) -> Iterable[Range]:
        names = {self._image, *(column.stored for column in self._columns)}
        return self._storage.ranges(indices.tolist(), names)

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        self._storage.open_all(request.indices)
        canvas = ImageBatch(self._framing, len(request), buffers)

        def build(row: int, fetched: _Fetched, seed: int) -> tuple[Any, ...]:
            sample, picture, values = fetched
            try:
                canvas.paint(row, sample, picture, seed)
            except SampleError as error:
                raise located(error, sample) from error
            return values

        with borrowed_generators(self._transform):
            keys, *others = zip(*request.each(self._fetch, build), strict=True)
        batch = {"key": list(keys), "image": canvas.images}
        names = (name for column in self._columns for name in column.names)
        for name, values in zip(names, others, strict=True):
            batch[name] = collate(name, values, keys, buffers)
        return batch

    def _origin(self, index: int) -> Origin:
        return Origin(*self._storage.origin(index))

    def _fetch(self, index: int) -> _Fetched:
        sample = self._storage.sample(index)
        values: tuple[Any, ...] = (sample.key,)
        try:
            picture = sample.image(self._image, self._framing.exif)
            for column in self._columns:
                values += column.read(sample)
        except SampleError as error:
            raise located(error, sample) from error
        return sample, picture, values
