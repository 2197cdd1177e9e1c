"""The objects that RAEv2's training code iterates: loaders of (images, conditioning) pairs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np
import torch
import torch.utils.data

from shardyard_loaders.compat.raev2.conditioning import Conditioned, as_pair
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.reader import Batch
from shardyard_loaders.loader import Loader
from shardyard_loaders.mix import Mix, checked_weight, sources_of
from shardyard_loaders.sampling.order import derive, permute
from shardyard_store.errors import UsageError

Pair = tuple[torch.Tensor, Any]

_EVALUATION_KEY = derive("evaluation")  # not the seed, so that all runs are evaluated alike


@dataclass(frozen=True)
class LoaderArguments:
    batch_size: int
    workers: int
    rank: int
    world_size: int
    shuffle: bool
    seed: int


class Pairs(torch.utils.data.Dataset[Pair]):
    """A map-style dataset of (image, conditioning) pairs, for evaluation code that indexes it.

    If `permuted`, the samples come in a fixed random order, so that the first N are a fair sample.
    """

    def __init__(self, dataset: Dataset, *, permuted: bool) -> None:
        self._dataset = dataset
        self._permuted = permuted

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: SupportsIndex) -> Pair:
        return _item_as_pair(self._dataset[self._look_up([index])[0]])

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Pair]:
        return list(map(_item_as_pair, self._dataset.__getitems__(self._look_up(indices))))

    def _look_up(self, indices: Sequence[SupportsIndex]) -> Sequence[SupportsIndex]:
        if not self._permuted:
            return indices
        samples = range(len(self))  # it resolves negative indices, and raises IndexError
        positions = np.array([samples[index] for index in indices], np.int64)
        return list(permute(positions, len(self), _EVALUATION_KEY))


def _item_as_pair(item: Batch) -> Pair:
    image, condition = as_pair(item)
    return image, condition.tolist() if isinstance(condition, torch.Tensor) else condition


class DataloaderResult:
    """The loader of one target, as returned by `prepare_unified_dataloader`."""

    def __init__(self, data: Conditioned | Mix, settings: LoaderArguments, name: str) -> None:
        self._data = data if isinstance(data, Mix) else Dataset(data)
        self._settings = settings
        self._name = name
        self._steps: int | None = None
        self._loader = self._make_loader(None)
        self.is_iterable = isinstance(data, Mix) or data.in_tars
        self.dataset_size = sum(len(each.dataset) for each in sources_of(self._data).values())
        self.batch_size = settings.batch_size
        if not isinstance(data, Mix):
            self.dataset = Pairs(Dataset(data), permuted=data.permuted)

    @property
    def loader(self) -> "DataloaderResult":
        return self

    @property
    def sampler(self) -> Any:
        return None if self.is_iterable else _Sampler(self)

    @property
    def virtual_epoch_steps(self) -> int | None:
        return self._steps

    @virtual_epoch_steps.setter
    def virtual_epoch_steps(self, steps: int | None) -> None:
        if steps == self._steps:
            return
        loader = self._make_loader(steps)
        state = self._loader.state_dict()
        endless = isinstance(self._data, Mix) or None not in (steps, self._steps)
        if endless and state["step"]:
            loader.load_state_dict(state)
        else:
            loader.set_epoch(self._loader.epoch)
        self._loader.close()
        self._loader, self._steps = loader, steps

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Pair]:
        return map(self._deliver, self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def close(self) -> None:
        self._loader.close()

    def _deliver(self, batch: Batch) -> Pair:
        return as_pair(batch)

    def _make_loader(self, steps: int | None) -> Loader:
        return Loader(self._data, steps_per_epoch=steps, **vars(self._settings))


@dataclass(frozen=True)
class _Sampler:
    """Forwards `set_epoch`, even after assigning `virtual_epoch_steps` has replaced the loader."""

    result: DataloaderResult

    def set_epoch(self, epoch: int) -> None:
        self.result.set_epoch(epoch)


class MixedDataloader(DataloaderResult):
    """Takes each step from one child, drawn by weight, and the same one on all ranks.

    The rank and the shuffling are those of the first child. The children share their workers.
    """

    def __init__(
        self,
        children: Sequence[DataloaderResult],
        weights: Sequence[float],
        batch_size: int,
        world_size: int,
        seed: int = 42,
    ) -> None:
        if not children or len(children) != len(weights):
            raise UsageError(
                f"A mix needs children, and a weight for each; it got {len(children)} children "
                f"and {len(weights)} weights."
            )
        self.weights = [checked_weight(f"child {n}", each) for n, each in enumerate(weights)]
        if not all(isinstance(child, DataloaderResult) for child in children):
            raise UsageError("The children of a mix must come from prepare_unified_dataloader.")
        self.children = list(children)
        self.child_names = [child._name for child in children]
        self.last_child_idx: int | None = None
        sources = {}
        for number, (child, weight) in enumerate(zip(children, self.weights, strict=True)):
            name, data = f"{number}:{child._name}", child._data
            if isinstance(data, Mix):  # a nested mix's sources split its weight
                nested = sources_of(data)
                total = sum(each.weight or 1 for each in nested.values())
                for inner, (dataset, share) in nested.items():
                    sources[f"{name}/{inner}"] = (dataset, weight * (share or 1) / total)
            else:
                sources[name] = (data, weight)
        settings = replace(
            children[0]._settings,
            batch_size=batch_size,
            world_size=world_size,
            seed=seed,
            workers=max(child._settings.workers for child in children),
        )
        super().__init__(Mix(sources), settings, "mix")
        self.world_size = world_size
        self.seed = seed

    @property
    def epoch(self) -> int:
        """The epoch that was set last or, if a pass has begun since, that of the pass."""
        return int(self.state_dict()["epoch"])

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def _deliver(self, batch: Batch) -> Pair:
        self.last_child_idx = int(batch["source"].partition(":")[0])
        return as_pair(batch)
