"""Several datasets of the same samples, read side by side and matched by key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_loaders.arguments import check_choice
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    Buckets,
    ContentHashes,
    DatasetInfo,
    Identity,
    Request,
)
from shardyard_loaders.datasets.tables import keys_of, positions
from shardyard_loaders.datasets.wrappers.selection import Rows, combined_version
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import SampleOrigin
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.records.input_hashes import IMAGE, hash_input

T = TypeVar("T")

_DROP = "or pass missing='drop' to leave such samples out"


class Join(Dataset):
    """The first dataset's samples, each with the sample of the same key in every other dataset.

    An item is `{"key": ..., name: that dataset's item}`, and a batch is nested in the same way.

    Args:
        datasets: Shardyard datasets by name.
        missing: What to do about a key that another dataset lacks, and about a row that was
            computed from other content than its partner holds. "drop" leaves the sample out.
    """

    def __init__(
        self, datasets: Mapping[str, Dataset], missing: Literal["raise", "drop"] = "raise"
    ) -> None:
        check_choice("missing", missing, "raise", "drop")
        if not isinstance(datasets, Mapping) or not datasets:
            raise UsageError("Join needs a dict of datasets, such as {'vae': a, 't5': b}.")
        for name, dataset in datasets.items():
            if not isinstance(name, str) or name in ("", "key"):
                raise UsageError(f"Join names its datasets by text other than 'key', not {name!r}.")
            if not isinstance(dataset, Dataset):
                raise UsageError(
                    f"Join: '{name}' is a {type(dataset).__name__}, which has no keys to match. "
                    "Give a Shardyard dataset. For some of its samples, use its `select`."
                )
        parts = {name: reader_of(dataset) for name, dataset in datasets.items()}
        super().__init__(joined(parts, missing))


def joined(parts: Mapping[str, BatchReader], missing: str) -> BatchReader:
    """Align the readers by key, and check that their rows belong together."""
    aligned = _aligned(parts, drop=missing == "drop")
    if len(stale := _stale_rows(aligned, drop=missing == "drop")):
        rows = np.delete(np.arange(_first(aligned).info.length), stale)
        _require_some(rows, "was computed from the content that its partners hold")
        aligned = {name: Rows(part, rows) for name, part in aligned.items()}
    # A list keeps the order, also in a checkpoint that sorts the keys of dicts.
    listed = [[name, part.info.identity._asdict()] for name, part in parts.items()]
    identity = Identity("Join", {"parts": listed, "missing": missing})
    return _Joined(aligned, identity, combined_version(parts.values(), *parts))


class _Joined(BatchReader):
    """Reads parts whose rows are aligned. All get a sample's seed, so their crops match."""

    def __init__(self, parts: Mapping[str, BatchReader], identity: Identity, version: str) -> None:
        self._parts = parts
        infos = [part.info for part in parts.values()]
        self.info = DatasetInfo(
            identity,
            version,
            infos[0].length,
            remote=any(info.remote for info in infos),
            backend="threads" if all(info.backend == "threads" for info in infos) else "processes",
            max_inline_batch=min(info.max_inline_batch for info in infos) // len(infos),
            functions=max(info.functions for info in infos),
            decodes_on_device=any(info.decodes_on_device for info in infos),
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        # No part may replace a sample by itself, since the others would not.
        strict = Request(
            request.indices, request.seeds, None, request.shuffled, on_device=request.on_device
        )
        try:
            return self._read(strict, buffers)
        except SampleError:
            if request.substitutes is None:
                raise

        def try_sample(row: int, index: int, seed: int) -> tuple[int, int]:
            self.items(request.alone(index, seed))
            return index, seed

        indices, seeds = zip(*request.map_rows(int, try_sample), strict=True)
        usable = replace(strict, indices=np.array(indices), seeds=np.array(seeds, np.uint64))
        return self._read(usable, buffers)

    def items(self, request: Request) -> list[Any]:
        def build(row: int, index: int, seed: int) -> Batch:
            alone = request.alone(index, seed)
            items = {name: part.items(alone)[0] for name, part in self._parts.items()}
            first = _first(items)
            has_key = isinstance(first, Mapping) and "key" in first
            return {"key": first["key"] if has_key else self.origin(index).key, **items}

        return request.map_rows(int, build)

    def collate(self, items: Sequence[Any], buffers: Buffers) -> Batch:
        if any(item.keys() != {"key", *self._parts} for item in items):  # some are another Join's
            return super().collate(items, buffers)
        return {"key": [item["key"] for item in items]} | {
            name: part.collate([item[name] for item in items], buffers)
            for name, part in self._parts.items()
        }

    def ranges(self, request: Request) -> Iterator[Range]:
        for part in self._parts.values():
            if part.info.remote:
                yield from part.ranges(request)

    def origin(self, index: int) -> SampleOrigin:
        return _first(self._parts).origin(index)

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """The first part's columns under their own names, and any part's as NAME.column."""
        (first_name, first), *_ = self._parts.items()
        table = first.table(columns)
        for name, part in self._parts.items():
            prefix = f"{name}."
            own = columns and [each[len(prefix) :] for each in columns if each.startswith(prefix)]
            if own or (columns is None and name != first_name):
                found = part.table(own)
                for column in found.column_names:
                    if column != "key":
                        table = table.append_column(prefix + column, found[column])
        return table

    def buckets(self) -> Buckets | None:
        found = [buckets for part in self._parts.values() if (buckets := part.buckets())]
        if len(found) < 2:
            return found[0] if found else None
        pairs, ids = np.unique(
            np.stack([each.ids for each in found], 1), axis=0, return_inverse=True
        )
        names = [
            "+".join(dict.fromkeys(each.names[n] for each, n in zip(found, pair, strict=True)))
            for pair in pairs.tolist()
        ]
        return Buckets(ids.ravel(), names)

    def content_hashes(self) -> ContentHashes:
        last_first = [part.content_hashes() for part in reversed(list(self._parts.values()))]
        return ContentHashes(
            {name: each for part in last_first for name, each in part.held.items()},
            {name: each for part in last_first for name, each in part.computed_from.items()},
            last_first[-1].first_ancestor,
        )

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        batches = {name: part.read(request, buffers) for name, part in self._parts.items()}
        if isinstance(first := _first(batches), Mapping) and "key" in first:
            return {"key": list(first["key"]), **batches}
        return {"key": [self.origin(index).key for index in request.indices.tolist()], **batches}


def _aligned(parts: Mapping[str, BatchReader], *, drop: bool) -> dict[str, BatchReader]:
    """Give every part the first one's keys, in its order."""
    keys = {name: _distinct_keys(name, part) for name, part in parts.items()}
    (first, wanted), *others = keys.items()
    rows = {first: np.arange(len(wanted))}
    for name, own in others:
        rows[name] = rows[first] if own.equals(wanted) else positions(wanted, own)
        if not drop and len(absent := np.flatnonzero(rows[name] < 0)):
            raise UsageError(
                f"Join: '{name}', {parts[name].info.identity}, lacks {len(absent):,} of the "
                f"{len(wanted):,} keys of '{first}', such as {wanted[absent[0]].as_py()!r}. Check "
                f"its split and build it again, {_DROP}."
            )
    kept = np.flatnonzero(np.min(list(rows.values()), axis=0) >= 0)
    _require_some(kept, "has a key that is in all its datasets")
    aligned = {}
    for name, part in parts.items():
        own_rows = rows[name][kept]
        unchanged = np.array_equal(own_rows, np.arange(part.info.length))
        aligned[name] = part if unchanged else Rows(part, own_rows)
    return aligned


def _distinct_keys(name: str, part: BatchReader) -> pa.ChunkedArray:
    keys = keys_of(part)
    if len(repeated := np.flatnonzero(positions(keys, keys) != np.arange(len(keys)))):
        raise UsageError(
            f"Join: '{name}', {part.info.identity}, has the key {keys[repeated[0]].as_py()!r} "
            "twice, so it cannot be matched. `select` one of the two, or build its tars with the "
            "`tars` recipe and `prefix_keys`."
        )
    return keys


def _stale_rows(parts: Mapping[str, BatchReader], *, drop: bool) -> Indices:
    """Find the rows that one part computed from other content than another part holds."""
    hashes = {name: part.content_hashes() for name, part in parts.items()}
    stale = np.empty(0, np.int64)
    for name, partner in permutations(parts, 2):
        for field, used in hashes[name].computed_from.items():
            if (held := _held(parts[partner], hashes[partner], field)) is None:
                continue
            differs = pc.not_equal(used, held).fill_null(False)  # an unknown hash proves nothing
            rows = np.flatnonzero(np.asarray(differs))
            if not len(rows) or (field == IMAGE and _unrelated(hashes[name], hashes[partner])):
                continue
            if not drop:
                key = parts[name].origin(int(rows[0])).key
                raise UsageError(
                    f"Join: {len(rows):,} samples of '{name}', {parts[name].info.identity}, were "
                    f"computed from another `{field}` than '{partner}' holds, such as {key!r}. "
                    f"Build both from the same release with `shardyard build`, {_DROP}."
                )
            stale = np.union1d(stale, rows)
    return stale


def _held(part: BatchReader, hashes: ContentHashes, field: str) -> pa.ChunkedArray | None:
    """Return the hashes of what a part holds as `field`, or None if it holds no such thing."""
    if field in hashes.held or field == IMAGE:
        return hashes.held.get(field)
    if field not in (table := part.table([field])).column_names:
        return None
    chunks = (map(hash_input, chunk.to_pylist()) for chunk in table[field].chunks)
    return pa.chunked_array([pa.array(each, pa.string()) for each in chunks], pa.string())


def _unrelated(one: ContentHashes, other: ContentHashes) -> bool:
    """Whether the images come from different datasets, as photographs and their depth maps do."""
    names = [each.first_ancestor and each.first_ancestor() for each in (one, other)]
    return None not in names and names[0] != names[1]


def _require_some(rows: Indices, condition: str) -> None:
    if not len(rows):
        raise UsageError(
            f"Join: no sample {condition}. Check their splits, and build them from one release."
        )


def _first(by_name: Mapping[str, T]) -> T:
    return next(iter(by_name.values()))
