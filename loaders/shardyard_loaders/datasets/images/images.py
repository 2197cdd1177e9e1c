"""Images with their labels or captions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.images.buckets import Bucketing
from shardyard_loaders.datasets.images.columns import Column, Columns, choose_columns
from shardyard_loaders.datasets.images.on_device import UndecodedBatch, Unnormalized
from shardyard_loaders.datasets.images.preprocessing import (
    RATIO,
    SCALE,
    Crop,
    Decode,
    ImageBatch,
    Interpolation,
    PerChannel,
    Preprocessing,
    Size,
)
from shardyard_loaders.datasets.reader import (
    Batch,
    Buckets,
    DatasetInfo,
    Identity,
    Request,
    with_sample_location,
)
from shardyard_loaders.datasets.stored import StoredReader
from shardyard_loaders.datasets.transforms import isolated_generators
from shardyard_loaders.datasets.wrappers.view import (
    viewed,
)
from shardyard_loaders.storage.base import LazyImage, LazySample, Storage
from shardyard_loaders.storage.opening import Data, Location, open_storage
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images.buckets import parse_buckets
from shardyard_store.formats.images.decoding import EncodedImage
from shardyard_store.formats.tar.reader import TarSample

_Fetched = tuple[LazySample, LazyImage, tuple[Any, ...]]
"""A sample, its undecoded image, and its key followed by the values of its columns."""


class Images(Dataset):
    """Images from a release, from existing tars, or from a folder written by `save_to_disk`.

    A batch has `key`, `image` (B,3,H,W) and, where the data has them, `label`, or `text` and
    `texts`. Without a transform, `image` is channels-last in memory.

    Args:
        data: A REF. Or, as a `Path` or with a slash, a folder, tar, glob or `{000..009}` range.
        limit: Use only the first `limit` samples.
        size: A side, or a height and a width. Images are resized to cover it, then cropped.
        resize: What to cover in place of `size`. ImageNet is evaluated at resize=256, size=224.
        crop: "random_resized" instead resizes a random box, as torchvision's RandomResizedCrop.
        flip: Mirror half of the images, at random.
        dtype: uint8, or a floating type for values in 0..1.
        transform: Takes an RGB PIL image, after `size` and `flip`. Returns a tensor or an image.
        columns: What to read besides the image: a list of `label`, `text`, and any members or
            columns; or a mapping from names in the batch, `image` too, to the stored ones.
        exif: Apply each image's EXIF orientation.
        draft: Decode large JPEGs at a half, quarter or eighth of their size, if that covers `size`.
        buckets: A list of (height, width), in place of `size`. Each image takes the one of nearest
            aspect ratio, and batches gain `original_size` and `crop_top_left`.
        scale: The bounds of a random box's share of the image's area.
        ratio: The bounds of its width over its height; with `buckets`, relative to the bucket's.
        mean: With `std`, normalises the values of 0..1. The loader's `device` does it, if given.
        decode: "gpu" has the loader's `device` decode and resize baseline JPEGs.
    """

    def __init__(
        self,
        data: Data,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        size: Size = None,
        resize: Size = None,
        crop: Crop = "center",
        flip: bool = False,
        dtype: torch.dtype | str = torch.uint8,
        transform: Callable[[Any], Any] | None = None,
        columns: Columns = None,
        exif: bool = True,
        draft: bool = False,
        buckets: Sequence[Sequence[int]] | None = None,
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        interpolation: Interpolation = "bicubic",
        mean: PerChannel = None,
        std: PerChannel = None,
        decode: Decode = "cpu",
    ) -> None:
        if buckets is not None and size is not None:
            raise UsageError("`buckets` takes the place of `size`. Pass only one of them.")
        if resize is not None and size is None:
            raise UsageError("`resize` needs `size`, which is cropped from the resized image.")
        sizes = None if buckets is None else parse_buckets(buckets)
        preprocessing = Preprocessing.of(
            sizes[0] if sizes else size,
            dtype,
            transform,
            resize=resize,
            crop=crop,
            flip=flip,
            exif=exif,
            draft=draft,
            scale=scale,
            ratio=ratio,
            interpolation=interpolation,
            mean=mean,
            std=std,
            decode=decode,
        )
        storage = open_storage(data, split, store)
        image_name, chosen, replaced = choose_columns(storage, columns)
        description = storage.description
        label = next((each.stored for each in chosen if each.names == ("label",)), None)
        label = label or description.roles.get("label", "")
        self.classes = list(description.classes.get(label, ()))
        """The class names in label order, if they are known."""
        self.passed_over = description.passed_over
        """The number of tar members that belong to no sample, such as folders and hidden files."""
        bucketing = Bucketing(storage, sizes, image_name, exif) if sizes else None
        reader = ImagesReader(storage, preprocessing, image_name, chosen, bucketing)
        super().__init__(viewed(reader, storage.split, replaced), limit)


class ImagesReader(StoredReader):
    """Decodes the member or column `image_name`, or with None each sample's usual image."""

    _storage: Storage[Any]

    def __init__(
        self,
        storage: Storage[Any],
        preprocessing: Preprocessing,
        image_name: str | None,
        columns: Sequence[Column],
        bucketing: Bucketing | None = None,
    ) -> None:
        self._storage = storage
        self._preprocessing = preprocessing
        self._image_name = image_name
        self._columns = columns
        self._bucketing = bucketing
        arguments = storage.description.arguments
        if image_name not in (None, "image"):  # `trace` may need the name to reopen the data
            arguments = arguments | {"columns": {"image": image_name}}
        if bucketing:  # these decide which samples share a batch
            buckets = [list(size) for size in bucketing.sizes]
            arguments = arguments | {"buckets": buckets, "exif": bool(preprocessing.exif)}
        decodes_on_device = preprocessing.decode == "gpu"
        # Only a reader that can stop early, or that hands a JPEG on, needs its checksum.
        self._uses_checksums = (
            storage.description.images_checked
            and image_name is None
            and (decodes_on_device or preprocessing.crop not in ("center", "random"))
        )
        self.info = DatasetInfo(
            Identity("Images", arguments),
            storage.description.version,
            len(storage),
            storage.remote,
            functions=int(preprocessing.transform is not None),
            deferred=preprocessing.deferred_options(),
            decodes_on_device=decodes_on_device,
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        self._storage.open_all(request.indices)
        preprocessing, bucketing = self._preprocessing, self._bucketing
        if bucketing:
            preprocessing = preprocessing.for_bucket(bucketing.size_of(request.indices))
        output: ImageBatch | UndecodedBatch
        if request.on_device and preprocessing.decode == "gpu":
            output = UndecodedBatch(preprocessing, buffers)
        else:
            output = ImageBatch(preprocessing, len(request), buffers)

        def build(row: int, fetched: _Fetched, seed: int) -> tuple[Any, ...]:
            sample, picture, values = fetched
            try:
                shape = output.fill_row(row, sample, picture, seed)
            except SampleError as error:
                raise with_sample_location(error, sample) from error
            if not bucketing:
                return values
            # `draft` may have decoded it at a smaller scale.
            stored = picture.shape if isinstance(picture, EncodedImage) else None
            return (*values, (stored or shape)[:2], preprocessing.crop_top_left(shape, seed))

        with isolated_generators(self._preprocessing.transform):
            keys, *others = zip(*request.map_rows(self._fetch, build), strict=True)
        batch: Batch = {"key": list(keys), "image": (images := output.images)}
        if preprocessing.mean_and_std and isinstance(images, torch.Tensor):
            batch["image"] = (
                Unnormalized(images, preprocessing.without_transform())
                if request.on_device
                else preprocessing.normalized(images, buffers)
            )
        if bucketing:
            *others, sizes, corners = others
            batch["original_size"] = torch.tensor(sizes, dtype=torch.int64, device="cpu")
            batch["crop_top_left"] = torch.tensor(corners, dtype=torch.int64, device="cpu")
        names = (name for column in self._columns for name in column.names)
        for name, values in zip(names, others, strict=True):
            batch[name] = collate(name, values, keys, buffers)
        return batch

    def ranges(self, request: Request) -> Iterable[Range]:
        names = {self._image_name, *(column.stored for column in self._columns)}
        return self._storage.ranges(request.indices.tolist(), names)

    def buckets(self) -> Buckets | None:
        return self._bucketing.buckets if self._bucketing else None

    def _fetch(self, index: int) -> _Fetched:
        sample = self._storage.sample(index)
        values: tuple[Any, ...] = (sample.key,)
        try:
            picture = sample.image(self._image_name, self._preprocessing.exif)
            if self._uses_checksums and isinstance(picture, EncodedImage):
                assert isinstance(sample, TarSample)
                picture.checksum = sample.checksum(sample.image_name())
            for column in self._columns:
                values += column.read(sample)
        except SampleError as error:
            raise with_sample_location(error, sample) from error
        return sample, picture, values
