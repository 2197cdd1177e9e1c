"""The one interface between the loader and a dataset. It is not public.

Users hold a `Dataset`. The loader, its pipeline, saved states and `trace` see only the dataset's
`BatchReader`, which they get from `reader_of`. A reader has its facts in `info`, and must define:

    read(request, buffers)    the batch of some samples
    ranges(request)           the remote bytes that `read` will need, so they can be prefetched
    origin(index)             the files that a sample came from

These have defaults:

    items(request)            the same samples, uncollated
    collate(items, buffers)   the batch of such items
    table(columns)            a row that describes each sample
    buckets()                 which samples may share a batch
    content_hashes()          what each sample holds or was computed from, which `Join` compares

A dataset that changes another one is a `Wrapper`, and overrides only what it changes:

    class Mirrored(Wrapper):
        def read(self, request, buffers):
            batch = self.inner.read(request, buffers)
            return batch | {"image": batch["image"].flip(-1)}

    Dataset(Mirrored(reader_of(images)))
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.collate import collate_as_torch, collate_items, keep_listed
from shardyard_loaders.sampling.order import Indices, Seeds, derive
from shardyard_loaders.storage.base import Named, SampleOrigin
from shardyard_loaders.workers.buffers import Buffers, FreshBuffers
from shardyard_store.errors import SampleError

Batch = dict[str, Any]
"""Tensors and lists with one row for each sample, and dicts of those. It has `key`.

A batch of a `torch_collated` dataset is whatever torch makes of its items.
"""
Backend = Literal["processes", "threads"]
Substitutes = Callable[[int, int], int]
"""Maps a sample's seed and an attempt number to the index of a sample that replaces it."""
F = TypeVar("F")
T = TypeVar("T")

_MAX_SUBSTITUTES = 100


class SkipSample(SampleError):
    """Raise this in a dataset's function to have the loader replace the sample, and count it."""

    def __init__(self, reason: object = "it was skipped") -> None:
        super().__init__(reason)


class Buckets(NamedTuple):
    """The groups of samples that can be stacked. A request must stay within one of them."""

    ids: npt.NDArray[np.integer[Any]]
    """For each sample, a position in `names`. A bucket may have no sample."""
    names: Sequence[str]


class Identity(NamedTuple):
    """The class and arguments that reopen a dataset, as a saved state records them."""

    kind: str
    arguments: dict[str, Any]
    """The arguments that decide which sample has which index, as plain JSON."""

    def __str__(self) -> str:
        if self.kind == "select":
            return f"{Identity(**self.arguments['of'])}.select(...)"
        if self.kind == "Join":
            parts = (f"{name!r}: {Identity(**each)}" for name, each in self.arguments["parts"])
            return f"Join({{{', '.join(parts)}}})"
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
    max_inline_batch: int = 0
    """Up to this size, reading a batch costs less than receiving it from a worker."""
    functions: int = 0
    """How many of the user's functions see each sample in turn. Each needs a seed of its own."""
    torch_collated: bool = False
    """Whether its batches are laid out as torch's DataLoader would, and may have no `key`."""
    deferred: object = None
    """The options of the `Deferred` field that its items can have. Equal ones can be stacked."""
    decodes_on_device: bool = False

    @property
    def uses_global_generators(self) -> bool:
        """Whether reading seeds the global random generators, as a user's function needs.

        Threads share those generators with training, so worker threads cannot read such a dataset.
        """
        return self.functions > 0


@dataclass(frozen=True)
class Request:
    """The samples of one batch. A wrapper passes a changed copy on with `dataclasses.replace`."""

    indices: Indices
    seeds: Seeds
    """Each sample's seed. All of its randomness must come from that, through `order.draw`."""
    substitutes: Substitutes | None
    """A wrapper that maps `indices` must map these too, or a sample that it hides may be read.

    With None, no sample is replaced: its SampleError is left for the caller to handle.
    """
    shuffled: bool = False
    skip_errors: bool = False
    """Whether a sample that cannot be decoded is replaced by a substitute."""
    skipped: list[str] = field(default_factory=list)
    """Collects the error of each replaced sample. Copies of the request share this list."""
    on_device: bool = False
    """Whether the result goes straight to the loader's device, so it may have `Deferred` fields."""

    def __len__(self) -> int:
        return len(self.indices)

    def alone(self, index: int, seed: int, *, on_device: bool = False) -> "Request":
        """Return a request for one sample, which will not be replaced."""
        seeds = np.array([seed], np.uint64)
        return Request(np.array([index]), seeds, None, self.shuffled, on_device=on_device)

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
                fetched.append(reworded(error, str(error)))  # `error` would keep this frame alive
        results = []
        for row, (sample, seed) in enumerate(zip(fetched, self.seeds.tolist(), strict=True)):
            try:
                if isinstance(sample, SampleError):
                    raise reworded(sample, str(sample))
                results.append(build(row, sample, seed))
            except SampleError as error:
                if self.substitutes is None:
                    raise
                if not (self.skip_errors or isinstance(error, SkipSample)):
                    fix = "Repair or remove the sample, or pass on_error='skip' to the loader."
                    raise SampleError(f"{error}. {fix}") from None
                self.skipped.append(str(error))
                was_skipped = isinstance(error, SkipSample)
                results.append(self._build_substitute(fetch, build, row, seed, was_skipped))
        return results

    def _build_substitute(
        self,
        fetch: Callable[[int], F],
        build: Callable[[int, F, int], T],
        row: int,
        seed: int,
        reseed: bool,
    ) -> T:
        assert self.substitutes
        for attempt in range(_MAX_SUBSTITUTES):
            # A function may skip because of what it drew, and would draw the same again.
            own_seed = derive(seed, "skipped", attempt) if reseed else seed
            try:
                return build(row, fetch(self.substitutes(seed, attempt)), own_seed)
            except SampleError as error:
                reseed = reseed or isinstance(error, SkipSample)
        raise SampleError(
            f"{self.skipped[-1]}. {_MAX_SUBSTITUTES} substitutes could not be decoded either, or "
            "were skipped, so the problem is with the dataset as a whole, or with its `columns`. "
            "To leave many samples out, use `select`."
        )


class BatchReader(ABC):
    """Reads a fixed sequence of samples, a batch at a time. It keeps no position.

    Its methods may run in several threads at once, and in processes that got the reader by fork or
    by pickle. So open files lazily, and leave them out of the pickle.
    """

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
    def origin(self, index: int) -> SampleOrigin:
        """Return a sample's key, shard and source file, without decoding the sample."""

    def items(self, request: Request) -> list[Any]:
        """Read each sample by itself, so that none is padded to another, or must match its size."""
        buffers = FreshBuffers()

        def read(row: int, index: int, seed: int) -> Batch:
            alone = request.alone(index, seed, on_device=request.on_device)
            return item_of(self.read(alone, buffers), 0)

        return request.map_rows(int, read)

    def collate(self, items: Sequence[Any], buffers: Buffers) -> Batch:
        """Make a batch of items, laid out as `read` does."""
        collate = collate_as_torch if self.info.torch_collated else collate_items
        batch: Batch = collate(items, buffers)
        return batch

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """Describe each sample by `key`, and by those of `columns` that exist; None means all.

        The result may have further columns. `tables.table_of` gives exactly the ones asked for.
        """
        keys = [self.origin(index).key for index in range(self.info.length)]
        return pa.table({"key": pa.array(keys, pa.string())})

    def buckets(self) -> Buckets | None:
        """Return each sample's bucket, or None if any samples may share a batch."""
        return None

    def content_hashes(self) -> "ContentHashes":
        return ContentHashes({}, {}, None)


class ContentHashes(NamedTuple):
    """Hashes with a row for each sample, by the name of an input such as `image` or `text`."""

    held: dict[str, pa.ChunkedArray]
    """Hashes of what the sample holds, except for the values in its table, which can be hashed."""
    computed_from: dict[str, pa.ChunkedArray]
    """Hashes of the inputs from which a model computed the sample."""
    first_ancestor: Callable[[], str | None] | None
    """Looks up the name of the dataset that first released the samples, if that can be known."""

    def changed(self, change: Callable[[pa.ChunkedArray], pa.ChunkedArray]) -> "ContentHashes":
        return self._replace(
            held={name: change(each) for name, each in self.held.items()},
            computed_from={name: change(each) for name, each in self.computed_from.items()},
        )


class Wrapper(BatchReader):
    """A reader that forwards everything to `inner`. `changes` replace fields of its `info`.

    With a smaller `length`, it keeps the first samples.
    """

    def __init__(self, inner: BatchReader, **changes: Any) -> None:
        self.inner = inner
        self.info = replace(inner.info, **changes)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        return self.inner.read(request, buffers)

    def ranges(self, request: Request) -> Iterable[Range]:
        return self.inner.ranges(request)

    def origin(self, index: int) -> SampleOrigin:
        return self.inner.origin(index)

    def items(self, request: Request) -> list[Any]:
        return super().items(request) if self._changes_batches else self.inner.items(request)

    def collate(self, items: Sequence[Any], buffers: Buffers) -> Batch:
        if self._changes_batches:
            return super().collate(items, buffers)
        return self.inner.collate(items, buffers)

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        return self.inner.table(columns).slice(0, self.info.length)

    def buckets(self) -> Buckets | None:
        buckets = self.inner.buckets()
        return buckets and buckets._replace(ids=buckets.ids[: self.info.length])

    def content_hashes(self) -> ContentHashes:
        return self.inner.content_hashes().changed(lambda each: each.slice(0, self.info.length))

    @property
    def _changes_batches(self) -> bool:
        return type(self).read is not Wrapper.read


def random_substitutes(length: int) -> Substitutes:
    """Draw substitutes uniformly from a dataset of `length` samples."""
    return lambda seed, attempt: derive(seed, "substitute", attempt) % length


def reworded(error: SampleError, message: str) -> SampleError:
    """Return an error with another message, which the loader handles as it would `error`."""
    return SkipSample(message) if isinstance(error, SkipSample) else SampleError(message)


def with_sample_location(error: SampleError, sample: Named) -> SampleError:
    """Prefix a decoder's error with the sample's shard and key."""
    return reworded(error, f"{sample.shard}, key '{sample.key}': {error}")


def index_batch(batch: Batch, rows: int | slice) -> Batch:
    """Take one item from a batch or, with a slice, a smaller batch."""
    return {
        name: index_batch(values, rows) if isinstance(values, dict) else values[rows]
        for name, values in batch.items()
    }


def item_of(batch: Batch, row: int) -> Batch:
    """Take one item from a batch. An array that the batch lists is listed in later batches too."""
    item = index_batch(batch, row)
    for name, values in batch.items():
        if isinstance(values, list):
            keep_listed(item[name])
    return item
