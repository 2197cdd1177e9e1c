"""The steps that a batch of images can leave to the loader's device: decoding and normalising."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import interpolate

from shardyard_loaders.datasets.deferred import CopyToDevice, Deferred
from shardyard_loaders.datasets.images.crops import Shape, Window
from shardyard_loaders.datasets.images.device_decoder import device_decoder
from shardyard_loaders.datasets.images.preprocessing import Preprocessing
from shardyard_loaders.storage.base import LazyImage, LazySample
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.formats.images.decoding import EncodedImage


@dataclass(frozen=True)
class Unnormalized(Deferred):
    """Images that cross to the device as they are, mostly as uint8, and are normalised there."""

    images: torch.Tensor
    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape)

    def compute(self, device: torch.device, copy: CopyToDevice) -> torch.Tensor:
        return self.preprocessing.normalized(copy(self.images))

    @classmethod
    def concatenate(cls, parts: Sequence[Self], buffers: Buffers) -> Self:
        images = _concatenate([part.images.permute(0, 2, 3, 1) for part in parts], buffers)
        return replace(parts[0], images=images.permute(0, 3, 1, 2))


class Jpeg(NamedTuple):
    """One row of `Undecoded` that the device decodes."""

    size: int
    """In bytes."""
    window: Window
    flipped: bool


@dataclass(frozen=True)
class Undecoded(Deferred):
    """JPEGs with their crops, and the finished pixels of the images that are no such JPEGs."""

    rows: list[Jpeg | None]
    """None takes the next row of `pixels`."""
    data: torch.Tensor
    """The JPEGs' bytes, one after another. The decoder takes them from the host's memory."""
    pixels: torch.Tensor
    """uint8 (N,H,W,3)."""
    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), 3, *self.pixels.shape[1:3])

    def compute(self, device: torch.device, copy: CopyToDevice) -> torch.Tensor:
        jpegs = {row: jpeg for row, jpeg in enumerate(self.rows) if jpeg}
        files = np.split(self.data.numpy(), np.cumsum([each.size for each in jpegs.values()]))
        boxes = [each.window.source for each in jpegs.values()]
        regions = device_decoder(device).decode(files[: len(jpegs)], boxes)
        shape = (len(self.rows), *self.pixels.shape[1:])
        images = torch.empty(shape, dtype=torch.float32, device=device)
        # Each image is resized alone: a padded batch would round by the sizes of the others.
        for (row, jpeg), region in zip(jpegs.items(), regions, strict=True):
            images[row] = self._resized(region, jpeg.window)
        if len(self.pixels):
            others = torch.tensor([r for r, jpeg in enumerate(self.rows) if not jpeg], device="cpu")
            images[copy(others)] = copy(self.pixels).float()
        images = images.round_().clamp_(0, 255).to(torch.uint8)
        if any(flips := [bool(jpeg and jpeg.flipped) for jpeg in self.rows]):
            chosen = copy(torch.tensor(flips, device="cpu")).view(-1, 1, 1, 1)
            images = torch.where(chosen, images.flip(2), images)
        return self.preprocessing.normalized(images.permute(0, 3, 1, 2))

    def _resized(self, region: torch.Tensor, window: Window) -> torch.Tensor:
        image = region[None].permute(0, 3, 1, 2).float()  # CUDA does not resize uint8
        mode = self.preprocessing.interpolation
        image = interpolate(image, window.resized, mode=mode, antialias=True)
        return image[0].permute(1, 2, 0)[window.kept.slices]

    @classmethod
    def concatenate(cls, parts: Sequence[Self], buffers: Buffers) -> Self:
        return replace(
            parts[0],
            rows=[row for part in parts for row in part.rows],
            data=_concatenate([part.data for part in parts], buffers),
            pixels=_concatenate([part.pixels for part in parts], buffers),
        )


class UndecodedBatch:
    """Collects the rows of an `Undecoded`, as `ImageBatch` does those of a tensor.

    Whether the device decodes an image depends on that image alone.
    """

    def __init__(self, preprocessing: Preprocessing, buffers: Buffers) -> None:
        self._preprocessing = preprocessing
        self._buffers = buffers
        self._rows: list[Jpeg | None] = []
        self._files: list[bytes] = []
        self._pixels: list[torch.Tensor] = []

    def fill_row(self, row: int, sample: LazySample, picture: LazyImage, seed: int) -> Shape:
        preprocessing = self._preprocessing
        # The GPU's decoders report no damage, so they get only what is known to have none.
        if isinstance(picture, EncodedImage) and (data := picture.intact_baseline()):
            assert picture.shape
            window = preprocessing.window(picture.shape[:2], seed)
            self._rows.append(Jpeg(len(data), window, preprocessing.is_flipped(seed)))
            self._files.append(data)
            return picture.shape[:2]
        pixels, decoded_size = preprocessing.pixels(picture, seed, None)
        self._rows.append(None)
        self._pixels.append(torch.from_numpy(pixels)[None])
        return decoded_size

    @property
    def images(self) -> Undecoded:
        assert self._preprocessing.size
        data = self._buffers.empty([sum(map(len, self._files))], torch.uint8)
        if self._files:
            np.concatenate([np.frombuffer(f, np.uint8) for f in self._files], out=data.numpy())
        none = torch.empty((0, *self._preprocessing.size, 3), dtype=torch.uint8, device="cpu")
        pixels = _concatenate([none, *self._pixels], self._buffers)
        return Undecoded(self._rows, data, pixels, self._preprocessing)


def _concatenate(tensors: list[torch.Tensor], buffers: Buffers) -> torch.Tensor:
    shape = (sum(map(len, tensors)), *tensors[0].shape[1:])
    return torch.cat(tensors, out=buffers.empty(shape, tensors[0].dtype))
