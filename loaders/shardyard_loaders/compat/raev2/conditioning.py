"""Datasets whose batches are what RAEv2 trains on: float32 images, and their conditioning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardyard_loaders.datasets import Images
from shardyard_loaders.datasets.base import Batch, Dataset, Identity, Request
from shardyard_loaders.datasets.images.columns import Column
from shardyard_loaders.storage.base import Origin, Storage
from shardyard_loaders.storage.opening import Data
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError

_PICTURES = ("image", "context_frames")
_MOVE = ("context_frames", "action", "rel_time")

Condition = Callable[[Batch], Batch]


class Conditioned(Dataset):
    """Its batches have `key`, `image`, and what `condition` makes of the rest."""

    def __init__(self, inner: Dataset, condition: Condition, *, in_tars: bool = False) -> None:
        self._in_tars = in_tars
        self._inner = inner
        self._condition = condition
        super().__init__(
            inner._identity, inner.version, len(inner), limit=None, transform=inner._transform
        )

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        # Not the loader's on_error: in a mix, only the tars pass over a corrupt image.
        batch = self._inner._read(replace(request, skip=self._in_tars), buffers)
        for name in _PICTURES:
            if name in batch:
                batch[name] = _dense_floats(batch[name], buffers)
        return {"key": batch["key"], "image": batch["image"], **self._condition(batch)}

    def _origin(self, index: int) -> Origin:
        return self._inner._origin(index)


def as_pair(batch: Batch) -> tuple[torch.Tensor, Any]:
    if "condition" in batch:
        return batch["image"], batch["condition"]
    return batch["image"], {name: batch[name] for name in _MOVE}


def labels(batch: Batch) -> Batch:
    return {"condition": batch["label"]}


def texts(batch: Batch) -> Batch:
    return {"condition": batch.get("text") or [""] * len(batch["key"])}


def moves(batch: Batch) -> Batch:
    return {name: batch[name] for name in _MOVE}


@dataclass(frozen=True)
class PhotoOf:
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


class CaptionedImages(Images):
    """Images whose caption may be missing, and then is empty."""

    def __init__(self, data: Data, caption: str, **options: Any) -> None:
        super().__init__(data, columns=[], **options)
        self._columns = [Column(("text",), caption, _caption, default="")]


class Prompts(Dataset):
    """Texts with no images."""

    _backend = "threads"

    def __init__(self, storage: Storage[Any]) -> None:
        self._storage = storage
        self._text = Column(("text",), "text", _caption, default="")
        about = storage.description
        super().__init__(
            Identity("Prompts", about.arguments), about.version, len(storage), limit=None
        )

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        samples = [self._storage.sample(index) for index in request.indices.tolist()]
        return {
            "key": [sample.key for sample in samples],
            "image": torch.empty(len(samples), 0, dtype=torch.float32, device="cpu"),
            "text": [self._text.read(sample)[0] for sample in samples],
        }

    def _origin(self, index: int) -> Origin:
        sample = self._storage.sample(index)
        return Origin(sample.key, sample.shard, sample.shard)


def _caption(value: Any) -> tuple[Any]:
    return (value.decode("utf-8-sig").strip() if isinstance(value, bytes) else value,)


def _dense_floats(images: torch.Tensor, buffers: Buffers) -> torch.Tensor:
    """The project's code calls `view`, so they cannot stay channels-last."""
    if images.dtype == torch.float32 and images.is_contiguous():
        return images
    dense = buffers.empty(images.shape, torch.float32)
    for row, image in zip(dense, images, strict=True):
        row.copy_(image)
        if images.dtype == torch.uint8:
            row.div_(255)
    return dense
