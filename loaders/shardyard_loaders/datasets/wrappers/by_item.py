"""Reading any map-style dataset through its `__getitem__`, with seeded global generators."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch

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
    draw_item_seed,
    generator_seeds,
    generator_states,
    isolated_generators,
    seed_generators,
    set_generator_seeds,
)
from shardyard_loaders.datasets.wrappers.selection import combined_version
from shardyard_loaders.storage.base import SampleOrigin
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError

FOREIGN = "torch:"
"""The start of the `Identity.kind` of a dataset whose class is not Shardyard's."""


class ByItem(Wrapper):
    """Takes its items from `dataset`, and all else from `inner`, which describes the same samples.

    Args:
        batched: Whether to call `__getitems__`. Once it has drawn a random number, it gets one
            index at a time, so that each item can have its own seed.
    """

    def __init__(self, dataset: Any, inner: BatchReader, *, batched: bool) -> None:
        super().__init__(inner, functions=inner.info.functions + 1, max_inline_batch=0)
        self._dataset = dataset
        self._batched = batched
        self._takes_whole_batches = batched

    def read(self, request: Request, buffers: Buffers) -> Batch:
        items = self.items(request)
        try:
            return self.collate(items, buffers)
        except UsageError as error:
            error.add_note(f"The batch has the indices {request.indices.tolist()}.")
            raise

    def items(self, request: Request) -> list[Any]:
        with isolated_generators(self._dataset):
            if self._takes_whole_batches and (items := self._read_whole(request)):
                return items
            return self._read_each(request)

    def ranges(self, request: Request) -> Iterable[Range]:
        # An indexed Shardyard dataset draws its own seed, which may decide the bytes that it reads.
        seeds = np.array(list(map(draw_item_seed, request.seeds.tolist())), np.uint64)
        return self.inner.ranges(Request(request.indices, seeds, None))

    def _read_whole(self, request: Request) -> list[Any] | None:
        """Call `__getitems__` once. Return None if it drew a random number, or failed."""
        # With one fixed seed, code that reads a generator without advancing it repeats too.
        seed_generators(0)
        try:
            items = self._call_getitems(request.indices.tolist())
        except Exception:
            items = None  # reading one at a time finds the sample, and replaces it or names it
        if generator_states() != _states_of_seed_zero():
            self._takes_whole_batches = False
            return None
        return items

    def _read_each(self, request: Request) -> list[Any]:
        dataset, batched, planned = self._dataset, self._batched, generator_seeds(request.seeds)

        def build(row: int, index: int, seed: int) -> Any:
            if seed in planned:
                set_generator_seeds(*planned[seed])
            else:  # a substitute's
                seed_generators(seed)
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


@cache
def _states_of_seed_zero() -> object:
    seed_generators(0)
    return generator_states()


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

    def origin(self, index: int) -> SampleOrigin:
        name = self.info.identity.kind.removeprefix(FOREIGN)
        return SampleOrigin(str(index), name, f"{name}[{index}]")

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        keys = pa.array(np.arange(self.info.length)).cast(pa.large_string())
        others = self._columns(columns) if self._columns else {}
        return pa.table({"key": keys} | {n: each for n, each in others.items() if n != "key"})


class TensorRows(Numbered):
    """torch's `TensorDataset`. It runs no code of the user's, so a batch is gathered at once."""

    def __init__(self, kind: str, version: str, dataset: Any) -> None:
        super().__init__(kind, version, len(dataset), partial(foreign_columns, dataset))
        self._tensors: Sequence[torch.Tensor] = dataset.tensors

    def read(self, request: Request, buffers: Buffers) -> Any:
        rows = torch.from_numpy(request.indices)
        outputs = (buffers.empty((len(rows), *t.shape[1:]), t.dtype) for t in self._tensors)
        return [
            torch.index_select(tensor, 0, rows, out=output)
            for tensor, output in zip(self._tensors, outputs, strict=True)
        ]

    def items(self, request: Request) -> list[Any]:
        return [tuple(each[row] for each in self._tensors) for row in request.indices.tolist()]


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

    def origin(self, index: int) -> SampleOrigin:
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

    def origin(self, index: int) -> SampleOrigin:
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
