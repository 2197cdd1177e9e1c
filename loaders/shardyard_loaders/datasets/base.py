"""What the loader asks of a dataset."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeVar

import numpy as np
import torch
import torch.utils.data

from shardyard_loaders.arguments import check_callable, whole_number
from shardyard_loaders.cache.remote_files import Range, fetch_now, has_prefetched, use_prefetched
from shardyard_loaders.sampling.order import Indices, Seeds, derive
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.workers.buffers import Buffers, FreshBuffers
from shardyard_store.errors import SampleError

Batch = dict[str, Any]
"""Tensors and lists with one entry for each sample. `key` is always among them."""
Backend = Literal["processes", "threads"]
F = TypeVar("F")
T = TypeVar("T")

_MOST_SUBSTITUTES = 100


class Identity(NamedTuple):
    """How to open the same samples again, as a saved state records it."""

    kind: str
    arguments: dict[str, Any]
    """Plain JSON: the arguments that decide which sample has which number."""


@dataclass
class Request:
    """The samples of one batch."""

    indices: Indices
    seeds: Seeds
    """One for each sample. All its randomness must come from this, through `order.draw`."""
    population: int
    """The dataset's length."""
    shuffled: bool = False
    skip: bool = False
    skipped: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.indices)

    def each(self, fetch: Callable[[int], F], build: Callable[[int, F, int], T]) -> list[T]:
        """`build(row, fetch(index), seed)` for each row, with a substitute where that is wanted.

        All rows are fetched first. Building one, as by decoding it, clears the CPU's caches, and
        Python that runs between two builds takes three times as long.
        """
        fetched: list[F | SampleError] = []
        for index in self.indices.tolist():
            try:
                fetched.append(fetch(index))
            except SampleError as error:
                fetched.append(SampleError(str(error)))  # its traceback would hold this frame
        results = []
        for row, (found, seed) in enumerate(zip(fetched, self.seeds.tolist(), strict=True)):
            try:
                if isinstance(found, SampleError):
                    raise SampleError(str(found))
                results.append(build(row, found, seed))
            except SampleError as error:
                if not self.skip:
                    cure = "Repair or remove the sample, or pass on_error='skip' to the loader."
                    raise SampleError(f"{error}. {cure}") from None
                self.skipped.append(str(error))
                results.append(self._substitute(fetch, build, row, seed))
        return results

    def _substitute(
        self, fetch: Callable[[int], F], build: Callable[[int, F, int], T], row: int, seed: int
    ) -> T:
        for attempt in range(_MOST_SUBSTITUTES):
            with suppress(SampleError):
                return build(
                    row, fetch(derive(seed, "substitute", attempt) % self.population), seed
                )
        raise SampleError(
            f"{self.skipped[-1]}. Nor could {_MOST_SUBSTITUTES} other samples be decoded in its "
            "place, so the fault lies with the dataset as a whole, or with its `columns`."
        )


class Dataset(torch.utils.data.Dataset[Batch], ABC):
    """A fixed sequence of samples, read a batch at a time.

    `_read` may run in several threads at once, and in processes that got the dataset by a fork or
    by pickle. So open files lazily, and leave them out of the pickle.

    The members with an underscore are for this package's loader, and may change.
    """

    _backend: Backend = "processes"
    """The kind of workers that measures best."""

    def __init__(
        self,
        identity: Identity,
        version: str,
        length: int,
        *,
        limit: int | None,
        transform: Callable[[Any], Any] | None = None,
        remote: bool = False,
    ) -> None:
        check_callable("transform", transform)
        if limit is not None:
            limit = whole_number("limit", limit, least=1)
            identity = Identity(identity.kind, identity.arguments | {"limit": limit})
        self._identity = identity
        self.version = version
        self._transform = transform
        self._remote = remote
        """Whether any of its bytes lie behind a URL."""
        self._length = min(length, limit or length)

    @abstractmethod
    def _read(self, request: Request, buffers: Buffers) -> Batch:
        """The batch for a request of at least one sample, its large tensors from `buffers`.

        Each row must depend on its own index and seed alone. Raise SampleError for a sample that
        was read but cannot be decoded, and any other error where bytes cannot be read.
        """

    def _ranges(self, indices: Indices, seeds: Seeds) -> Iterable[Range]:
        """The remote bytes that `_read` will ask for. It may wait for indexes, as that may."""
        return ()

    @abstractmethod
    def _origin(self, index: int) -> Origin: ...

    def _is_tiny(self, batch_size: int) -> bool:
        """Whether such a batch costs less to read than to take over from a worker."""
        return False

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Batch:
        request = Request(np.array([self._number(index)]), _draw_seed(), self._length)
        if self._remote and not has_prefetched():
            with use_prefetched(fetch_now(self._ranges(request.indices, request.seeds))):
                batch = self._read(request, FreshBuffers())
        else:
            batch = self._read(request, FreshBuffers())
        return {name: values[0] for name, values in batch.items()}

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Batch]:
        """torch's DataLoader asks for a batch's items together, so they can be fetched at once."""
        if not self._remote or not len(indices):
            return [self[index] for index in indices]
        with torch.random.fork_rng(devices=[]):  # each item will draw the same seed again
            seeds = np.concatenate([_draw_seed() for _ in indices])
        numbers = np.array([operator.index(index) for index in indices]) % self._length
        with use_prefetched(fetch_now(self._ranges(numbers, seeds))):
            return [self[index] for index in indices]

    def _number(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -self._length <= number < self._length:
            raise IndexError(f"Index {number} is outside a dataset of {self._length} samples.")
        return number % self._length

    def __repr__(self) -> str:
        kind, arguments = self._identity
        shown = (repr(v) if name == "data" else f"{name}={v!r}" for name, v in arguments.items())
        return f"{kind}({', '.join(shown)})"


def _draw_seed() -> Seeds:
    return torch.empty(1, dtype=torch.int64, device="cpu").random_().numpy().astype(np.uint64)
