"""The one interface between the loader and a dataset. It is not public.

Users hold a `Dataset`. The loader, its pipeline, saved states and `trace` see only the dataset's
`BatchReader`, which they get from `reader_of`. A reader has its facts in `info`, and three methods:

    read(request, buffers)    the batch of some samples
    ranges(request)           the remote bytes that `read` will need, so they can be prefetched
    origin(index)             the files that a sample came from

A dataset that changes another one is a `Wrapper`, and overrides only what it changes:

    class Mirrored(Wrapper):
        def read(self, request, buffers):
            batch = self.inner.read(request, buffers)
            return batch | {"image": batch["image"].flip(-1)}

    Dataset(Mirrored(reader_of(images)))
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from shardyard_loaders.cache import Range
from shardyard_loaders.sampling.order import Indices, Seeds, derive
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError

Batch = dict[str, Any]
"""Tensors and lists with one row for each sample. Every batch has `key`."""
Backend = Literal["processes", "threads"]
Substitutes = Callable[[int, int], int]
"""Maps a sample's seed and an attempt number to the index of a sample that replaces it."""
F = TypeVar("F")
T = TypeVar("T")

_MAX_SUBSTITUTES = 100


class Identity(NamedTuple):
    """The class and arguments that reopen a dataset, as a saved state records them."""

    kind: str
    arguments: dict[str, Any]
    """The arguments that decide which sample has which index, as plain JSON."""

    def __str__(self) -> str:
        shown = (
            repr(v) if name == "data" else f"{name}={v!r}" for name, v in self.arguments.items()
        )
        return f"{self.kind}({', '.join(shown)})"


@dataclass(frozen=True)
class DatasetInfo:
    """What the loader knows about a dataset before it reads a sample."""

    identity: Identity
    version: str
    length: int
    remote: bool
    """Whether any of its bytes are behind a URL. Only then is `ranges` called."""
    backend: Backend = "processes"
    """The kind of worker that reads it fastest."""
    uses_global_generators: bool = False
    """Whether reading seeds the global random generators, as a user's transform needs.

    Threads share those generators with training, so worker threads cannot read such a dataset.
    """
    max_inline_batch: int = 0
    """Up to this size, reading a batch costs less than receiving it from a worker."""


@dataclass(frozen=True)
class Request:
    """The samples of one batch. A wrapper passes a changed copy on with `dataclasses.replace`."""

    indices: Indices
    seeds: Seeds
    """One for each sample. All of a sample's randomness must come from it, through `order.draw`."""
    substitutes: Substitutes
    """A wrapper that maps `indices` must map these too, or a sample that it hides may be read."""
    shuffled: bool = False
    skip_errors: bool = False
    """Whether a sample that cannot be decoded is replaced by a substitute."""
    skipped: list[str] = field(default_factory=list)
    """Collects the error of each replaced sample. Copies of the request share this list."""

    def __len__(self) -> int:
        return len(self.indices)

    def map_rows(self, fetch: Callable[[int], F], build: Callable[[int, F, int], T]) -> list[T]:
        """Return `build(row, fetch(index), seed)` for each row, and handle their SampleErrors.

        All rows are fetched before any is built. Decoding a row flushes the CPU's caches, so
        Python code that runs between two decodes takes three times as long.
        """
        fetched: list[F | SampleError] = []
        for index in self.indices.tolist():
            try:
                fetched.append(fetch(index))
            except SampleError as error:
                fetched.append(SampleError(str(error)))  # the original would keep this frame alive
        results = []
        for row, (sample, seed) in enumerate(zip(fetched, self.seeds.tolist(), strict=True)):
            try:
                if isinstance(sample, SampleError):
                    raise SampleError(str(sample))
                results.append(build(row, sample, seed))
            except SampleError as error:
                if not self.skip_errors:
                    fix = "Repair or remove the sample, or pass on_error='skip' to the loader."
                    raise SampleError(f"{error}. {fix}") from None
                self.skipped.append(str(error))
                results.append(self._build_substitute(fetch, build, row, seed))
        return results

    def _build_substitute(
        self, fetch: Callable[[int], F], build: Callable[[int, F, int], T], row: int, seed: int
    ) -> T:
        for attempt in range(_MAX_SUBSTITUTES):
            with suppress(SampleError):
                return build(row, fetch(self.substitutes(seed, attempt)), seed)
        raise SampleError(
            f"{self.skipped[-1]}. {_MAX_SUBSTITUTES} substitutes could not be decoded either, so "
            "the problem is with the dataset as a whole, or with its `columns`."
        )


class BatchReader(ABC):
    """Reads a fixed sequence of samples, a batch at a time. It keeps no position.

    Its methods may run in several threads at once, and in processes that got the reader by fork or
    by pickle. So open files lazily, and leave them out of the pickle.
    """

    # No method has a default, so `Wrapper` cannot be instantiated until it forwards a new one.

    info: DatasetInfo

    @abstractmethod
    def read(self, request: Request, buffers: Buffers) -> Batch:
        """Read a batch of at least one sample, with its large tensors allocated from `buffers`.

        Each row must depend only on its own index and seed. Raise SampleError for a sample that
        was read but cannot be decoded, and any other error when bytes cannot be read.
        """

    @abstractmethod
    def ranges(self, request: Request) -> Iterable[Range]:
        """List the remote bytes that `read` needs for `request`. This may download shard indexes.

        A range that is left out is still read, but the worker then waits for it.
        """

    @abstractmethod
    def origin(self, index: int) -> Origin:
        """Return a sample's key, shard and source file, without decoding the sample."""


class Wrapper(BatchReader):
    """A reader that forwards everything to `inner`. `changes` replace fields of its `info`."""

    def __init__(self, inner: BatchReader, **changes: Any) -> None:
        self.inner = inner
        self.info = replace(inner.info, **changes)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        return self.inner.read(request, buffers)

    def ranges(self, request: Request) -> Iterable[Range]:
        return self.inner.ranges(request)

    def origin(self, index: int) -> Origin:
        return self.inner.origin(index)


def random_substitutes(length: int) -> Substitutes:
    """Draw substitutes uniformly from a dataset of `length` samples."""
    return lambda seed, attempt: derive(seed, "substitute", attempt) % length


def index_batch(batch: Batch, rows: int | slice) -> Batch:
    """Take one item from a batch or, with a slice, a smaller batch."""
    return {name: values[rows] for name, values in batch.items()}
