"""Samudra's datasets and loader, with the signatures that its training and inference code use.

`src` and `dst` may each be a REF, a store with its statistics beside it, a `Windows` or `Rollout`
(which can select a split or dates), or Samudra's own source object.
"""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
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
from shardyard_loaders.datasets import Rollout, Windows
from shardyard_loaders.datasets.grids import GridContext, GridDataset, opening_of
from shardyard_loaders.loader import Loader
from shardyard_loaders.mix import sources_of
from shardyard_loaders.storage.grids.opening import GridArguments
from shardyard_store.errors import UsageError, needs_extra
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.file_types import is_netcdf, is_zarr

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
            _opening(src, prognostic_var_names, boundary_var_names),
            hist=hist,
            normalize_before_mask=normalize_before_mask,
            masked_fill_value=masked_fill_value,
        )
        self._hist = hist
        self.ctx = self._rollout.context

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
        first = (start_step + 1) * (self._hist + 1)
        return self.get_coords_dict()["time"][first : first + num_steps * (self._hist + 1)]

    def get_coords_dict(self) -> dict[str, Any]:
        with needs_extra("grids", "Returning coordinates as xarray arrays"):
            import xarray as xr

        lat, lon = (each.numpy() for each in self.ctx.output_resolution_cpu)
        coordinates = xr.Dataset(coords={"time": self._rollout.times, "lat": lat, "lon": lon})
        return {str(name): coordinates[name] for name in coordinates.coords}

    def to(self, device: Device) -> Self:
        self.ctx = self.ctx.to(device)
        return self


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


@dataclass(frozen=True)
class _Source:
    grid_size: tuple[int, int]


class TorchTrainDataset(torch.utils.data.Dataset[RawTrainData]):
    """Training windows. `concurrent_compute_` is ignored: there is no task graph to compute."""

    FLAG = _Flag("om4-torch")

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
            _opening(src, prognostic_var_names, boundary_var_names),
            labels=None if dst is None or dst is src else _opening(dst, prognostic_var_names, ()),
            hist=hist,
            steps=steps,
            stride=stride,
            normalize_before_mask=normalize_before_mask,
            masked_fill_value=masked_fill_value,
        )
        self.id = f"TorchTrainDataset_{uuid.uuid4().hex}"
        self._hist = hist
        self.ctx = self.windows.context
        grids = [self.ctx.input_resolution_cpu, self.ctx.output_resolution_cpu]
        self.prognostic_srcs = [
            _Source((len(lat), len(lon))) for lat, lon in grids[: 1 if dst is None else 2]
        ]
        self._num_prognostic_channels = (hist + 1) * len(self.windows.prognostic)
        self._num_boundary_channels = (hist + 1) * len(self.windows.boundary)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> RawTrainData:
        start = time.perf_counter()
        item, raw = self.windows[index], RawTrainData(self.id)
        for step in zip(*(item[name] for name in _TENSORS), strict=True):
            width = self._hist + 1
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
        return TrainData(self._num_prognostic_channels, self._num_boundary_channels, self.ctx)


class TrainDataLoader:
    """Turns a loader's batches into `TrainData` on `device`.

    `dataloader` may be a torch DataLoader of the datasets' items. It may also be a Shardyard Loader
    of one dataset's `windows`, or of a Mix of several, which is faster and reshuffles in every
    epoch.
    """

    def __init__(
        self, dataloader: Any, datasets: Sequence[TorchTrainDataset], device: Device
    ) -> None:
        self._loader = dataloader
        self._device = device
        self.datasets = list(datasets)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[TrainData]:
        start = time.perf_counter()
        for batch in self._loader:
            if isinstance(self._loader, Loader):
                yield self._from_tensors(batch, time.perf_counter() - start)
            else:
                yield self._from_raw(batch)
            start = time.perf_counter()

    def __getitem__(self, index: int) -> TrainData:
        """Return a batch that holds only the sample `index`."""
        if isinstance(self._loader, Loader):
            return self._from_raw(collate_raw_train_data([self.dataset[index]]))
        return self._from_raw(self._loader.collate_fn([self.dataset[index]]))

    @property
    def dataset(self) -> Any:
        if isinstance(self._loader, Loader):
            return torch.utils.data.ConcatDataset(self.datasets)
        return self._loader.dataset

    @property
    def sampler(self) -> Any:
        return self._loader.sampler

    def _from_raw(self, raw: RawTrainData) -> TrainData:
        dataset = self._first_match([each for each in self.datasets if each.id == raw.dataset_id])
        return dataset.to_train_data(raw, self._device)

    def _from_tensors(self, tensors: dict[str, Any], seconds: float) -> TrainData:
        windows = sources_of(self._loader.dataset)[tensors.get("source", "")].dataset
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


def _opening(source: Any, prognostic: Names, boundary: Names) -> GridArguments:
    if isinstance(source, GridDataset):
        return replace(opening_of(source), prognostic=prognostic, boundary=boundary)
    if not hasattr(source, "masks"):
        exists = isinstance(source, str) and (is_zarr(Path(source)) or is_netcdf(Path(source)))
        return GridArguments(Path(source) if exists else source, None, None, prognostic, boundary)
    opening = GridArguments(
        source.data, None, None, prognostic, boundary, source.means, source.stds
    )
    return replace(opening, mask=_mask_of(source, prognostic, boundary))


def _mask_of(source: Any, prognostic: Names, boundary: Names) -> Any:
    """Build one mask for all channels from the masks of Samudra's source object.

    Its mask tensors have no channel names, so their order is taken from the data's own masks.
    """
    from shardyard_store.formats.grids.source import GridSource

    named = GridSource([source.data], prognostic, boundary)
    state, forcing = (
        torch.as_tensor(each).cpu().numpy().astype(bool)
        for each in (source.masks.prognostic, source.masks.boundary)
    )
    count = len(named.channels.prognostic)
    own = named.mask()
    given = {plane.tobytes() for plane in state}
    if own is not None and all(plane.tobytes() in given for plane in own[:count]):
        state = own[:count]
    if state.shape != (count, *named.shape[1:]):
        raise UsageError(
            f"masks.prognostic has the shape {state.shape}, and the prognostic channels need "
            f"{(count, *named.shape[1:])}. Make the source with the same channels."
        )
    surface = forcing.reshape(-1, *named.shape[1:])
    rest = named.shape[0] - count
    return np.concatenate([state, surface if len(surface) == rest else surface[[0] * rest]])
