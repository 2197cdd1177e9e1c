"""Latents: each sample's stored draw, or a new one from its mean and log-variance."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.collate import keep_listed
from shardyard_loaders.datasets.posteriors.noise import resampled
from shardyard_loaders.datasets.reader import Batch, Buckets, DatasetInfo, Identity, Request
from shardyard_loaders.datasets.stored import StoredReader
from shardyard_loaders.datasets.wrappers.view import (
    ViewField,
    view_fields,
    viewed,
)
from shardyard_loaders.sampling.order import draw_many
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.posteriors import PosteriorStorage, open_posteriors
from shardyard_loaders.storage.records.storage import Row
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images.buckets import bucket_name
from shardyard_store.formats.posteriors.dump import channel_mismatch
from shardyard_store.formats.posteriors.record import Floats

_CAPTION, _NOISE = range(2)  # counters in a sample's random sequence
_PLACEMENT = ("original_size", "crop_top_left")
_MAX_BYTES_ZEROED_AT_ONCE = 1 << 18
# Stored bytes, with mean and logvar. Below this, passing a batch between threads is a large part
# of its cost.
_MAX_INLINE_BYTES = 1 << 19
# Resampling a longer sample takes many short NumPy calls, so threads would contend for the GIL.
_LONG_SAMPLE_BYTES = 1 << 15


class PosteriorsReader(StoredReader):
    annotations: tuple[str, ...] = ("captions", "label")
    """The stored fields that `read` uses besides the latents."""

    def __init__(self, storage: PosteriorStorage, resample: bool) -> None:
        self._records = self._storage = records = storage.records
        self._in_place = storage.in_place
        self._channels: int = storage.tables["latents"]["channels"]
        self._resample = resample
        self._bucket_names = list(map(bucket_name, storage.tables.get("buckets", ())))
        long_samples = records.size > _LONG_SAMPLE_BYTES * len(records)
        self.info = DatasetInfo(
            Identity("Posteriors", records.arguments),
            records.version,
            len(records),
            records.remote,
            backend="processes" if resample and long_samples else "threads",
            max_inline_batch=int(_MAX_INLINE_BYTES * len(records) // records.size),
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        if self._in_place:
            rows = request.map_rows(self._usable_row, lambda _, row, seed: row)
        else:
            rows = self._records.rows(request.indices)
        return self.batch_of(rows, request, buffers)

    def ranges(self, request: Request) -> list[Range]:
        values = ("mean", "logvar") if self._resample else ("latent",)
        return self._records.ranges(request.indices, (*values, *self.annotations, *_PLACEMENT))

    def buckets(self) -> Buckets | None:
        if not self._bucket_names:
            return None
        ids = self._records.table(["bucket"])["bucket"].to_numpy()
        return Buckets(ids.astype(np.min_scalar_type(len(self._bucket_names))), self._bucket_names)

    def items(self, request: Request) -> list[Any]:
        items = super().items(request)
        for item in items:
            if "mask" in item:
                keep_listed(item["latent"])
                keep_listed(item["mask"])
        return items

    def collate(self, items: Sequence[Any], buffers: Buffers) -> Batch:
        batch = super().collate(items, buffers)
        if all(item.get("mask") is not None for item in items):
            for name in ("latent", "mask"):
                batch[name] = pad_sequence(list(batch[name]), batch_first=True)
        return batch

    def _usable_row(self, index: int) -> Row:
        row = self._records.row(index)
        if (channels := row.get("latent").shape[1]) != self._channels:
            problem = row.get("problem") or channel_mismatch(channels, self._channels)
            raise SampleError(f"{self.origin(index).source}: {problem}")
        return row

    def batch_of(self, rows: Sequence[Row], request: Request, buffers: Buffers) -> Batch:
        """Build the batch of `rows`, which are the requested samples or their substitutes."""
        located = [file.locate(number) for file, number in rows]

        def column(name: str) -> list[Any]:
            try:
                return [columns[name](offset) for columns, offset in located]
            except (ValueError, TypeError):
                # Slower, but its error names the damaged file.
                return [row.get(name) for row in rows]

        fields = self._records.fields
        if self._bucket_names and len(numbers := sorted(set(column("bucket")))) > 1:
            first, second = (self._bucket_names[number] for number in numbers[:2])
            raise UsageError(
                f"One batch has latents of the buckets {first} and {second}, which cannot be "
                "stacked. Read the dataset with Loader, which groups them."
            )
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
            batch["text"] = choose_captions(column("captions"), request)
        for name in ("label", *_PLACEMENT):
            if name in fields:
                batch[name] = torch.from_numpy(np.array(column(name)))
        return batch


class Posteriors(Dataset):
    """The latents built by the `posteriors` recipe, or those in a legacy dump folder.

    A batch has `key`, a float32 `latent` and, where the data has them, `text` or `label`. Images
    are (B,C,H,W). Sequences are (B,T,C), padded with zeros to the batch's longest; they come with
    `lengths` in latent steps, `mask` (B,T), which is true for those steps, and `frames`.
    Images that were built with `buckets` come with `original_size` and `crop_top_left`, each (B,2).

    Args:
        data: A REF. Or, as a `Path` or with a slash, a folder with a `.pt` file for each sample.
        limit: Use only the first `limit` samples.
        resample: Draw mean + exp(logvar / 2) * noise at every read, instead of the stored draw.
        columns: Columns of a view to put into the batches, besides its `text` and `label`.
    """

    _reader_class = PosteriorsReader

    def __init__(
        self,
        data: Location,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        resample: bool = False,
        columns: Sequence[str] | None = None,
    ) -> None:
        check_choice("resample", resample, True, False)
        if limit is not None:
            limit = whole_number("limit", limit, minimum=1)
        storage = open_posteriors(data, split, store, limit)
        records, latents = storage.records, storage.tables["latents"]
        if resample and latents["without_moments"]:
            raise UsageError(
                f"{latents['without_moments']:,} samples of {records.title} have a draw but no "
                "'mean' and 'logvar', so they cannot be resampled. Pass resample=False."
            )
        self._records = records
        self.config = storage.tables.get("config", {})
        """The `config` entry of a dump's `meta_info.pt`."""
        self.classes: list[str] = storage.tables.get("classes", [])
        self.latent_mean = _per_channel(latents.get("mean"))
        """Each channel's mean over the training split's stored draws. None for a dump in place."""
        self.latent_std = _per_channel(latents.get("std"))
        reader = self._reader_class(storage, bool(resample))
        fields = view_fields(records.split, columns)
        if "text" in fields and "tokens" in reader.annotations:
            fields["tokens"] = ViewField("text", _no_tokens)
        super().__init__(viewed(reader, records.split, fields), limit)


def _no_tokens(text: str) -> None:
    """Give a view's `text` no tokens, since the stored ones belong to the caption it replaced."""


def choose_captions(captions: Sequence[Sequence[str]], request: Request) -> list[str]:
    """Choose one caption for each sample: at random when shuffling, else the first."""
    if not request.shuffled or all(len(each) == 1 for each in captions):
        return [each[0] for each in captions]
    draws = draw_many(request.seeds, _CAPTION).tolist()
    return [each[draw % len(each)] for each, draw in zip(captions, draws, strict=True)]


def _pad_into(out: Floats, values: Iterable[Floats]) -> None:
    """Copy each value into its row of `out`, and fill the rest of the row with zeros."""
    # For a small batch, one call that zeroes everything is faster than a call for each row.
    if zeroed := out.nbytes <= _MAX_BYTES_ZEROED_AT_ONCE:
        out.fill(0)
    for row, value in enumerate(values):
        out[row, : len(value)] = value
        if not zeroed:
            out[row, len(value) :] = 0


def _per_channel(values: Sequence[float] | None) -> torch.Tensor | None:
    return None if values is None else torch.tensor(values, dtype=torch.float32, device="cpu")
