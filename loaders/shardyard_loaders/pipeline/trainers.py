"""The loader's `batch_sampler` and `collate_fn`, through which trainers skip batches.

Accelerate's `skip_first_batches`, with which Hugging Face's Trainer resumes, does not iterate the
loader. It makes a DataLoader from its `dataset`, `batch_sampler` and `collate_fn`, and leaves out
the sampler's first batches. Here the sampler gives an empty list for each step, so that this
DataLoader reads nothing, and the function answers it with the loader's own batch for that step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate


@dataclass
class RequestedStep:
    """What a loader's `batch_sampler` tells its `collate_fn`."""

    step: int | None = None
    batches: Iterator[Any] | None = None
    """The pass that serves the sampler, once a batch was asked for."""


@dataclass(frozen=True)
class BatchSampler:
    requested: RequestedStep
    length: Callable[[], int]
    set_epoch: Callable[[int], None]

    def __len__(self) -> int:
        return self.length()

    def __iter__(self) -> Iterator[list[int]]:
        self.requested.batches = None
        try:
            for step in range(len(self)):
                self.requested.step = step
                yield []
        finally:
            self.requested.step = self.requested.batches = None


@dataclass(frozen=True)
class Collate:
    """Collates items with `function`. Given none, it returns the batch of the requested step."""

    requested: RequestedStep
    pass_from: Callable[[int], Iterator[Any]]
    function: Callable[[list[Any]], Any] | None

    def __call__(self, items: list[Any]) -> Any:
        requested = self.requested
        if len(items) or requested.step is None:
            return (self.function or default_collate)(items)
        requested.batches = requested.batches or self.pass_from(requested.step)
        return next(requested.batches)
