"""Resizing, cropping and flipping images, and writing them into a batch tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from shardyard_loaders.arguments import check_callable, check_choice, whole_number
from shardyard_loaders.datasets.collate import as_tensor, describe
from shardyard_loaders.datasets.images.crops import (
    RandomResized,
    Shape,
    Window,
    covering_window,
    is_flipped,
)
from shardyard_loaders.datasets.transforms import call_seeded
from shardyard_loaders.storage.base import LazyImage, LazySample
from shardyard_loaders.workers.buffers import Buffers, FreshBuffers
from shardyard_store.errors import UsageError
from shardyard_store.formats.images.decoding import EncodedImage, Pixels
from shardyard_store.formats.tar.reader import RawImage

Size = int | Sequence[int] | None
Crop = Literal["center", "random", "random_resized"]
Interpolation = Literal["bicubic", "bilinear"]
Decode = Literal["cpu", "gpu"]
PerChannel = float | Sequence[float] | None

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_DTYPES = {
    name: getattr(torch, name) for name in ("uint8", "float16", "bfloat16", "float32", "float64")
}


@dataclass(frozen=True)
class Preprocessing:
    """The options that turn a stored image into a row of a batch."""

    size: Shape | None
    crop: Literal["center", "random"] | RandomResized
    flip: bool
    dtype: torch.dtype
    transform: Callable[[Any], Any] | None
    exif: bool
    draft: bool
    interpolation: Interpolation
    mean_and_std: tuple[tuple[float, ...], tuple[float, ...]] | None
    decode: Decode
    resize: Shape | None = None
    """What the resized image covers, if that is more than `size`."""

    @classmethod
    def of(
        cls,
        size: Size = None,
        dtype: object = torch.uint8,
        transform: Callable[[Any], Any] | None = None,
        *,
        resize: Size = None,
        crop: Crop = "center",
        flip: bool = False,
        exif: bool = True,
        draft: bool = False,
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        interpolation: Interpolation = "bicubic",
        mean: PerChannel = None,
        std: PerChannel = None,
        decode: Decode = "cpu",
    ) -> Self:
        """Validate and normalise a user's arguments."""
        check_callable("transform", transform)
        check_choice("crop", crop, "center", "random", "random_resized")
        check_choice("interpolation", interpolation, "bicubic", "bilinear")
        check_choice("decode", decode, "cpu", "gpu")
        for name, value in (("flip", flip), ("exif", exif), ("draft", draft)):
            check_choice(name, value, True, False)
        needs_size = {f"crop={crop!r}": crop != "center", "decode='gpu'": decode == "gpu"}
        for name, is_given in ({"draft=True": draft} | needs_size).items():
            if is_given and size is None:
                raise UsageError(f"{name} needs a size.")
        if decode == "gpu" and (transform or draft):
            other = "transform" if transform else "draft"
            raise UsageError(f"`{other}` works on the CPU. Leave it or decode='gpu' out.")
        shape, cover = _shape("size", size), _shape("resize", resize)
        if cover and crop == "random_resized":
            raise UsageError("crop='random_resized' resizes its box to `size`. Leave `resize` out.")
        if cover and shape and (cover[0] < shape[0] or cover[1] < shape[1]):
            raise UsageError(f"size={size!r} cannot be cropped from resize={resize!r}.")
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        name = "float32" if name == "float" else name
        check_choice("dtype", name, *_DTYPES)
        boxes = RandomResized(_bounds("scale", scale, 1), _bounds("ratio", ratio, math.inf))
        if crop != "random_resized" and boxes != RandomResized(SCALE, RATIO):
            raise UsageError("`scale` and `ratio` need crop='random_resized'.")
        moments = None if mean is None and std is None else _mean_and_std(mean, std)
        if moments and name == "uint8":
            raise UsageError("`mean` and `std` need a floating dtype, such as torch.float32.")
        cropping = boxes if crop == "random_resized" else crop
        return cls(
            shape, cropping, flip, _DTYPES[name], transform, exif, draft, interpolation, moments,
            decode, cover,
        )  # fmt: skip

    def for_bucket(self, size: Shape) -> Self:
        """`ratio` counts from a bucket's own ratio, or a wide bucket would stretch its crops."""
        crop, aspect = self.crop, size[1] / size[0]
        if isinstance(crop, RandomResized):
            crop = replace(crop, ratio=(crop.ratio[0] * aspect, crop.ratio[1] * aspect))
        return replace(self, size=size, crop=crop)

    def without_transform(self) -> Self:
        """Return a copy that can be pickled with a batch."""
        return replace(self, transform=None)

    def deferred_options(self) -> object:
        """Return the options that the device would apply, or None if it has nothing to do."""
        if self.decode == "gpu":
            return self.size, self.interpolation, self.dtype, self.mean_and_std
        return self.mean_and_std and (self.dtype, self.mean_and_std)

    def window(self, image: Shape, seed: int) -> Window:
        assert self.size
        if isinstance(self.crop, RandomResized):
            return self.crop.window(image, self.size, seed)
        return covering_window(
            image, self.size, seed if self.crop == "random" else None, self.resize
        )

    def is_flipped(self, seed: int) -> bool:
        return self.flip and is_flipped(seed)

    def pixels(self, picture: LazyImage, seed: int, into: Pixels | None) -> tuple[Pixels, Shape]:
        """Decode, crop, resize and flip an image. The result is `into` if that saves a copy.

        Also return the size of the image in which the window was placed.
        """
        if isinstance(self.crop, RandomResized):
            pixels, shape = self._random_resized(picture, seed)
        else:
            pixels = picture.decode(into, (self.resize or self.size) if self.draft else None)
            shape = pixels.shape[:2]
            if self.size and (self.resize or shape != self.size):
                pixels = resample(pixels, self.window(shape, seed), self.interpolation)
        if self.flip and is_flipped(seed):
            # Ten times as fast as copying NumPy's reversed view.
            pixels = torch.from_numpy(pixels).flip(1).numpy()
        return pixels, shape

    def _random_resized(self, picture: LazyImage, seed: int) -> tuple[Pixels, Shape]:
        if not isinstance(picture, EncodedImage) or picture.shape is None:
            pixels = (
                picture.read_only() if isinstance(picture, RawImage) else picture.decode(None, None)
            )
            window = self.window(shape := pixels.shape[:2], seed)
            return resample(pixels, window, self.interpolation), shape
        window = self.window(shape := picture.shape[:2], seed)
        box, (height, width) = window.source, window.resized
        if self.draft and (factor := min(box.height // height, box.width // width)) > 1:
            factor = next(each for each in (8, 4, 2) if each <= factor)
            pixels = picture.decode(None, (shape[0] // factor, shape[1] // factor))
            factor = factor if len(pixels) < shape[0] else 1  # not every JPEG can be reduced
            window = window._replace(source=box.reduced(factor))
        else:
            pixels = picture.decode_top(box.top + box.height)
        return resample(pixels, window, self.interpolation), shape

    def crop_top_left(self, image: Shape, seed: int) -> tuple[int, int]:
        """Return where the result of `pixels` lies in the resized image, mirrored if it is."""
        source, (rows, columns), kept = self.window(image, seed)
        before, left = source.left, kept.left
        if self.is_flipped(seed):
            before, left = image[1] - before - source.width, columns - left - kept.width
        top = kept.top + round(source.top * rows / source.height)
        return top, left + round(before * columns / source.width)

    def normalized(self, images: torch.Tensor, buffers: Buffers | None = None) -> torch.Tensor:
        """Bring a batch, of uint8 or of floats in 0..1, to `dtype`, `mean` and `std`.

        A product and then a sum are each rounded alike on any device, which a fused step is not.
        """
        if self.dtype == torch.uint8:
            return images
        mean, std = np.array(self.mean_and_std or ((0.0,) * 3, (1.0,) * 3))
        white = 255 if images.dtype == torch.uint8 else 1
        if (
            images.shape[1:2] != (3,)
            or images.ndim != 4
            or not (white == 255 or images.is_floating_point())
        ):
            raise UsageError(
                f"The transform gave {describe(images[0])}, but `mean` and `std` need (3,H,W), "
                "as uint8 or as floats in 0..1."
            )
        exact = torch.promote_types(self.dtype, torch.float32)
        terms = torch.tensor(np.array([1 / (white * std), -mean / std]), dtype=exact, device="cpu")
        channels_last = images.stride(1) == 1
        # A whole row of each term lets torch vectorise over interleaved channels.
        terms = terms[:, None, None].repeat(1, 1, images.shape[3] if channels_last else 1, 1)
        factor, offset = terms.to(images.device, non_blocking=True).permute(0, 3, 1, 2)
        if not images.is_cpu:
            out = torch.empty_like(images, dtype=self.dtype)
            return torch.add(images * factor, offset, out=out)
        out = (buffers or FreshBuffers()).empty(images.shape, self.dtype)
        out = out.as_strided(images.shape, images.stride())
        scratch = torch.empty_like(images[0], dtype=exact)
        for image, row in zip(images, out, strict=True):  # one image stays in the CPU's cache
            row.copy_(scratch.copy_(image).mul_(factor).add_(offset))
        return out


def resample(pixels: Pixels, window: Window, interpolation: Interpolation) -> Pixels:
    pixels = pixels[window.source.slices]
    if not pixels.flags.carray:  # torch wants it contiguous and writable
        pixels = pixels.copy()
    if pixels.shape[:2] != window.resized:
        # torch keeps the channels-last layout, by far the fastest, only with exactly these strides.
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        image = interpolate(image, window.resized, mode=interpolation, antialias=True)
        pixels = image.numpy()[0].transpose(1, 2, 0)
    return pixels[window.kept.slices]


def _shape(name: str, given: Size) -> Shape | None:
    if given is None:
        return None
    is_pair = isinstance(given, Sequence) and not isinstance(given, str) and len(given) == 2
    sides: Any = given if is_pair else (given, given)
    height, width = (whole_number(name, side, minimum=1) for side in sides)
    return height, width


def _numbers(given: Any) -> list[float]:
    """Return a number, or a sequence, array or tensor of them, as a list. Empty if it is none."""
    values = given.tolist() if hasattr(given, "tolist") else given
    values = values if isinstance(values, list | tuple) else [values]
    is_valid = all(isinstance(each, int | float | np.number) for each in values)
    return list(map(float, values)) if is_valid and all(map(math.isfinite, values)) else []


def _bounds(name: str, given: Any, limit: float) -> tuple[float, float]:
    if len(pair := _numbers(given)) != 2 or not 0 < pair[0] <= pair[1] <= limit:
        most = f" <= {limit}" if limit < math.inf else ""
        raise UsageError(f"{name} must be (low, high) with 0 < low <= high{most}, not {given!r}.")
    return pair[0], pair[1]


def _mean_and_std(mean: PerChannel, std: PerChannel) -> tuple[tuple[float, ...], tuple[float, ...]]:
    means, stds = _numbers(0 if mean is None else mean), _numbers(1 if std is None else std)
    for name, given, values in (("mean", mean, means), ("std", std, stds)):
        if len(values) not in (1, 3):
            raise UsageError(f"{name} must be a number, or one for each of R, G, B; not {given!r}.")
    if min(stds) <= 0:
        raise UsageError(f"std must be positive, not {std!r}.")
    if max(means) > 1:
        raise UsageError(f"mean={mean!r} is not for values in 0..1. Divide it and std by 255.")
    return tuple((means * 3)[:3]), tuple((stds * 3)[:3])


class ImageBatch:
    """A tensor of images that is filled row by row. The first image decides its shape.

    With `mean` and `std`, it is left for `Preprocessing.normalized` to convert.
    """

    def __init__(self, preprocessing: Preprocessing, count: int, buffers: Buffers) -> None:
        self._preprocessing = preprocessing
        self._dtype = torch.uint8 if preprocessing.mean_and_std else preprocessing.dtype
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

    def fill_row(self, row: int, sample: LazySample, picture: LazyImage, seed: int) -> Shape:
        """Return the size of the image in which the window was placed."""
        into = self._scratch if self._rows is None else self._rows[row]
        pixels, shape = self._preprocessing.pixels(picture, seed, into)
        if pixels is not into or self._rows is None:
            self._put(row, pixels, sample, seed)
        return shape

    def _put(self, row: int, pixels: Pixels, sample: LazySample, seed: int) -> None:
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
        self._batch = self._buffers.empty((self._count, *shape), self._dtype)
        if self._dtype == torch.uint8:
            self._rows = self._batch.numpy()
        else:
            self._scratch = np.empty(shape, np.uint8)

    def _put_transformed(self, row: int, result: object, sample: LazySample) -> None:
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
        if dtype == torch.uint8 or (dtype.is_floating_point and self._dtype != torch.uint8):
            dtype = self._dtype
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
