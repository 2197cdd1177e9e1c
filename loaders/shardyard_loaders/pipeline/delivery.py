"""From a rank's shares to finished batches, in order, with the workers kept busy."""

import os
import warnings
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardyard_loaders.cache.prefetched import Prefetched
from shardyard_loaders.cache.remote_files import use_prefetched
from shardyard_loaders.datasets.base import Backend, Batch, Dataset, Request
from shardyard_loaders.pipeline.device import Moved, Mover
from shardyard_loaders.pipeline.read_ahead import ReadAhead, ReadPlan
from shardyard_loaders.sampling.schedule import Cursor
from shardyard_loaders.sampling.shares import Share
from shardyard_loaders.workers.base import Inline, Ticket, Workers
from shardyard_loaders.workers.buffers import Buffers
from shardyard_loaders.workers.processes import Processes
from shardyard_loaders.workers.threads import Threads
from shardyard_store.errors import UsageError

# One task to work on and one waiting, so that a worker never waits for the training loop.
_TASKS_PER_WORKER = 2


class Delivery(NamedTuple):
    batch: Batch
    skipped: list[str]
    """Why each sample that was replaced could not be decoded."""
    after: Cursor


@dataclass(frozen=True)
class Reader:
    """The job of a loader's workers."""

    names: tuple[str, ...]
    datasets: tuple[Dataset, ...]
    shuffled: bool
    skip: bool

    def __call__(
        self, task: tuple[Share, Prefetched | None], buffers: Buffers
    ) -> tuple[Batch, list[str]]:
        share, parcel = task
        dataset = self.datasets[share.source]
        request = Request(share.indices, share.seeds, len(dataset), self.shuffled, self.skip)
        with use_prefetched(parcel):
            batch = dataset._read(request, buffers)
        if share.empty:
            batch = {name: values[:0] for name, values in batch.items()}
        if name := self.names[share.source]:
            if "source" in batch:
                raise UsageError(
                    f"'{name}' has a column 'source', where a Mix puts its own. Rename the column."
                )
            batch["source"] = name
        return batch, [] if share.empty else request.skipped


class Pipeline:
    """The workers of one loader. They last from pass to pass."""

    def __init__(
        self, reader: Reader, backend: Backend, workers: int, device: torch.device | None
    ) -> None:
        self.owner = os.getpid()
        self._depth = _TASKS_PER_WORKER * workers
        self._inline = Inline(reader)
        self._workers: Workers = self._inline
        self._read_inline: set[int] = set()
        if workers and backend == "processes":
            self._workers = Processes(reader, workers)
        elif workers:
            self._workers = Threads(reader, workers)
            self._read_inline = {n for n, each in enumerate(reader.datasets) if each._transform}
        if self._read_inline:
            warnings.warn(
                "A transform draws from the global generators, which threads share with training, "
                "so its dataset is read in the training thread. Use backend='processes' for speed.",
                stacklevel=2,
            )
        self._ahead: ReadAhead | None = None
        if any(each._remote for each in reader.datasets):
            self._ahead = ReadAhead(reader.datasets, apart=isinstance(self._workers, Processes))
        self._mover = Mover(device) if device else None

    def run(self, plan: ReadPlan) -> Generator[Delivery, None, None]:
        pending: deque[tuple[Ticket, Cursor]] = deque()
        arrivals = self._ahead.run(plan) if self._ahead else _AtOnce(plan)

        def fill(*, wait: bool = False) -> bool:
            """Give the workers what has been fetched, and say whether they have any work."""
            while len(pending) < max(1, self._depth):
                if (arrival := arrivals.take(wait=wait and not pending)) is None:
                    break
                share, parcel, after = arrival
                workers = self._inline if share.source in self._read_inline else self._workers
                pending.append((workers.submit((share, parcel)), after))
            return bool(pending)

        def take() -> Delivery:
            ticket, after = pending.popleft()
            batch, skipped = ticket.result()
            fill()
            return Delivery(batch, skipped, after)

        def start_move(mover: Mover) -> tuple[Future[Moved], list[str], Cursor]:
            batch, skipped, after = take()
            return mover.start(batch), skipped, after

        try:
            if (mover := self._mover) is None:
                while fill(wait=True):
                    yield take()
                return
            moving: deque[tuple[Future[Moved], list[str], Cursor]] = deque()
            while moving or fill(wait=True):
                move, skipped, after = moving.popleft() if moving else start_move(mover)
                try:
                    # Waiting for the next batch would hold back the one that is ready.
                    if pending and pending[0][0].done():
                        moving.append(start_move(mover))
                except Exception:
                    yield Delivery(mover.finish(move), skipped, after)  # it came before the fault
                    raise
                yield Delivery(mover.finish(move), skipped, after)
        finally:
            for ticket, _ in pending:
                ticket.cancel()

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._workers.close()
        if self._mover:
            self._mover.close()


class _AtOnce(NamedTuple):
    """Stands for `Arrivals` where all data is local."""

    plan: ReadPlan

    def take(self, *, wait: bool) -> tuple[Share, None, Cursor] | None:
        step = next(self.plan.rest_of_epoch, None)
        return None if step is None else (step[0], None, step[1])
