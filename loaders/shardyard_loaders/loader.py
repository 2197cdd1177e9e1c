"""The loader. Datasets are stateless, so it alone tracks how far training has come."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.context import BaseContext
from typing import Any, Literal, Never, Self

import torch

from shardyard_loaders.arguments import (
    check_callable,
    check_choice,
    check_none_unknown,
    parse_start_method,
    parse_timeout,
    whole_number,
)
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.datasets.changes import Snapshot
from shardyard_loaders.datasets.images.device_decoder import device_decoder, import_nvimgcodec
from shardyard_loaders.datasets.reader import Backend, DatasetInfo
from shardyard_loaders.datasets.sampling_options import check_sources, parse_sources
from shardyard_loaders.mix import per_of, sources_of
from shardyard_loaders.pipeline.delivery import Delivery, Pipeline, PipelineSettings
from shardyard_loaders.pipeline.device import parse_device, with_index
from shardyard_loaders.pipeline.read_ahead import ReadPlan
from shardyard_loaders.pipeline.reading import CollateFunction, ReadJob
from shardyard_loaders.pipeline.tracing import trace_step
from shardyard_loaders.pipeline.trainers import BatchSampler, Collate, RequestedStep
from shardyard_loaders.ranks import (
    Agreement,
    Ranks,
    default_workers,
    find_ranks,
    warn_if_one_of_several_tasks,
)
from shardyard_loaders.sampling.epochs import Epochs
from shardyard_loaders.sampling.order import Shuffle
from shardyard_loaders.sampling.schedule import Per, Schedule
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
    """The number of samples that were replaced, because of a decoding error or SkipSample."""
    wait_seconds: float = 0.0
    """The time that training spent in `next()`."""


@dataclass(frozen=True)
class _Sampler:
    set_epoch: Callable[[int], None]


class Loader:
    """Batches of any map-style dataset, or of a `Mix`, for one rank.

    The ranks' batches, joined in rank order, depend only on `seed` and on
    `batch_size * world_size`, and every rank takes `len(loader)` steps in an epoch.

    Args:
        batch_size: Samples in each rank's batch.
        shuffle: "blocks" makes each slot of the global batch read runs of neighbouring samples.
            It is for remote data that is far larger than the cache.
        drop_last: Whether to leave out a last, short global batch. It defaults to `shuffle`.
        steps_per_epoch: Cuts an endless stream of full batches into epochs of this length.
        weights: One for each sample, a column of the table, or "balanced" by label. An epoch is
            then `len(dataset)` draws with replacement.
        repeats: Each drawn sample comes this many times running, with other randomness.
        group_by: A column of the table, or an id for each sample. A global batch holds one group.
        exclude: The keys of samples that get a substitute. All others keep their places.
            For a `Mix`, this, `weights` and `group_by` may be dicts by source.
        collate_fn: Makes a batch of a list of items, in the workers.
        rank: Give it with `world_size`. Both default to the process group's, else to torchrun's.
        workers: 0 reads in the caller's thread. It defaults to this rank's share of the CPUs, or
            to 0 for tiny batches of local data.
        backend: The kind of workers. It defaults to the one that is fastest for the dataset.
        multiprocessing_context: How worker processes start: a context, or the name of its method.
        timeout: Seconds to wait for a worker before raising. Without it, a long wait is warned of.
        device: Where batches are delivered. They are copied there ahead of their use.
        on_error: "skip" replaces an undecodable sample with another, and counts it in `stats`.
    """

    # This is not a subclass of DataLoader, because trainers would shard that a second time.

    prefetch_factor = None  # for the DataLoader that Accelerate makes: see `pipeline.trainers`

    def __init__(
        self,
        dataset: Any,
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
        collate_fn: CollateFunction | None = None,
        weights: Any = None,
        repeats: int = 1,
        group_by: Any = None,
        exclude: Iterable[str] | Mapping[str, Iterable[str]] | None = None,
        timeout: float | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        **unknown: Never,
    ) -> None:
        check_none_unknown(unknown)
        check_callable("collate_fn", collate_fn)
        check_choice("shuffle", shuffle, True, False, "blocks")
        check_choice("drop_last", drop_last, True, False, None)
        check_choice("backend", backend, "processes", "threads", None)
        check_choice("on_error", on_error, "raise", "skip")
        if steps_per_epoch is not None:
            steps_per_epoch = whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        mixed = sources_of(dataset)
        readers = {name: reader_of(each.dataset) for name, each in mixed.items()}
        self._sources = parse_sources(readers, weights, group_by, exclude)
        populations = tuple(source.population for source in self._sources)
        infos = [reader.info for reader in readers.values()]
        target = _choose_device(infos, device)
        self._decodes_on_device = any(info.decodes_on_device for info in infos)
        self._job = ReadJob(
            tuple(readers),
            tuple(readers.values()),
            populations,
            shuffled=bool(shuffle),
            skip_errors=on_error == "skip",
            collate_fn=collate_fn,
            on_device=target is not None and _can_defer(infos, collate_fn, per_of(dataset)),
        )
        self._settings = _choose_settings(
            self._job, self.batch_size, backend, workers, multiprocessing_context, timeout, target
        )
        self._default_workers = workers is None
        self._given_ranks = (rank, world_size)
        self._use_schedule(
            Schedule(
                names=tuple(readers),
                populations=populations,
                weights=tuple(each.weight for each in mixed.values() if each.weight) or None,
                global_batch=self.batch_size * self._ranks.world_size,
                seed=whole_number("seed", seed),
                shuffle=shuffle if shuffle == "blocks" else bool(shuffle),
                drop_last=bool(shuffle if drop_last is None else drop_last),
                steps_per_epoch=steps_per_epoch,
                repeats=whole_number("repeats", repeats, minimum=1),
                per=per_of(dataset),
            )
        )
        self._epochs = Epochs(len(readers))
        self._stats = Stats()
        self._pipeline: Pipeline | None = None
        self._snapshot: Snapshot | None = None
        self._datasets = [each.dataset for each in mixed.values()]
        self._deliveries: Generator[Delivery, None, None] | None = None
        self._current_pass: object = None
        self._unchecked_state: SavedState | None = None
        self._skipped_global_batch: int | None = None
        self._requested_step = RequestedStep()
        if find_ranks(rank, world_size) is None:
            warn_if_one_of_several_tasks()
        self._agreement = Agreement(describe(self._cached_schedule, self._sources, self.batch_size))
        self._agreement.announce(self._ranks)

    def __len__(self) -> int:
        """The number of steps in a whole epoch, even after resuming in the middle of one."""
        return self._schedule.length

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epochs.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. The epoch of a loaded state resumes where it was."""
        self._epochs.set_epoch(whole_number("epoch", epoch, minimum=0))

    def skip(self, steps: int) -> None:
        """Move on by `steps` steps without reading them, in the current pass or before the next.

        The result is that of loading the state that would be saved after those steps.
        """
        if not whole_number("steps", steps, minimum=0):
            return
        self._check_global_batch()
        self._cancel_deliveries()
        self._epochs.skip(self._schedule, int(steps))
        self._skipped_global_batch = self._schedule.global_batch
        self._agreement.forget_start(self._ranks)

    def trace(self, step: int = 0) -> dict[str, Any]:
        """List a global batch as `shardyard trace --json` does: 0 is the next, and -1 the last."""
        self._check_global_batch()
        cursor, readers = self._epochs.cursor_to_save(self._schedule), self._job.readers
        step = whole_number("step", step)
        return trace_step(self._schedule, cursor, step, readers.__getitem__).as_json()

    @property
    def sampler(self) -> _Sampler:
        """An object that has only `set_epoch`, which trainers call to set the epoch."""
        return _Sampler(self.set_epoch)

    @property
    def batch_sampler(self) -> Any:
        """With `collate_fn`, this serves Accelerate's `skip_first_batches`. It holds no indices."""
        own = BatchSampler(self._requested_step, self.__len__, self.set_epoch)
        return vars(self).get("batch_sampler", own)

    @batch_sampler.setter
    def batch_sampler(self, value: Any) -> None:
        vars(self)["batch_sampler"] = value

    @property
    def collate_fn(self) -> CollateFunction:
        """A function that collates items with the one that was given, or else as torch does."""
        return Collate(self._requested_step, self._pass_from, self._job.collate_fn)

    @property
    def stats(self) -> Stats:
        return replace(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as plain JSON equal on all ranks."""
        schedule = self._schedule
        cursor = self._epochs.cursor_to_save(schedule)
        return SavedState.of(schedule, self._sources, cursor, self._decoder()).as_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from a saved state, on any world size."""
        saved = SavedState.parse(state)
        saved.check_compatible(self._schedule, self._sources)
        # While the ranks are unknown, a later process group may still give the saved global batch.
        if find_ranks(*self._given_ranks) or saved.global_batch % self.batch_size:
            saved.check_global_batch(self._schedule)
        if saved.decoder != (decoder := self._decoder()):
            warnings.warn(
                f"The state's JPEGs were decoded by {saved.decoder or 'the workers'}, and this "
                f"loader's are by {decoder or 'the workers'}. The same samples and crops follow, "
                "with slightly different pixels.",
                stacklevel=2,
            )
        self._cancel_deliveries()
        self._current_pass = None
        self._epochs.restore(saved.cursor)
        self._unchecked_state, self._skipped_global_batch = saved, None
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
        running = dict.fromkeys(["_pipeline", "_snapshot", "_deliveries", "_current_pass"])
        return vars(self) | running | {"_requested_step": RequestedStep()}

    @property
    def _ranks(self) -> Ranks:
        # Not cached, because trainers start the process group after the loader is made.
        return find_ranks(*self._given_ranks) or Ranks(0, 1)

    @property
    def _schedule(self) -> Schedule:
        global_batch = self.batch_size * self._ranks.world_size
        if global_batch != self._cached_schedule.global_batch:
            self._use_schedule(replace(self._cached_schedule, global_batch=global_batch))
        return self._cached_schedule

    def _decoder(self) -> str | None:
        """Name what decodes JPEGs on the device, if anything does."""
        device = self._settings.device
        if device and self._decodes_on_device and self._job.on_device:
            return device_decoder(with_index(device)).name
        return None

    def _use_schedule(self, schedule: Schedule) -> None:
        check_sources(self._sources, schedule)
        self._cached_schedule = schedule

    def _check_global_batch(self) -> None:
        """Check a loaded state or a skip against the global batch, which `_ranks` may change."""
        if self._unchecked_state:
            self._unchecked_state.check_global_batch(self._schedule)
        if self._skipped_global_batch not in (None, self._schedule.global_batch):
            raise UsageError(
                f"skip counted steps of {self._skipped_global_batch} samples, but the global batch "
                f"is {self._schedule.global_batch}. Call skip after the process group has started."
            )

    def _pass_from(self, step: int) -> Iterator[Any]:
        """Return the next pass, without the first `step` steps of its epoch."""
        self._epochs.start_at_step(self._schedule, step)
        return iter(self)

    def _begin_pass(self) -> object:
        """Move to the start of the next pass, and return a token that identifies the pass."""
        self._agreement.check(self._ranks)
        self._check_global_batch()
        self._unchecked_state = self._skipped_global_batch = None
        self._cancel_deliveries()
        self._follow_changed_datasets()
        self._epochs.begin_pass(self._schedule)
        self._agreement.begin_pass(self._ranks, describe_cursor(self._epochs.cursor))
        self._current_pass = object()
        return self._current_pass

    def _follow_changed_datasets(self) -> None:
        """Stop the workers if their copies of a dataset are outdated. The pass starts new ones."""
        for dataset, reader in zip(self._datasets, self._job.readers, strict=True):
            if len(dataset) != reader.info.length:
                raise UsageError(
                    f"The {type(dataset).__name__} had {reader.info.length:,} samples when the "
                    f"loader was made, and now has {len(dataset):,}. Make a new loader."
                )
        if self._snapshot and self._snapshot != Snapshot(self._datasets):
            self.close()

    def _next_batch(self) -> Any:
        started = time.perf_counter()
        try:
            batch, samples, skipped, after = next(self._deliveries or self._start_deliveries())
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
        stats.samples += samples
        stats.skipped += len(skipped)
        stats.wait_seconds += time.perf_counter() - started
        return batch

    def _start_deliveries(self) -> Generator[Delivery, None, None]:
        if self._pipeline is None or self._pipeline.owner_pid != os.getpid():
            if self._default_workers and self._settings.workers:
                # The process group, which counts this node's ranks, may be newer than the loader.
                self._settings = replace(self._settings, workers=default_workers())
            self._snapshot = Snapshot(self._datasets)
            self._pipeline = Pipeline(self._job, self._settings)
        plan = ReadPlan(self._schedule, self._epochs.cursor, *self._ranks)
        self._deliveries = self._pipeline.run(plan)
        return self._deliveries

    def _cancel_deliveries(self) -> None:
        deliveries, self._deliveries = self._deliveries, None
        if deliveries:
            deliveries.close()


class _Pass(Iterator[Any]):
    """The iterator of one pass. It starts at the first `next()`: trainers call `iter()` early."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._token: object = None
        self._owner_pid = 0
        self._epoch = 0
        self._finished = False
        self._taken = 0

    def __next__(self) -> Any:
        loader = self._loader
        if self._token is None:
            self._token, self._owner_pid = loader._begin_pass(), os.getpid()
            self._epoch = loader._epochs.cursor.epoch
        is_current, cursor = self._token is loader._current_pass, loader._epochs.cursor
        # `skip` may have led past the end of the epoch.
        self._finished |= is_current and (cursor.over or cursor.epoch != self._epoch)
        if self._finished:
            raise StopIteration
        if self._owner_pid != os.getpid():
            raise UsageError(
                f"This iterator belongs to the process {self._owner_pid}, and a forked child has "
                "none of its workers. Make a new one with iter(loader). To go on from the same "
                "step, first call loader.load_state_dict(loader.state_dict())."
            )
        if not is_current:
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


def _choose_device(
    infos: Sequence[DatasetInfo], given: torch.device | str | int | None
) -> torch.device | None:
    """Return the device that batches are moved to, or None if they need no moving."""
    device = parse_device(given)
    if not any(info.decodes_on_device for info in infos):
        return None if device and device.type == "cpu" else device
    if device is None or device.type not in ("cuda", "cpu"):
        raise UsageError(
            f"decode='gpu' decodes on the loader's device, but device={given!r}. "
            "Pass device='cuda', or device='cpu' to try it without a GPU."
        )
    import_nvimgcodec()
    return device


def _can_defer(infos: Sequence[DatasetInfo], collate_fn: object, per: Per) -> bool:
    """Whether readers may leave work to the device. It never depends on a batch's samples."""
    first = infos[0].deferred
    alike = first is not None and all(i.deferred == first and not i.functions for i in infos)
    can = collate_fn is None and (per == "batch" or alike)
    if any(i.decodes_on_device and (not can or (i.deferred and i.functions)) for i in infos):
        warnings.warn(
            "decode='gpu' has no effect under `map`, a `collate_fn` or your own `__getitem__`, or "
            "in a Mix per sample whose sources differ in their options. The workers decode there.",
            stacklevel=3,
        )
    return can


def _choose_settings(
    job: ReadJob,
    batch_size: int,
    backend: Backend | None,
    workers: int | None,
    context: BaseContext | str | None,
    timeout: float | None,
    target: torch.device | None,
) -> PipelineSettings:
    """Validate the arguments that choose the workers, and fill in those that were left out."""
    method, timeout = parse_start_method(context), parse_timeout(timeout)
    if method and backend == "threads":
        raise UsageError(
            "multiprocessing_context starts processes, so it has no meaning with "
            "backend='threads'. Leave one of them out."
        )
    if method:
        backend = "processes"
    if workers is None:
        # Copying to a device ahead of time needs a batch that is ready, which takes workers.
        needed = backend or target or timeout or job.collate_fn
        infos = [reader.info for reader in job.readers]
        workers = 0 if not needed and _is_faster_inline(infos, batch_size) else default_workers()
    workers = whole_number("workers", workers, minimum=0)
    if timeout and not workers:
        warnings.warn(
            "With workers=0, timeout cannot interrupt the reading of a batch.", stacklevel=3
        )
    return PipelineSettings(backend or _best_backend(job), workers, method, timeout, target)


def _is_faster_inline(infos: Sequence[DatasetInfo], batch_size: int) -> bool:
    return all(not info.remote and batch_size <= info.max_inline_batch for info in infos)


def _best_backend(job: ReadJob) -> Backend:
    wanted = any(
        reader.info.backend == "processes" or job.uses_global_generators(source)
        for source, reader in enumerate(job.readers)
    )
    return "processes" if wanted and can_have_processes() else "threads"
