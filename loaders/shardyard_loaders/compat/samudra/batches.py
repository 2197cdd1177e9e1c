"""The containers in which Samudra's training code passes samples and batches around."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from shardyard_loaders.datasets.grids import GridContext
from shardyard_store.errors import UsageError

Device = torch.device | str | int
Example = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""One step's prognostic input, boundary and label."""


@dataclass
class LoadStats:
    load_time_seconds: float

    @classmethod
    def accumulated(cls, stats: Sequence["LoadStats"]) -> "LoadStats":
        return cls(sum(each.load_time_seconds for each in stats))


class RawTrainData:
    """A sample's steps, each tensor (time, variable, lat, lon); or a stack of such samples.

    The values are already normalised and masked.
    """

    def __init__(self, dataset_id: str) -> None:
        self.dataset_id = dataset_id
        self.raw_data: list[Example] = []
        self.load_stats: LoadStats | None = None

    def insert(self, input_: torch.Tensor, boundary: torch.Tensor, label: torch.Tensor) -> None:
        self.raw_data.append((input_, boundary, label))

    def to(self, device: Device) -> Self:
        self.raw_data = _map_tensors(self.raw_data, lambda each: each.to(device, non_blocking=True))
        return self

    def pin_memory(self) -> Self:
        self.raw_data = _map_tensors(self.raw_data, torch.Tensor.pin_memory)
        return self


def collate_raw_train_data(data: Sequence[RawTrainData]) -> RawTrainData:
    """The `collate_fn` for a DataLoader of `TorchTrainDataset`s."""
    if len(ids := {each.dataset_id for each in data}) != 1:
        raise UsageError(
            f"A batch holds samples of {len(ids)} datasets, whose grids may differ. "
            "Use a batch sampler that keeps to one dataset, or Shardyard's Loader with a Mix."
        )
    batch = RawTrainData(data[0].dataset_id)
    for step in zip(*(each.raw_data for each in data), strict=True):
        batch.insert(*map(torch.stack, zip(*step, strict=True)))
    batch.load_stats = LoadStats.accumulated([each.load_stats for each in data if each.load_stats])
    return batch


class TrainData:
    """A batch's steps, each tensor (batch, channels, lat, lon)."""

    def __init__(
        self, num_prognostic_channels: int, num_boundary_channels: int, ctx: GridContext
    ) -> None:
        self.num_prognostic_channels = num_prognostic_channels
        self.num_boundary_channels = num_boundary_channels
        self.ctx = ctx
        self.example_by_step: list[Example] = []
        self.load_stats: LoadStats | None = None

    def append(self, prognostic: torch.Tensor, boundary: torch.Tensor, label: torch.Tensor) -> None:
        self.example_by_step.append((prognostic, boundary, label))

    def get_initial_input(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.get_input(0)

    def get_input(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self[step][:2]

    def get_label(self, step: int) -> torch.Tensor:
        return self[step][2]

    def to(self, device: Device) -> Self:
        steps = self.example_by_step
        self.example_by_step = _map_tensors(steps, lambda each: each.to(device, non_blocking=True))
        self.ctx = self.ctx.to(device)
        return self

    def pin_memory(self) -> Self:
        self.example_by_step = _map_tensors(self.example_by_step, torch.Tensor.pin_memory)
        return self

    def __getitem__(self, step: int) -> Example:
        return self.example_by_step[step]

    def __len__(self) -> int:
        return len(self.example_by_step)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


def _map_tensors(
    steps: list[Example], function: Callable[[torch.Tensor], torch.Tensor]
) -> list[Example]:
    return [
        (function(state), function(boundary), function(label)) for state, boundary, label in steps
    ]
