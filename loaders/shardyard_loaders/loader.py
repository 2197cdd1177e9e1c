"""The loader: the only object here that has a state."""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.datasets.base import Backend, Batch, Dataset
from shardyard_loaders.mix import Mix
from shardyard_loaders.pipeline.delivery import Delivery, Pipeline, Reader
from shardyard_loaders.pipeline.device import parse_device
from shardyard_loaders.pipeline.read_ahead import ReadPlan
from shardyard_loaders.ranks import (
    Agreement,
    Ranks,
    default_workers,
    find_ranks,
    warn_if_one_of_several_tasks,
)
from shardyard_loaders.sampling.epochs import Epochs
from shardyard_loaders.sampling.order import Shuffle
from shardyard_loaders.sampling.schedule import Schedule
from shardyard_loaders.state import SavedState, describe, describe_cursor
from shardyard_loaders.workers.processes import can_have_processes
from shardyard_store.errors import UsageError

log = logging.getLogger("shardyard")
_SKIPS_LOGGED = 20


@dataclass
class Stats:
    """What one rank's loader has delivered since it was made."""

    batches: int = 0
    samples: int = 0
    skipped: int = 0
    """Samples that could not be decoded, and were replaced."""
    wait_seconds: float = 0.0
    """The time that training spent in `next()`."""


@dataclass(frozen=True)
class _Sampler:
    set_epoch: Callable[[int], None]


class Loader:
    """Batches of a dataset or a `Mix` for one rank.

    The ranks' batches, joined in rank order, depend only on `seed` and on
    `batch_size * world_size`, and every rank takes `len(loader)` steps in an epoch.

    Args:
        batch_size: Samples in each rank's batch.
        shuffle: "blocks" has each place in the global batch read runs of neighbouring samples.
            It is for remote data that is far larger than the cache.
        drop_last: Whether to leave out a last, short global batch. It defaults to `shuffle`.
        steps_per_epoch: Cuts an endless stream of full batches into epochs of this length.
        rank: With `world_size`. They default to the process group's, else to torchrun's.
        workers: 0 reads in the caller's thread. It defaults to this rank's share of the CPUs, or
            to 0 for tiny batches of local data.
        backend: It defaults to the one that suits the dataset.
        device: Where batches are delivered. They are copied there ahead of their use.
        on_error: "skip" replaces an undecodable sample with another, and counts it in `stats`.
    """

    # Not a DataLoader: trainers would shard one of those again.

    batch_sampler = None  # Lightning reads this of any evaluation loader that has a `sampler`

    def __init__(
        self,
        dataset: Dataset | Mix,
        batch_size: int,
        *,
        shuffle: Shuffle = True,
        drop_last: bool | None = None,
        seed: int = 0,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        workers: int | None = None,
        backend: Backend | None = None,
        device: torch.device | str | int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        if not isinstance(dataset, Dataset | Mix):
            raise UsageError(
                f"Loader takes a Shardyard dataset, such as Images, or a Mix; not {dataset!r}."
            )
        check_choice("shuffle", shuffle, True, False, "blocks")
        check_choice("drop_last", drop_last, True, False, None)
        check_choice("backend", backend, "processes", "threads", None)
        check_choice("on_error", on_error, "raise", "skip")
        if steps_per_epoch is not None:
            steps_per_epoch = whole_number("steps_per_epoch", steps_per_epoch, least=1)
        sources = dataset._datasets if isinstance(dataset, Mix) else {"": dataset}
        weights = dataset._weights if isinstance(dataset, Mix) else None
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self._backend: Backend = backend or _best_backend(sources)
        self._device = parse_device(device)
        if workers is None:
            # Only workers keep a batch ready to be copied to a device ahead of its use.
            inline = not (backend or self._device) and _best_inline(sources, self.batch_size)
            workers = 0 if inline else default_workers()
        self._workers = whole_number("workers", workers, least=0)
        self._given_ranks = (rank, world_size)
        self._reader = Reader(
            tuple(sources), tuple(sources.values()), bool(shuffle), skip=on_error == "skip"
        )
        self._last_schedule = Schedule(
            names=tuple(sources),
            sizes=tuple(map(len, sources.values())),
            weights=tuple(weights.values()) if weights else None,
            global_batch=self.batch_size * self._ranks.world_size,
            seed=whole_number("seed", seed),
            shuffle=shuffle if shuffle == "blocks" else bool(shuffle),
            drop_last=bool(shuffle if drop_last is None else drop_last),
            steps_per_epoch=steps_per_epoch,
        )
        self._progress = Epochs(len(sources))
        self._stats = Stats()
        self._pipeline: Pipeline | None = None
        self._deliveries: Generator[Delivery, None, None] | None = None
        self._current_pass: object = None
        self._loaded: SavedState | None = None
        if find_ranks(rank, world_size) is None:
            warn_if_one_of_several_tasks()
        self._agreement = Agreement(
            describe(self._last_schedule, self._reader.datasets, self.batch_size)
        )
        self._agreement.announce(self._ranks)

    def __len__(self) -> int:
        """The steps in a whole epoch, also after a resume in the middle of one."""
        return self._schedule.length

    def __iter__(self) -> Iterator[Batch]:
        return _Pass(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._progress.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. After `load_state_dict`, its epoch keeps its place."""
        self._progress.choose(whole_number("epoch", epoch, least=0))

    @property
    def sampler(self) -> _Sampler:
        """Only for `sampler.set_epoch`, which is how trainers set the epoch."""
        return _Sampler(self.set_epoch)

    @property
    def stats(self) -> Stats:
        return replace(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered: plain JSON, and equal on every rank."""
        schedule = self._schedule
        place = self._progress.to_save(schedule)
        return SavedState.of(schedule, self._reader.datasets, place).model_dump(mode="json")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place, on any world size."""
        saved = SavedState.parse(state)
        saved.check_fits(self._schedule, self._reader.datasets)
        if find_ranks(*self._given_ranks) or saved.global_batch % self.batch_size:
            saved.check_global_batch(self._schedule)  # else a process group may yet make it fit
        self._abandon_deliveries()
        self._current_pass = None
        self._progress.restore(saved.place)
        self._loaded = saved
        self._agreement.forget_start(self._ranks)

    def close(self) -> None:
        """End the workers. Batches stay valid, and a later pass starts new workers."""
        self._abandon_deliveries()
        pipeline, self._pipeline = self._pipeline, None
        if pipeline and pipeline.owner == os.getpid():
            pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipeline": None, "_deliveries": None, "_current_pass": None}

    @property
    def _ranks(self) -> Ranks:
        # Asked anew each time: trainers start the process group after the loader is made.
        return find_ranks(*self._given_ranks) or Ranks(0, 1)

    @property
    def _schedule(self) -> Schedule:
        global_batch = self.batch_size * self._ranks.world_size
        if global_batch != self._last_schedule.global_batch:
            self._last_schedule = replace(self._last_schedule, global_batch=global_batch)
        return self._last_schedule

    def _begin_pass(self) -> object:
        self._agreement.check(self._ranks)
        if self._loaded:  # only now is the global batch certain: see `_ranks`
            self._loaded.check_global_batch(self._schedule)
            self._loaded = None
        self._abandon_deliveries()
        self._progress.begin_pass(self._schedule)
        self._agreement.begin_pass(self._ranks, describe_cursor(self._progress.place))
        self._current_pass = object()
        return self._current_pass

    def _next_batch(self) -> Batch:
        started = time.perf_counter()
        try:
            batch, skipped, after = next(self._deliveries or self._start_deliveries())
        except BaseException:
            # An interrupt can leave a message half read. Another `next()` starts clean, here.
            self.close()
            raise
        self._progress.advance(after)
        stats = self._stats
        for cause in skipped[: max(0, _SKIPS_LOGGED - stats.skipped)]:
            log.warning("A sample was replaced: %s", cause)
        stats.batches += 1
        stats.samples += len(batch["key"])
        stats.skipped += len(skipped)
        stats.wait_seconds += time.perf_counter() - started
        return batch

    def _start_deliveries(self) -> Generator[Delivery, None, None]:
        if self._pipeline is None or self._pipeline.owner != os.getpid():
            self._pipeline = Pipeline(self._reader, self._backend, self._workers, self._device)
        plan = ReadPlan(self._schedule, self._progress.place, *self._ranks)
        self._deliveries = self._pipeline.run(plan)
        return self._deliveries

    def _abandon_deliveries(self) -> None:
        deliveries, self._deliveries = self._deliveries, None
        if deliveries:
            deliveries.close()


class _Pass(Iterator[Batch]):
    """One pass. It takes its place at the first `next()`, since trainers call `iter()` early."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._token: object = None
        self._over = False
        self._taken = 0

    def __next__(self) -> Batch:
        loader = self._loader
        if self._token is None:
            self._token = loader._begin_pass()
            self._over = loader._progress.place.over
        if self._over:
            raise StopIteration
        if self._token is not loader._current_pass:
            raise UsageError(
                "This pass was ended by a newer one, or by load_state_dict. "
                "A loader has one place: for two passes at once, make two loaders."
            )
        if self._taken == 1:
            loader._agreement.check_start(loader._ranks)
        batch = loader._next_batch()
        self._taken += 1
        self._over = loader._progress.place.over
        return batch


def _best_inline(sources: Mapping[str, Dataset], batch_size: int) -> bool:
    return all(not each._remote and each._is_tiny(batch_size) for each in sources.values())


def _best_backend(sources: Mapping[str, Dataset]) -> Backend:
    wanted = any(each._backend == "processes" or each._transform for each in sources.values())
    return "processes" if wanted and can_have_processes() else "threads"
