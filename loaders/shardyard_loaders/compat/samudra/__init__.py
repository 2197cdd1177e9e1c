"""Samudra's datasets and loader, with the signatures that its training and inference code use.

`src` and `dst` may each be a REF, a store with its statistics beside it, a `Windows` or `Rollout`
(which can select a split or dates), or Samudra's own source object.
"""

import inspect
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, wraps
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
import torch.utils.data

from shardyard_loaders.compat.samudra.batches import (
    Device,
    Example,
    LoadStats,
    RawTrainData,
    TrainData,
    collate_raw_train_data,
)
from shardyard_loaders.compat.samudra.sources import SamudraSource, open_source, water_masks
from shardyard_loaders.datasets import Rollout, Windows
from shardyard_loaders.datasets.grids import GridContext, coordinates_of
from shardyard_loaders.loader import Loader
from shardyard_loaders.mix import sources_of
from shardyard_store.errors import UsageError, needs_extra
from shardyard_store.formats.grids.channels import Names

__all__ = [
    "GridContext",
    "InferenceDataset",
    "InferenceDatasets",
    "LoadStats",
    "RawTrainData",
    "TorchTrainDataset",
    "TrainData",
    "TrainDataLoader",
    "collate_raw_train_data",
]

_TENSORS = ("prognostic", "boundary", "label")


class InferenceDataset(torch.utils.data.Dataset[Example]):
    """The windows of one rollout. `long_rollout` is ignored: only requested windows are read."""

    def __init__(
        self,
        src: Any,
        prognostic_var_names: Names,
        boundary_var_names: Names,
        hist: int,
        normalize_before_mask: bool,
        masked_fill_value: float,
        long_rollout: bool,
    ) -> None:
        self._rollout = Rollout(
            open_source(src, prognostic_var_names, boundary_var_names),
            hist=hist,
            normalize_before_mask=normalize_before_mask,
            masked_fill_value=masked_fill_value,
        )
        self.hist = hist
        self.normalize_before_mask = normalize_before_mask
        self.masked_fill_value = masked_fill_value
        self.size = len(self._rollout)
        self.num_prognostic_channels = (hist + 1) * len(self._rollout.prognostic)
        self.ctx = self._rollout.context
        self.input_res = self.ctx.input_resolution_cpu
        self.wet, self.wet_surface = water_masks(self._rollout)
        self.wet_label = self.ctx.label_mask

    @cached_property
    def rolling_indices(self) -> Any:
        """The indices of each window's input and label times, as an xarray array."""
        width = self.hist + 1
        return _index_array("window_dim", width * np.arange(self.size), np.arange(2 * width))

    def __len__(self) -> int:
        return len(self._rollout)

    def __getitem__(self, index: int | slice) -> Example:
        windows: Sequence[Any] = [index]
        if isinstance(index, slice):
            if any(bound is not None and bound < 0 for bound in (index.start, index.stop)):
                raise IndexError(f"{index} is negative. Windows are counted from the start.")
            if not (windows := range(len(self))[index]):
                raise IndexError(f"{index} holds none of the {len(self)} windows.")
        items = [self._rollout[window] for window in windows]
        state, boundary, label = (torch.stack([each[k] for each in items]) for k in _TENSORS)
        return state, boundary, label

    @property
    def initial_prognostic(self) -> torch.Tensor:
        return self[0][0]

    def get_initial_input(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self[0][:2]

    def get_boundary(self, step: int) -> torch.Tensor:
        return self[step][1]

    def inference_target(self, step: int | slice) -> torch.Tensor:
        return self[step][2]

    def get_target_time(self, start_step: int, num_steps: int) -> Any:
        """Return the times of the labels of `num_steps` windows, as an xarray array."""
        if not 0 <= start_step < len(self):
            raise IndexError(f"Window {start_step} is outside a dataset of {len(self)}.")
        first = (start_step + 1) * (self.hist + 1)
        return self._coordinates["time"][first : first + num_steps * (self.hist + 1)]

    def get_coords_dict(self) -> dict[str, Any]:
        """Return all of the source's coordinates as xarray arrays, with their attributes."""
        return {str(name): self._coordinates[name] for name in self._coordinates.coords}

    def to(self, device: Device) -> Self:
        self.ctx = self.ctx.to(device)
        self.wet_label = self.ctx.label_mask
        return self

    @cached_property
    def _coordinates(self) -> Any:
        return coordinates_of(self._rollout)


class InferenceDatasets(torch.utils.data.Dataset[tuple[InferenceDataset, int]]):
    """Rollouts with their lengths, for a sampler to share among ranks."""

    def __init__(self, datasets: Sequence[InferenceDataset], lengths: Sequence[int]) -> None:
        if len(datasets) != len(lengths):
            raise UsageError(f"{len(datasets)} datasets need as many lengths, not {len(lengths)}.")
        self.datasets, self.lengths = datasets, lengths

    def __len__(self) -> int:
        return len(self.datasets)

    def __getitem__(self, index: int) -> tuple[InferenceDataset, int]:
        return self.datasets[index], self.lengths[index]


@dataclass(frozen=True, eq=False)
class _Flag:
    """Compares equal to the member of Samudra's enum with this value, without importing Samudra."""

    value: str

    def __eq__(self, other: object) -> bool:
        return bool(getattr(other, "value", other) == self.value)

    def __hash__(self) -> int:
        return hash(self.value)


def _with_optional_dst(init: Callable[..., None]) -> Callable[..., None]:
    """Let a constructor also be called as in Samudra's later versions, with no `dst`."""
    signature = inspect.signature(init)
    later = signature.replace(
        parameters=[each for each in signature.parameters.values() if each.name != "dst"]
    )

    @wraps(init)
    def either(*args: Any, **kwargs: Any) -> None:
        with suppress(TypeError):
            arguments = later.bind(*args, **kwargs).arguments
            # A positional call with `dst` may bind too, but then `hist` gets the channels' names.
            if isinstance(arguments["hist"], Integral):
                args, kwargs = (), {**arguments, "dst": None}
        init(*args, **kwargs)

    return either


class TorchTrainDataset(torch.utils.data.Dataset[RawTrainData]):
    """Training windows. `dst` may be left out, also from a call with positional arguments.

    `concurrent_compute_` is ignored: there is no task graph to compute.
    """

    FLAG = _Flag("om4-torch")

    @_with_optional_dst
    def __init__(
        self,
        src: Any,
        dst: Any,
        prognostic_var_names: Names,
        boundary_var_names: Names,
        hist: int,
        steps: int,
        normalize_before_mask: bool,
        masked_fill_value: float,
        stride: int = 1,
        concurrent_compute_: bool = False,
    ) -> None:
        self.windows = Windows(
            open_source(src, prognostic_var_names, boundary_var_names),
            labels=None
            if dst is None or dst is src
            else open_source(dst, prognostic_var_names, ()),
            hist=hist,
            steps=steps,
            stride=stride,
            normalize_before_mask=normalize_before_mask,
            masked_fill_value=masked_fill_value,
        )
        self.id = f"TorchTrainDataset_{uuid.uuid4().hex}"
        self.hist, self.steps, self.stride = hist, steps, stride
        self.normalize_before_mask = normalize_before_mask
        self.masked_fill_value = masked_fill_value
        self.size = len(self.windows)
        state, forcing = self.windows.prognostic, self.windows.boundary
        self.num_prognostic_channels = (hist + 1) * len(state)
        self.num_boundary_channels = (hist + 1) * len(forcing)
        self.ctx = ctx = self.windows.context
        self.wet, self.wet_surface = water_masks(self.windows)
        grid = (tuple(self.wet_surface.shape), ctx.input_resolution_cpu)
        self.prognostic_src = SamudraSource(*grid, src, state, "prog")
        self.boundary_src = SamudraSource(*grid, src, forcing, "boundary")
        self.prognostic_srcs, self.wet_prognostic = [self.prognostic_src], [self.wet]
        if dst is not None:
            grid = (tuple(ctx.label_mask.shape[1:]), ctx.output_resolution_cpu)
            self.prognostic_srcs.append(SamudraSource(*grid, dst, state, "prog"))
            self.wet_prognostic.append(ctx.label_mask[: len(state)])

    @cached_property
    def rolling_indices(self) -> Any:
        """The indices of one step's input and label times for each start, as an xarray array."""
        offsets = self.stride * np.arange(2 * (self.hist + 1))
        return _index_array("window", np.arange(len(self.windows.times) - offsets[-1]), offsets)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> RawTrainData:
        start = time.perf_counter()
        item, raw = self.windows[index], RawTrainData(self.id)
        for step in zip(*(item[name] for name in _TENSORS), strict=True):
            width = self.hist + 1
            raw.insert(*(each.unflatten(0, (width, len(each) // width)) for each in step))
        raw.load_stats = LoadStats(time.perf_counter() - start)
        return raw

    def to_train_data(self, raw_train_data: RawTrainData, device: Device) -> TrainData:
        """Turn a stack of items into a batch, with the times folded into the channels."""
        batch = self._empty_batch()
        for step in raw_train_data.raw_data:
            batch.append(*(each.flatten(-4, -3) for each in step))
        batch.load_stats = raw_train_data.load_stats
        return batch.to(device)

    def _empty_batch(self) -> TrainData:
        return TrainData(self.num_prognostic_channels, self.num_boundary_channels, self.ctx)


class TrainDataLoader:
    """Turns a loader's batches into `TrainData` on `device`.

    `dataloader` may be a torch DataLoader of the datasets' items. It may also be a Shardyard Loader
    of one dataset's `windows`, or of a Mix of several, which is faster and reshuffles in every
    epoch.
    """

    def __init__(
        self, dataloader: Any, datasets: Sequence[TorchTrainDataset], device: Device
    ) -> None:
        # Samudra's code reads `_dataloader` and `_datasets`.
        self._dataloader = dataloader
        self._device = device
        self.datasets = list(datasets)
        self._datasets = {dataset.id: dataset for dataset in datasets}

    def __len__(self) -> int:
        return len(self._dataloader)

    def __iter__(self) -> Iterator[TrainData]:
        start = time.perf_counter()
        for batch in self._dataloader:
            if isinstance(self._dataloader, Loader):
                yield self._from_tensors(batch, time.perf_counter() - start)
            else:
                yield self._from_raw(batch)
            start = time.perf_counter()

    def __getitem__(self, index: int) -> TrainData:
        """Return a batch that holds only the sample `index`."""
        if isinstance(self._dataloader, Loader):
            return self._from_raw(collate_raw_train_data([self.dataset[index]]))
        return self._from_raw(self._dataloader.collate_fn([self.dataset[index]]))

    @property
    def dataset(self) -> Any:
        if isinstance(self._dataloader, Loader):
            return torch.utils.data.ConcatDataset(self.datasets)
        return self._dataloader.dataset

    @property
    def sampler(self) -> Any:
        return self._dataloader.sampler

    def _from_raw(self, raw: RawTrainData) -> TrainData:
        dataset = self._first_match([each for each in self.datasets if each.id == raw.dataset_id])
        return dataset.to_train_data(raw, self._device)

    def _from_tensors(self, tensors: dict[str, Any], seconds: float) -> TrainData:
        windows = sources_of(self._dataloader.dataset)[tensors.get("source", "")].dataset
        batch = self._first_match([d for d in self.datasets if d.windows is windows])._empty_batch()
        for step in zip(*(tensors[name].unbind(1) for name in _TENSORS), strict=True):
            batch.append(*step)
        batch.load_stats = LoadStats(seconds)
        return batch.to(self._device)

    @staticmethod
    def _first_match(found: list[TorchTrainDataset]) -> TorchTrainDataset:
        if not found:
            raise UsageError("The loader reads a dataset that is not among `datasets`. Add it.")
        return found[0]


def _index_array(dimension: str, starts: Any, offsets: Any) -> Any:
    with needs_extra("grids", "Returning indices as an xarray array"):
        import xarray as xr

    return xr.DataArray(starts[:, None] + offsets, dims=[dimension, "time"])
