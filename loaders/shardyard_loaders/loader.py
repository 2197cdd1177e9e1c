"""The loader. Datasets are stateless, so it alone tracks how far training has come."""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.reader import Backend, Batch, DatasetInfo
from shardyard_loaders.mix import Mix, sources_of
from shardyard_loaders.pipeline.delivery import Delivery, Pipeline, ReadJob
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
_MAX_SKIPS_LOGGED = 20


@dataclass
class Stats:
    """What one rank's loader has delivered since it was made."""

    batches: int = 0
    samples: int = 0
    skipped: int = 0
    """The number of samples that could not be decoded, and were replaced."""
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
        shuffle: "blocks" makes each slot of the global batch read runs of neighbouring samples.
            It is for remote data that is far larger than the cache.
        drop_last: Whether to leave out a last, short global batch. It defaults to `shuffle`.
        steps_per_epoch: Cuts an endless stream of full batches into epochs of this length.
        rank: Give it with `world_size`. Both default to the process group's, else to torchrun's.
        workers: 0 reads in the caller's thread. It defaults to this rank's share of the CPUs, or
            to 0 for tiny batches of local data.
        backend: The kind of workers. It defaults to the one that is fastest for the dataset.
        device: Where batches are delivered. They are copied there ahead of their use.
        on_error: "skip" replaces an undecodable sample with another, and counts it in `stats`.
    """

    # This is not a subclass of DataLoader, because trainers would shard that a second time.

    batch_sampler = None  # Lightning reads this on any evaluation loader that has a `sampler`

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
            steps_per_epoch = whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
        sources = sources_of(dataset)
        readers = tuple(reader_of(each.dataset) for each in sources.values())
        self._infos = infos = [reader.info for reader in readers]
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self._backend: Backend = backend or _best_backend(infos)
        self._device = parse_device(device)
        if workers is None:
            # Copying to a device ahead of time needs a batch that is ready, which takes workers.
            inline = not (backend or self._device) and _is_faster_inline(infos, self.batch_size)
            workers = 0 if inline else default_workers()
        self._workers = whole_number("workers", workers, minimum=0)
        self._given_ranks = (rank, world_size)
        self._job = ReadJob(tuple(sources), readers, bool(shuffle), skip_errors=on_error == "skip")
        self._cached_schedule = Schedule(
            names=tuple(sources),
            sizes=tuple(info.length for info in infos),
            weights=tuple(each.weight for each in sources.values() if each.weight) or None,
            global_batch=self.batch_size * self._ranks.world_size,
            seed=whole_number("seed", seed),
            shuffle=shuffle if shuffle == "blocks" else bool(shuffle),
            drop_last=bool(shuffle if drop_last is None else drop_last),
            steps_per_epoch=steps_per_epoch,
        )
        self._epochs = Epochs(len(sources))
        self._stats = Stats()
        self._pipeline: Pipeline | None = None
        self._deliveries: Generator[Delivery, None, None] | None = None
        self._current_pass: object = None
        self._unchecked_state: SavedState | None = None
        if find_ranks(rank, world_size) is None:
            warn_if_one_of_several_tasks()
        self._agreement = Agreement(describe(self._cached_schedule, self._infos, self.batch_size))
        self._agreement.announce(self._ranks)

    def __len__(self) -> int:
        """The number of steps in a whole epoch, even after resuming in the middle of one."""
        return self._schedule.length

    def __iter__(self) -> Iterator[Batch]:
        return _Pass(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epochs.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. The epoch of a loaded state resumes where it was."""
        self._epochs.set_epoch(whole_number("epoch", epoch, minimum=0))

    @property
    def sampler(self) -> _Sampler:
        """An object that has only `set_epoch`, which trainers call to set the epoch."""
        return _Sampler(self.set_epoch)

    @property
    def stats(self) -> Stats:
        return replace(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as plain JSON equal on all ranks."""
        schedule = self._schedule
        cursor = self._epochs.cursor_to_save(schedule)
        return SavedState.of(schedule, self._infos, cursor).model_dump(mode="json")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from a saved state, on any world size."""
        saved = SavedState.parse(state)
        saved.check_compatible(self._schedule, self._infos)
        # While the ranks are unknown, a later process group may still give the saved global batch.
        if find_ranks(*self._given_ranks) or saved.global_batch % self.batch_size:
            saved.check_global_batch(self._schedule)
        self._cancel_deliveries()
        self._current_pass = None
        self._epochs.restore(saved.cursor)
        self._unchecked_state = saved
        self._agreement.forget_start(self._ranks)

    def close(self) -> None:
        """Stop the workers. Batches stay valid, and a later pass starts new workers."""
        self._cancel_deliveries()
        pipeline, self._pipeline = self._pipeline, None
        if pipeline and pipeline.owner_pid == os.getpid():
            pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipeline": None, "_deliveries": None, "_current_pass": None}

    @property
    def _ranks(self) -> Ranks:
        # Not cached, because trainers start the process group after the loader is made.
        return find_ranks(*self._given_ranks) or Ranks(0, 1)

    @property
    def _schedule(self) -> Schedule:
        global_batch = self.batch_size * self._ranks.world_size
        if global_batch != self._cached_schedule.global_batch:
            self._cached_schedule = replace(self._cached_schedule, global_batch=global_batch)
        return self._cached_schedule

    def _begin_pass(self) -> object:
        """Move to the start of the next pass, and return a token that identifies the pass."""
        self._agreement.check(self._ranks)
        if self._unchecked_state:  # only now is the global batch certain: see `_ranks`
            self._unchecked_state.check_global_batch(self._schedule)
            self._unchecked_state = None
        self._cancel_deliveries()
        self._epochs.begin_pass(self._schedule)
        self._agreement.begin_pass(self._ranks, describe_cursor(self._epochs.cursor))
        self._current_pass = object()
        return self._current_pass

    def _next_batch(self) -> Batch:
        started = time.perf_counter()
        try:
            batch, skipped, after = next(self._deliveries or self._start_deliveries())
        except BaseException:
            # An interrupt can leave a worker's message half read. Close the workers, so that the
            # next `next()` starts new ones at this batch.
            self.close()
            raise
        self._epochs.advance(after)
        stats = self._stats
        for cause in skipped[: max(0, _MAX_SKIPS_LOGGED - stats.skipped)]:
            log.warning("A sample was replaced: %s", cause)
        stats.batches += 1
        stats.samples += len(batch["key"])
        stats.skipped += len(skipped)
        stats.wait_seconds += time.perf_counter() - started
        return batch

    def _start_deliveries(self) -> Generator[Delivery, None, None]:
        if self._pipeline is None or self._pipeline.owner_pid != os.getpid():
            self._pipeline = Pipeline(self._job, self._backend, self._workers, self._device)
        plan = ReadPlan(self._schedule, self._epochs.cursor, *self._ranks)
        self._deliveries = self._pipeline.run(plan)
        return self._deliveries

    def _cancel_deliveries(self) -> None:
        deliveries, self._deliveries = self._deliveries, None
        if deliveries:
            deliveries.close()


class _Pass(Iterator[Batch]):
    """The iterator of one pass. It starts at the first `next()`: trainers call `iter()` early."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._token: object = None
        self._finished = False
        self._taken = 0

    def __next__(self) -> Batch:
        loader = self._loader
        if self._token is None:
            self._token = loader._begin_pass()
            self._finished = loader._epochs.cursor.over
        if self._finished:
            raise StopIteration
        if self._token is not loader._current_pass:
            raise UsageError(
                "This pass was ended by a newer one, or by load_state_dict. "
                "A loader has one position: for two passes at once, make two loaders."
            )
        if self._taken == 1:
            loader._agreement.check_start(loader._ranks)
        batch = loader._next_batch()
        self._taken += 1
        self._finished = loader._epochs.cursor.over
        return batch


def _is_faster_inline(infos: Sequence[DatasetInfo], batch_size: int) -> bool:
    return all(not info.remote and batch_size <= info.max_inline_batch for info in infos)


def _best_backend(infos: Sequence[DatasetInfo]) -> Backend:
    wanted = any(info.backend == "processes" or info.uses_global_generators for info in infos)
    return "processes" if wanted and can_have_processes() else "threads"
