"""Fields of a batch that a worker leaves for the loader's device to compute."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from shardyard_loaders.workers.buffers import Buffers

CopyToDevice = Callable[[torch.Tensor], torch.Tensor]


class Deferred(ABC):
    """Stands for a tensor with a row for each sample, if the request is `on_device`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def compute(self, device: torch.device, copy: CopyToDevice) -> torch.Tensor:
        """Make the tensor, on the device's current stream."""

    @classmethod
    @abstractmethod
    def concatenate(cls, parts: Sequence[Self], buffers: Buffers) -> Self:
        """Join fields of datasets that have the same `info.deferred`."""

    def __getitem__(self, row: int) -> "DeferredItem":
        assert (row, self.shape[0]) == (0, 1), "items are read one at a time"
        return DeferredItem(self)


@dataclass(frozen=True)
class DeferredItem:
    """One sample's value, until `collate` stacks it."""

    batch: Deferred

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch.shape[1:]

    def compute(self, device: torch.device, copy: CopyToDevice) -> torch.Tensor:
        return self.batch.compute(device, copy)[0]
