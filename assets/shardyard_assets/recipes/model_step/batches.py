"""Running a model in batches, while threads decode the next ones. The samples keep their order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.samples import ModelInput, Values
from shardyard_store.errors import SampleError, ShardyardError
from shardyard_store.io.processes import available_cpus

S = TypeVar("S", bound=ModelInput)

_BATCHES_AHEAD = 2
_MAX_HELD_BYTES = 256 << 20
"""The most bytes of results that wait for an earlier, partial batch before it is run anyway."""


class ModelError(ShardyardError):
    """The model cannot be loaded, fails, or returns something that cannot be stored."""


class Model(Protocol):
    def prepare(self, inputs: Values) -> Values:
        """Preprocess one sample. It is called in the decoding threads."""

    def group(self, inputs: Values) -> object:
        """A hashable value that is equal for the samples that may share a batch."""

    def run(self, keys: Sequence[str], samples: Sequence[Values]) -> list[Values]:
        """Return each sample's result."""


@dataclass
class _Slot(Generic[S]):
    """A sample's place in the order."""

    sample: S
    carried: Callable[[], Values] | None = None
    decoding: Future[Values] | None = None
    result: Values | None = None


class Batcher(Generic[S]):
    """Gives the samples of one shard their results. The model is loaded only if one needs it."""

    def __init__(self, job: ShardJob, load: Callable[[], Model], batch_size: int) -> None:
        self._job = job
        self._load = load
        self._model: Model | None = None
        self._batch_size = batch_size
        self._order: deque[_Slot[S]] = deque()
        self._waiting: dict[object, list[tuple[_Slot[S], Values]]] = {}
        self._held_bytes = 0

    def results(
        self, samples: Iterable[S], earlier: Callable[[S], Callable[[], Values] | None]
    ) -> Iterator[tuple[S, Values]]:
        """Yield each sample with its result, and reject those that cannot be decoded.

        `earlier` returns a function that reads a sample's earlier result, if it has one.
        """
        pool = ThreadPoolExecutor(_decoding_threads(), thread_name_prefix="decode")
        try:
            for slot in self._started(samples, earlier, pool):
                self._add(slot)
                yield from self._finished()
                while self._held_bytes > _MAX_HELD_BYTES:
                    self._run(next(iter(self._waiting)))
                    yield from self._finished()
        finally:
            pool.shutdown(cancel_futures=True)
        while self._waiting:
            self._run(next(iter(self._waiting)))
            yield from self._finished()

    def _started(
        self,
        samples: Iterable[S],
        earlier: Callable[[S], Callable[[], Values] | None],
        pool: ThreadPoolExecutor,
    ) -> Iterator[_Slot[S]]:
        """Yield each sample's slot, once the decoding of the next batches has been started."""
        ahead: deque[_Slot[S]] = deque()
        for sample in samples:
            slot = _Slot(sample, earlier(sample))
            if slot.carried is None:
                self._model = self._model or self._load()
                try:
                    slot.decoding = pool.submit(_prepared, self._model, sample.fetch())
                except SampleError as error:
                    reject(self._job, sample.origin.key, sample.origin.source, error)
                    continue
            ahead.append(slot)
            if len(ahead) > _BATCHES_AHEAD * self._batch_size:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()

    def _add(self, slot: _Slot[S]) -> None:
        if slot.decoding is None or self._model is None:
            self._order.append(slot)
            return
        try:
            inputs, slot.decoding = slot.decoding.result(), None
        except SampleError as error:
            reject(self._job, slot.sample.origin.key, slot.sample.origin.source, error)
            return
        self._order.append(slot)
        batch = self._waiting.setdefault(group := self._model.group(inputs), [])
        batch.append((slot, inputs))
        if len(batch) == self._batch_size:
            self._run(group)

    def _run(self, group: object) -> None:
        assert self._model
        slots, inputs = zip(*self._waiting.pop(group), strict=True)
        results = self._model.run([slot.sample.origin.key for slot in slots], inputs)
        for slot, result in zip(slots, results, strict=True):
            slot.result = result
            self._held_bytes += _size(result)
        self._job.computed += len(slots)

    def _finished(self) -> Iterator[tuple[S, Values]]:
        while self._order:
            slot = self._order[0]
            if slot.result is not None:
                self._held_bytes -= _size(result := slot.result)
            elif slot.carried:
                result = slot.carried()
            else:
                return
            self._order.popleft()
            yield slot.sample, result


def reject(job: ShardJob, key: str, source: str, error: SampleError) -> None:
    job.reject(key, source, f"key '{key}': {error}")


def _prepared(model: Model, decode: Callable[[], Values]) -> Values:
    return model.prepare(decode())


def _size(result: Values) -> int:
    return sum(getattr(value, "nbytes", 0) for value in result.values())


def _decoding_threads() -> int:
    """The worker's share of the CPUs, which an engine passes as its thread limit."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(limit)) if limit.isdigit() else available_cpus()
