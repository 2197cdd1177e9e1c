"""The posterior loader of MDM's latent training code, with its signatures and batch shapes."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardyard_loaders.datasets.posteriors.posteriors import (
    Posteriors,
    PosteriorsReader,
    choose_captions,
)
from shardyard_loaders.datasets.reader import Batch, Request
from shardyard_loaders.loader import Loader
from shardyard_loaders.storage.records.storage import Row
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError

__all__ = [
    "PreprocessedPosteriorDataLoader",
    "PreprocessedPosteriorDataset",
    "collate_preprocessed_posterior",
    "get_preprocessed_posterior_loader",
]

_MotionBatch = tuple[torch.Tensor, dict[str, dict[str, Any]]]


class _MotionReader(PosteriorsReader):
    """Also reads the `tokens` of each sample's chosen caption, and gives items in MDM's form."""

    annotations = ("captions", "tokens")

    def batch_of(self, rows: Sequence[Row], request: Request, buffers: Buffers) -> Batch:
        tokens = choose_captions([row.get("tokens") for row in rows], request)
        return super().batch_of(rows, request, buffers) | {"tokens": list(map(json.loads, tokens))}

    def items(self, request: Request) -> list[Any]:
        return list(map(_motion_item, super().items(request)))


class PreprocessedPosteriorDataset(Posteriors):
    """Items of `inp` (C,1,T), `text`, `lengths` and, where a sample has them, `tokens`.

    `posterior_dir` is a legacy dump folder or, if there is no such folder, a REF. `mean` and `std`
    are only used by `inv_transform`: loading never normalises.
    """

    _reader_class = _MotionReader

    def __init__(
        self,
        posterior_dir: str | os.PathLike[str],
        max_samples: int | None = None,
        resample: bool = False,
        mean: Any = None,
        std: Any = None,
    ) -> None:
        data = Path(posterior_dir) if os.path.isdir(posterior_dir) else posterior_dir
        super().__init__(data, limit=max_samples, resample=resample)
        if "length" not in self._records.fields:
            raise UsageError(f"{posterior_dir} holds image latents. Read it with Posteriors.")
        self.posterior_dir = posterior_dir
        self.resample = bool(resample)
        self.mean = mean
        self.std = std
        self.total_samples = len(self)

    @cached_property
    def file_paths(self) -> list[str]:
        """Each sample's file. For a release, the path is relative to the release's source."""
        return self._records.sources(len(self))

    def sample_from_posterior(self, mean: torch.Tensor, logvar: torch.Tensor) -> torch.Tensor:
        """Return a float32 draw, with noise from torch's global generator."""
        mean = mean.float()
        return mean + torch.exp(logvar.float() / 2) * torch.randn_like(mean)

    def inv_transform(self, data: Any) -> Any:
        """Return `data * std + mean` along the channels of (B,C,1,T), (C,1,T) or (...,C)."""
        if self.mean is None or self.std is None:
            return data
        return data * _along_channels(self.std, data) + _along_channels(self.mean, data)


class PreprocessedPosteriorDataLoader:
    """Batches of `(motion, {"y": {...}})`, shuffled with torch's initial seed.

    Each rank reads all the data, unless `rank` and `world_size` are given. `dataloader` is a
    `Loader`, with `set_epoch`, `state_dict` and `close`.
    """

    def __init__(
        self,
        posterior_dir: str | os.PathLike[str],
        batch_size: int = 32,
        shuffle: bool = True,
        num_workers: int = 4,
        max_samples: int | None = None,
        resample: bool = False,
        mean: Any = None,
        std: Any = None,
        drop_last: bool = True,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.dataset = PreprocessedPosteriorDataset(posterior_dir, max_samples, resample, mean, std)
        self.batch_size = batch_size
        self.mean = mean
        self.std = std
        self.dataloader = _MotionLoader(
            self.dataset,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=torch.initial_seed(),
            rank=rank,
            world_size=1 if rank is None and world_size is None else world_size,
            workers=num_workers,
        )

    def __iter__(self) -> Iterator[_MotionBatch]:
        return iter(self.dataloader)

    def __len__(self) -> int:
        return len(self.dataloader)


get_preprocessed_posterior_loader = PreprocessedPosteriorDataLoader


def collate_preprocessed_posterior(batch: Sequence[Mapping[str, Any] | None]) -> _MotionBatch:
    """Pad items on the right to the longest, leaving out any that is None.

    Lengths are clamped to each item's own steps. `text`, `action` and `action_text` are carried
    over if the items have them.
    """
    items = {number: item for number, item in enumerate(batch) if item is not None}
    if not items:
        raise UsageError("A batch needs at least one item that is not None.")
    clips = [torch.as_tensor(item["inp"]).detach() for item in items.values()]
    for (number, item), clip in zip(items.items(), clips, strict=True):
        if clip.ndim != 3 or clip.shape[:2] != (len(clips[0]), 1):
            raise SampleError(
                f"Item {number} has an 'inp' of shape {tuple(clip.shape)}. Make each "
                "(channels, 1, steps), with one channel count."
            )
        if not clip.isfinite().all():
            raise SampleError(f"Item {number} has NaN or infinity in 'inp'. Remove its sample.")
        if not isinstance(item.get("text", ""), str):
            raise SampleError(f"Item {number} has {item['text']!r:.40} as 'text'. Give a string.")
    steps = [clip.shape[2] for clip in clips]
    motion = torch.zeros(len(clips), len(clips[0]), 1, max(steps), dtype=torch.float32)
    for row, clip in enumerate(clips):
        motion[row, ..., : steps[row]] = clip
    lengths = torch.tensor(
        [min(int(item.get("lengths", n)), n) for item, n in zip(items.values(), steps, strict=True)]
    )
    fields: dict[str, Any] = {
        name: values
        for name in ("text", "action", "action_text")
        if (values := _field(items, name))
    }
    if "action" in fields:
        fields["action"] = torch.stack([*map(torch.as_tensor, fields["action"])]).unsqueeze(1)
    tokens = [item.get("tokens") for item in items.values()]
    return motion, _conditions(torch.arange(max(steps)) < lengths[:, None], lengths, tokens, fields)


def _field(items: Mapping[int, Mapping[str, Any]], name: str) -> list[Any]:
    """Each item's value of a field, or an empty list if no item has it."""
    values = [item[name] for item in items.values() if name in item]
    if 0 < len(values) < len(items):
        number = next(number for number, item in items.items() if name not in item)
        raise SampleError(f"Item {number} has no '{name}', and others do. Give it to all or none.")
    return values


class _MotionLoader(Loader):
    """A `Loader` that follows an unfinished pass with the next epoch, instead of repeating it.

    MDM's code takes `next(iter(loader))` for a fresh batch, as torch's DataLoader gives one.
    """

    _epoch_in_use: int | None = None
    """The epoch of the latest pass that gave a batch, unless the user has chosen the next one."""

    def __iter__(self) -> Iterator[Any]:
        if self.epoch == self._epoch_in_use:
            self.set_epoch(self.epoch + 1)
        started = False

        def deliver(batch: Batch) -> _MotionBatch:
            nonlocal started
            if not started:
                started, self._epoch_in_use = True, self.state_dict()["epoch"]
            return _motion_batch(batch)

        return map(deliver, super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._epoch_in_use = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._epoch_in_use = None


def _motion_item(found: Batch) -> dict[str, Any]:
    inp = found["latent"].T.unsqueeze(1).contiguous()
    item = {"inp": inp, "text": found["text"], "lengths": int(found["lengths"])}
    return item if found["tokens"] is None else item | {"tokens": found["tokens"]}


def _motion_batch(batch: Batch) -> _MotionBatch:
    motion = batch["latent"].transpose(1, 2).unsqueeze(2).contiguous()
    tensors = (motion, batch["mask"], batch["lengths"])
    motion, mask, lengths = (x.pin_memory() if torch.cuda.is_available() else x for x in tensors)
    return motion, _conditions(mask, lengths, batch["tokens"], {"text": batch["text"]})


def _conditions(
    mask: torch.Tensor, lengths: torch.Tensor, tokens: list[Any], fields: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    y = {"mask": mask[:, None, None], "lengths": lengths, **fields}
    return {"y": y | {"tokens": tokens} if any(each is not None for each in tokens) else y}


def _along_channels(values: Any, data: Any) -> Any:
    """Convert `values` to the array type of `data`, shaped to broadcast over its channels."""
    if isinstance(data, torch.Tensor):
        values, shape = torch.as_tensor(values, device=data.device).reshape(-1), tuple(data.shape)
    else:
        values, shape = np.asarray(values).reshape(-1), np.shape(data)
    if len(values) == 1:
        return values[0]
    if len(shape) in (3, 4) and shape[-3:-1] == (len(values), 1):
        return values[:, None, None]
    if shape[-1:] != (len(values),):
        raise UsageError(
            f"mean and std have {len(values)} channels, and the data's shape is {shape}. "
            "Give it as (B, channels, 1, T), or with the channels last."
        )
    return values
