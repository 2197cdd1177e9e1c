"""Resizing, cropping and flipping images, and writing them into a batch tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from shardyard_loaders.arguments import check_callable, check_choice, whole_number
from shardyard_loaders.datasets.collate import as_tensor, describe
from shardyard_loaders.datasets.transforms import call_seeded
from shardyard_loaders.sampling.order import draw
from shardyard_loaders.storage.base import LazyImage, Sample
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.formats.images.decoding import Pixels, covering_size

Size = int | Sequence[int] | None
Crop = Literal["center", "random"]

_TOP, _LEFT, _FLIP = range(3)  # counters in a sample's random sequence
_DTYPES = {
    name: getattr(torch, name) for name in ("uint8", "float16", "bfloat16", "float32", "float64")
}


@dataclass(frozen=True)
class Preprocessing:
    """The options that turn a stored image into a row of a batch."""

    size: tuple[int, int] | None
    crop: Crop
    flip: bool
    dtype: torch.dtype
    transform: Callable[[Any], Any] | None
    exif: bool
    draft: bool

    @classmethod
    def of(
        cls,
        size: Size = None,
        dtype: object = torch.uint8,
        transform: Callable[[Any], Any] | None = None,
        *,
        crop: Crop = "center",
        flip: bool = False,
        exif: bool = True,
        draft: bool = False,
    ) -> Self:
        """Validate and normalise a user's arguments."""
        check_callable("transform", transform)
        check_choice("crop", crop, "center", "random")
        for name, value in (("flip", flip), ("exif", exif), ("draft", draft)):
            check_choice(name, value, True, False)
        if size is None and (crop == "random" or draft):
            raise UsageError(f"{'draft=True' if draft else f'crop={crop!r}'} needs a size.")
        shape = None
        if size is not None:
            is_pair = isinstance(size, Sequence) and not isinstance(size, str) and len(size) == 2
            sides: Any = size if is_pair else (size, size)
            height, width = (whole_number("size", side, minimum=1) for side in sides)
            shape = (height, width)
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        name = "float32" if name == "float" else name
        check_choice("dtype", name, *_DTYPES)
        return cls(shape, crop, flip, _DTYPES[name], transform, exif, draft)

    def pixels(self, picture: LazyImage, seed: int, into: Pixels | None) -> Pixels:
        """Decode, resize, crop and flip an image. The result is `into` if that saves a copy."""
        pixels = picture.decode(into, self.size if self.draft else None)
        if pixels is not into and self.size and pixels.shape[:2] != self.size:
            pixels = resize_and_crop(pixels, *self.size, seed if self.crop == "random" else None)
        if self.flip and draw(seed, _FLIP) & 1:
            # Ten times as fast as copying NumPy's reversed view.
            pixels = torch.from_numpy(pixels).flip(1).numpy()
        return pixels

    def crop_top_left(self, decoded: Pixels, seed: int) -> tuple[int, int]:
        """Return where the result of `pixels` lies in the resized image, mirrored if it is."""
        assert self.size
        rows, columns = covering_size(decoded, *self.size)
        spare_rows, spare_columns = rows - self.size[0], columns - self.size[1]
        top, left = _crop_corner(spare_rows, spare_columns, seed if self.crop == "random" else None)
        return top, spare_columns - left if self.flip and draw(seed, _FLIP) & 1 else left


def resize_and_crop(pixels: Pixels, height: int, width: int, seed: int | None = None) -> Pixels:
    """Resize an image until it just covers `height` x `width`, then crop it to that size.

    Sizes are rounded as in torchvision. The crop is drawn from `seed`, or is central without one.
    """
    rows, columns = covering_size(pixels, height, width)
    top, left = _crop_corner(rows - height, columns - width, seed)
    if pixels.shape[:2] != (rows, columns):
        # torch keeps the channels-last layout, by far the fastest, only with exactly these strides.
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        image = interpolate(image, (rows, columns), mode="bicubic", antialias=True)
        pixels = image.numpy()[0].transpose(1, 2, 0)
    return pixels[top : top + height, left : left + width]


def _crop_corner(spare_rows: int, spare_columns: int, seed: int | None) -> tuple[int, int]:
    if seed is None:
        return round(spare_rows / 2), round(spare_columns / 2)
    return draw(seed, _TOP) % (spare_rows + 1), draw(seed, _LEFT) % (spare_columns + 1)


class ImageBatch:
    """A tensor of images that is filled row by row. The first image decides its shape."""

    def __init__(self, preprocessing: Preprocessing, count: int, buffers: Buffers) -> None:
        self._preprocessing = preprocessing
        self._count = count
        self._buffers = buffers
        self._first_key = ""
        self._batch: torch.Tensor | None = None
        self._rows: Pixels | None = None
        """A NumPy view of the batch, if images can be decoded straight into it."""
        self._scratch: Pixels | None = None
        if preprocessing.size and not preprocessing.transform:
            self._allocate_pixels((*preprocessing.size, 3))

    @property
    def images(self) -> torch.Tensor:
        assert self._batch is not None
        return self._batch if self._preprocessing.transform else self._batch.permute(0, 3, 1, 2)

    def fill_row(self, row: int, sample: Sample, picture: LazyImage, seed: int) -> None:
        into = self._scratch if self._rows is None else self._rows[row]
        pixels = self._preprocessing.pixels(picture, seed, into)
        if pixels is into and self._rows is not None:
            return
        if self._preprocessing.transform:
            image = call_seeded(
                self._preprocessing.transform, Image.fromarray(pixels), seed, sample
            )
            self._put_transformed(row, image, sample)
            return
        if row == 0 and not self._preprocessing.size:
            self._first_key = sample.key
            self._allocate_pixels(pixels.shape)
        assert self._batch is not None
        if pixels.shape != self._batch.shape[1:]:
            height, width = self._batch.shape[1:3]
            raise UsageError(
                f"{sample.shard}: the image of '{sample.key}' is {pixels.shape[1]}x{len(pixels)}, "
                f"but that of '{self._first_key}' in the same batch is {width}x{height}. "
                "Pass size= to the dataset, to bring all images to one size."
            )
        if self._rows is not None:
            self._rows[row] = pixels
        else:
            _to_unit_range(torch.from_numpy(pixels), self._batch[row])

    def _allocate_pixels(self, shape: Sequence[int]) -> None:
        self._batch = self._buffers.empty((self._count, *shape), self._preprocessing.dtype)
        if self._preprocessing.dtype == torch.uint8:
            self._rows = self._batch.numpy()
        else:
            self._scratch = np.empty(shape, np.uint8)

    def _put_transformed(self, row: int, result: object, sample: Sample) -> None:
        if isinstance(result, Image.Image):
            result = np.atleast_3d(np.array(result))
        if not isinstance(result, torch.Tensor | np.ndarray):
            raise UsageError(
                f"The transform gave a {type(result).__name__} for '{sample.key}'. "
                "It must give a tensor, a NumPy array or a PIL image."
            )
        image = as_tensor(result)
        if isinstance(result, np.ndarray) and image.ndim == 3 and image.shape[2] <= 4:
            image = image.permute(2, 0, 1)  # NumPy's images have their channels last
        dtype = image.dtype
        if dtype == torch.uint8 or (
            dtype.is_floating_point and self._preprocessing.dtype != torch.uint8
        ):
            dtype = self._preprocessing.dtype
        if row == 0 or self._batch is None:
            self._first_key = sample.key
            self._batch = self._buffers.empty((self._count, *image.shape), dtype)
        if (image.shape, dtype) != (self._batch.shape[1:], self._batch.dtype):
            raise UsageError(
                f"{sample.shard}: the transform gave {describe(image)} for '{sample.key}', but "
                f"{describe(self._batch[0])} for '{self._first_key}' in the same batch. "
                "Have it bring all images to one size, or pass size= to the dataset."
            )
        if image.dtype == torch.uint8 != dtype:
            _to_unit_range(image, self._batch[row])
        else:
            self._batch[row] = image


def _to_unit_range(pixels: torch.Tensor, out: torch.Tensor) -> None:
    """Scale one image to 0..1 while it is in the CPU's cache. Division matches `ToTensor`."""
    out.copy_(pixels).div_(255)
