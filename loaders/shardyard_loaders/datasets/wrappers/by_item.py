"""Reading any map-style dataset through its `__getitem__`, with seeded global generators."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    Buckets,
    DatasetInfo,
    Identity,
    Request,
    Wrapper,
    with_sample_location,
)
from shardyard_loaders.datasets.transforms import (
    GENERATORS,
    TORCH,
    GlobalGenerator,
    draw_item_seed,
    isolated_generators,
)
from shardyard_loaders.datasets.wrappers.selection import combined_version
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError

FOREIGN = "torch:"
"""The start of the `Identity.kind` of a dataset whose class is not Shardyard's."""


class ByItem(Wrapper):
    """Takes its items from `dataset`, and all else from `inner`, which describes the same samples.

    Seeding Python's and NumPy's generators takes longer than reading a small item. So a generator
    is seeded only once the dataset has been seen to draw from it, and the batch in which that first
    happens is read again. The items are the same as if all generators were always seeded.

    Args:
        batched: Whether to call `__getitems__`. A dataset that draws gets one index at a time.
    """

    def __init__(self, dataset: Any, inner: BatchReader, *, batched: bool) -> None:
        super().__init__(inner, functions=inner.info.functions + 1, max_inline_batch=0)
        self._dataset = dataset
        self._batched = batched
        # torch's is the cheapest to seed, and code may read its seed without drawing from it.
        self._seeded: set[int] = set() if batched else {GENERATORS.index(TORCH)}
        """The positions in `GENERATORS` of those that are seeded for each item."""

    def read(self, request: Request, buffers: Buffers) -> Batch:
        items = self.items(request)
        try:
            return self.collate(items, buffers)
        except UsageError as error:
            error.add_note(f"The batch has the indices {request.indices.tolist()}.")
            raise

    def items(self, request: Request) -> list[Any]:
        with isolated_generators(self._dataset):
            while True:
                watched = [n for n in range(len(GENERATORS)) if n not in self._seeded]
                states = [GENERATORS[number].state() for number in watched]
                skipped, failure = len(request.skipped), None
                try:
                    items = self._read_items(request, [GENERATORS[n] for n in self._seeded])
                except Exception as error:  # it may come from a draw that was not seeded
                    failure = error
                changed = zip(watched, states, strict=True)
                if drawn := {n for n, state in changed if GENERATORS[n].state() != state}:
                    self._seeded = self._seeded | drawn | {GENERATORS.index(TORCH)}
                    del request.skipped[skipped:]
                elif failure:
                    raise failure
                else:
                    return items

    def ranges(self, request: Request) -> Iterable[Range]:
        # An indexed Shardyard dataset draws its own seed, which may decide the bytes that it reads.
        seeds = np.array(list(map(draw_item_seed, request.seeds.tolist())), np.uint64)
        return self.inner.ranges(Request(request.indices, seeds, None))

    def _read_items(self, request: Request, generators: Sequence[GlobalGenerator]) -> list[Any]:
        if self._batched and not generators:
            try:
                return self._call_getitems(request.indices.tolist())
            except Exception:
                pass  # reading one at a time finds the sample, and replaces it or names it
        dataset, batched = self._dataset, self._batched
        seeders = [generator.seed for generator in generators]

        def build(row: int, index: int, seed: int) -> Any:
            for seeder in seeders:
                seeder(seed)
            try:
                return self._call_getitems([index])[0] if batched else dataset[index]
            except SampleError as error:
                origin = self.origin(index)
                if f"key '{origin.key}'" in str(error):
                    raise
                raise with_sample_location(error, origin) from error
            except Exception as error:
                error.add_note(
                    f"{type(dataset).__name__} raised this for the index {index}. To leave such "
                    "a sample out, raise SkipSample, or give its key to the loader's `exclude`."
                )
                raise

        return request.map_rows(int, build)

    def _call_getitems(self, indices: list[int]) -> list[Any]:
        items = self._dataset.__getitems__(indices)
        if not isinstance(items, list | tuple) or len(items) != len(indices):
            raise UsageError(
                f"{type(self._dataset).__name__}.__getitems__ gave {items!r:.60}. Have it return "
                "a list with one item for each index, and collate them in a collate_fn."
            )
        return list(items)


class Description(BatchReader):
    """A reader that only describes samples. Their items come from a `ByItem` around it."""

    def read(self, request: Request, buffers: Buffers) -> Batch:
        raise NotImplementedError

    def ranges(self, request: Request) -> Iterable[Range]:
        return ()


class Numbered(Description):
    """Samples that are known by their indices, which are also their keys.

    Args:
        columns: Returns those of some columns that the dataset has; with None, all.
    """

    def __init__(
        self,
        kind: str,
        version: str,
        length: int,
        columns: Callable[[Sequence[str] | None], dict[str, Any]] | None = None,
    ) -> None:
        self.info = DatasetInfo(Identity(kind, {}), version, length, False, torch_collated=True)
        self._columns = columns

    def origin(self, index: int) -> Origin:
        name = self.info.identity.kind.removeprefix(FOREIGN)
        return Origin(str(index), name, f"{name}[{index}]")

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        keys = pa.array(np.arange(self.info.length)).cast(pa.large_string())
        others = self._columns(columns) if self._columns else {}
        return pa.table({"key": keys} | {n: each for n, each in others.items() if n != "key"})


class Concatenated(Description):
    """The samples of several datasets, one dataset after another."""

    def __init__(self, kind: str, parts: Sequence[BatchReader]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.info.length for part in parts)]
        self.info = DatasetInfo(
            Identity(kind, {}),
            combined_version(parts),
            self._starts[-1],
            remote=any(part.info.remote for part in parts),
            functions=max(part.info.functions for part in parts),
            torch_collated=any(part.info.torch_collated for part in parts),
        )

    def ranges(self, request: Request) -> Iterator[Range]:
        numbers = np.searchsorted(self._starts, request.indices, side="right") - 1
        for number in np.unique(numbers).tolist():
            if (part := self._parts[number]).info.remote:
                own = numbers == number
                indices = request.indices[own] - self._starts[number]
                yield from part.ranges(Request(indices, request.seeds[own], None))

    def origin(self, index: int) -> Origin:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number].origin(index - self._starts[number])

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        tables = [part.table(columns) for part in self._parts]
        try:
            return pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"The parts of {self.info.identity} have columns of different types ({error}). "
                "Give the loader an array in place of the column's name."
            ) from None

    def buckets(self) -> Buckets | None:
        found = [part.buckets() for part in self._parts]
        if not any(found):
            return None
        numbers: dict[str, int] = {}
        ids = []
        for part, own in zip(self._parts, found, strict=True):
            own = own or Buckets(np.zeros(part.info.length, np.int64), ["no bucket"])
            shared = [numbers.setdefault(name, len(numbers)) for name in own.names]
            ids.append(np.array(shared)[own.ids])
        return Buckets(np.concatenate(ids), list(numbers))


class NumberedKeys(Wrapper):
    """Replaces the keys of `inner` by its indices."""

    def origin(self, index: int) -> Origin:
        return self.inner.origin(index)._replace(key=str(index))

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        table = self.inner.table(columns)
        keys = Numbered("", "", len(table)).table(None)["key"]
        return table.set_column(table.column_names.index("key"), "key", keys)


def foreign_columns(dataset: Any, columns: Sequence[str] | None) -> dict[str, Any]:
    """Return the columns of a Hugging Face dataset, or torchvision's `targets` as `label`."""
    if hasattr(dataset, "column_names") and hasattr(dataset, "with_format"):
        names = [name for name in dataset.column_names if columns is None or name in columns]
        table = dataset.with_format("arrow", columns=names)[:] if names else {}
        return {name: table[name] for name in names}
    targets = getattr(dataset, "targets", None)
    if targets is None or (columns is not None and "label" not in columns):
        return {}
    try:
        labels = np.asarray(targets)
    except (ValueError, TypeError):  # such as the boxes of a detection dataset
        return {}
    return {"label": labels} if labels.shape == (len(dataset),) and labels.dtype != object else {}
