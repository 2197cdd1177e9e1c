"""Latents: each sample's stored draw, or a new one from its mean and log-variance."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Backend, Batch, Dataset, Identity, Request
from shardyard_loaders.datasets.posteriors.noise import resampled
from shardyard_loaders.sampling.order import Indices, Seeds, draw_many
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.base import Row
from shardyard_loaders.storage.records.posteriors import open_posteriors
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.posteriors.dump import other_channels
from shardyard_store.formats.posteriors.record import Floats

_CAPTION, _NOISE = range(2)
_CLEARED_WHOLE = 1 << 18
# As stored, with the moments. Below this, handing a batch between threads is much of its cost.
_TINY_BATCH_BYTES = 1 << 19
# Drawing a long sample takes many short NumPy calls, between which threads wait for each other.
_LONG_SAMPLE_BYTES = 1 << 15


class Posteriors(Dataset):
    """What the `posteriors` recipe has built, or a legacy dump folder.

    A batch has `key`, a float32 `latent` and, where the data has them, `text` or `label`. Images
    are (B,C,H,W). Sequences are (B,T,C), padded with zeros to the batch's longest; they come with
    `lengths` in latent steps, `mask` (B,T), which is true for those steps, and `frames`.

    Args:
        data: A REF. Or, as a `Path` or with a slash, a folder with a `.pt` file for each sample.
        limit: Use only the first so many samples.
        resample: Draw mean + exp(logvar / 2) * noise at every read, in place of the stored draw.
    """

    _backend: Backend = "threads"
    _annotations: tuple[str, ...] = ("captions", "label")

    def __init__(
        self,
        data: Location,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        resample: bool = False,
    ) -> None:
        check_choice("resample", resample, True, False)
        if limit is not None:
            limit = whole_number("limit", limit, least=1)
        storage = open_posteriors(data, split, store, limit)
        records, latents = storage.records, storage.tables["latents"]
        if resample and latents["without_moments"]:
            raise UsageError(
                f"{latents['without_moments']:,} samples of {records.title} have a draw but no "
                "'mean' and 'logvar', so they cannot be resampled. Pass resample=False."
            )
        self._records = records
        self._in_place = storage.in_place
        self._channels: int = latents["channels"]
        self._resample = bool(resample)
        if resample and records.size > _LONG_SAMPLE_BYTES * len(records):
            self._backend = "processes"
        self.config = storage.tables.get("config", {})
        """What a dump's `meta_info.pt` has under that name."""
        self.classes: list[str] = storage.tables.get("classes", [])
        self.latent_mean = _per_channel(latents.get("mean"))
        """Of each channel, over the training split's stored draws. None for a dump in place."""
        self.latent_std = _per_channel(latents.get("std"))
        identity = Identity("Posteriors", records.arguments)
        super().__init__(
            identity, records.version, len(records), limit=limit, remote=records.remote
        )

    def _ranges(self, indices: Indices, seeds: Seeds) -> list[Range]:
        values = ("mean", "logvar") if self._resample else ("latent",)
        return self._records.ranges(indices, (*values, *self._annotations))

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        return self._read_rows(self._rows(request), request, buffers)

    def _origin(self, index: int) -> Origin:
        return self._records.origin(index)

    def _is_tiny(self, batch_size: int) -> bool:
        return batch_size * self._records.size <= _TINY_BATCH_BYTES * len(self._records)

    def _rows(self, request: Request) -> list[Row]:
        if self._in_place:
            return request.each(self._usable_row, lambda _, row, seed: row)
        return self._records.rows(request.indices)

    def _usable_row(self, index: int) -> Row:
        row = self._records.row(index)
        if (channels := row.get("latent").shape[1]) != self._channels:
            problem = row.get("problem") or other_channels(channels, self._channels)
            raise SampleError(f"{self._origin(index).source}: {problem}")
        return row

    def _read_rows(self, rows: Sequence[Row], request: Request, buffers: Buffers) -> Batch:
        located = [file.locate(number) for file, number in rows]

        def column(name: str) -> list[Any]:
            try:
                return [columns[name](place) for columns, place in located]
            except (ValueError, TypeError):
                return [row.get(name) for row in rows]  # this names the damaged file

        fields = self._records.fields
        values = column("mean" if self._resample else "latent")
        steps = max(map(len, values))
        latent = buffers.empty((len(rows), steps, *values[0].shape[1:]), torch.float32)
        if self._resample:
            draws = resampled(values, column("logvar"), draw_many(request.seeds, _NOISE))
            _pad_into(latent.numpy().reshape(len(rows), -1), draws)
        else:
            _pad_into(latent.numpy(), values)
        batch = {"key": column("key"), "latent": latent}
        if "length" in fields:
            lengths = np.array(column("length"))
            batch["mask"] = torch.from_numpy(np.arange(steps) < lengths[:, None])
            batch["lengths"] = torch.from_numpy(lengths)
            batch["frames"] = torch.from_numpy(np.array(column("frames")))
        if "captions" in fields:
            batch["text"] = chosen(column("captions"), request)
        if "label" in fields:
            batch["label"] = torch.from_numpy(np.array(column("label")))
        return batch


def chosen(captions: Sequence[Sequence[str]], request: Request) -> list[str]:
    """For each sample, one drawn at random when shuffling, else the first."""
    if not request.shuffled or all(len(each) == 1 for each in captions):
        return [each[0] for each in captions]
    draws = draw_many(request.seeds, _CAPTION).tolist()
    return [each[draw % len(each)] for each, draw in zip(captions, draws, strict=True)]


def _pad_into(out: Floats, values: Iterable[Floats]) -> None:
    # One call clears a small batch faster than a call for each row clears only its padding.
    if cleared := out.nbytes <= _CLEARED_WHOLE:
        out.fill(0)
    for row, value in enumerate(values):
        out[row, : len(value)] = value
        if not cleared:
            out[row, len(value) :] = 0


def _per_channel(values: Sequence[float] | None) -> torch.Tensor | None:
    return None if values is None else torch.tensor(values, dtype=torch.float32, device="cpu")
