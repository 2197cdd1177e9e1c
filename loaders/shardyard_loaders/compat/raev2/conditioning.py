"""Readers whose batches are what RAEv2 trains on: float32 images, and their conditioning."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.images.columns import Column
from shardyard_loaders.datasets.images.images import ImagesReader
from shardyard_loaders.datasets.images.preprocessing import Preprocessing
from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    DatasetInfo,
    Identity,
    Request,
    Wrapper,
)
from shardyard_loaders.storage.base import SampleOrigin, Storage
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError

_IMAGE_FIELDS = ("image", "context_frames")
_MOVE_FIELDS = ("context_frames", "action", "rel_time")

Condition = Callable[[Batch], Batch]
"""Makes the conditioning fields from a dataset's batch."""


class Conditioned(Wrapper):
    """Reads batches of `key`, a float32 `image`, and the fields that `condition` returns.

    `permuted` marks a target whose samples RAEv2 draws at random, whatever index is asked for.
    """

    def __init__(
        self,
        inner: BatchReader,
        condition: Condition,
        *,
        in_tars: bool = False,
        permuted: bool = False,
    ) -> None:
        super().__init__(inner)
        self.in_tars = in_tars
        self.permuted = permuted
        self._condition = condition

    def read(self, request: Request, buffers: Buffers) -> Batch:
        # The loader's `on_error` would apply to a whole mix, but only tars skip corrupt images.
        batch = self.inner.read(replace(request, skip_errors=self.in_tars), buffers)
        for name in _IMAGE_FIELDS:
            if name in batch:
                batch[name] = _contiguous_floats(batch[name], buffers)
        return {"key": batch["key"], "image": batch["image"], **self._condition(batch)}


def as_pair(batch: Batch) -> tuple[torch.Tensor, Any]:
    """Split a batch or an item of `Conditioned` into its images and their conditioning."""
    if "condition" in batch:
        return batch["image"], batch["condition"]
    return batch["image"], {name: batch[name] for name in _MOVE_FIELDS}


def labels(batch: Batch) -> Batch:
    return {"condition": batch["label"]}


def texts(batch: Batch) -> Batch:
    return {"condition": batch.get("text") or [""] * len(batch["key"])}


def moves(batch: Batch) -> Batch:
    return {name: batch[name] for name in _MOVE_FIELDS}


@dataclass(frozen=True)
class PhotoOf:
    """Turns each label into a prompt: "a photo of a NAME"."""

    names: Sequence[str]

    def __call__(self, batch: Batch) -> Batch:
        prompts = []
        for key, label in zip(batch["key"], batch["label"].tolist(), strict=True):
            if not isinstance(label, int):
                raise UsageError(
                    f"The label of the sample '{key}' is not one class number, so it makes no "
                    "prompt. Pass condition_type='label'."
                )
            if not 0 <= label < len(self.names):
                raise UsageError(
                    f"The sample '{key}' has the label {label}, but there are {len(self.names)} "
                    "class names. Correct them, or pass condition_type='label'."
                )
            prompts.append(f"a photo of a {self.names[label]}")
        return {"condition": prompts}


def captioned_images(storage: Storage[Any], caption: str, **options: Any) -> BatchReader:
    """Read images with the member or column `caption` as `text`, which is empty if missing."""
    text = Column(("text",), caption, _parse_caption, default="")
    return ImagesReader(storage, Preprocessing.of(**options), storage.image_name(), [text])


class Prompts(BatchReader):
    """Reads a `text` column from data that has no images. `image` has the shape (B,0)."""

    def __init__(self, storage: Storage[Any]) -> None:
        self._storage = storage
        self._text = Column(("text",), "text", _parse_caption, default="")
        identity = Identity("Prompts", storage.description.arguments)
        self.info = DatasetInfo(identity, storage.description.version, len(storage), storage.remote)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        samples = [self._storage.sample(index) for index in request.indices.tolist()]
        return {
            "key": [sample.key for sample in samples],
            "image": torch.empty(len(samples), 0, dtype=torch.float32, device="cpu"),
            "text": [self._text.read(sample)[0] for sample in samples],
        }

    def ranges(self, request: Request) -> Iterable[Range]:
        return self._storage.ranges(request.indices.tolist(), {"text"})

    def origin(self, index: int) -> SampleOrigin:
        return SampleOrigin(*self._storage.origin(index))


def _parse_caption(value: Any) -> tuple[Any]:
    return (value.decode("utf-8-sig").strip() if isinstance(value, bytes) else value,)


def _contiguous_floats(images: torch.Tensor, buffers: Buffers) -> torch.Tensor:
    """Convert images to contiguous float32. RAEv2 calls `view`, which fails on channels-last."""
    if images.dtype == torch.float32 and images.is_contiguous():
        return images
    dense = buffers.empty(images.shape, torch.float32)
    for row, image in zip(dense, images, strict=True):
        row.copy_(image)
        if images.dtype == torch.uint8:
            row.div_(255)
    return dense
