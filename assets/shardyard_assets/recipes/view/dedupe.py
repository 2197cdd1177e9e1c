"""Deciding which of a view's samples are duplicates, across all shards and splits."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardyard_assets.inputs.summary_cache import SummaryCache
from shardyard_assets.recipes.view.frames import only, release_schema
from shardyard_assets.recipes.view.near_duplicates import HASH_BYTES, group_embeddings, group_hashes
from shardyard_assets.recipes.view.params import DEFAULT_DISTANCE, EXACT, Dedupe
from shardyard_assets.recipes.view.query import COMPARED, POSITION, Query, compared_sql
from shardyard_assets.recipes.view.sql import quoted
from shardyard_assets.spilling.partitions import Partitions
from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import shards_of

_AGAINST, _HELD_OUT, _TRAIN = range(3)
"""The ranks of samples. A group of duplicates keeps its first sample of the lowest rank."""
_NAMES = pa.schema({"key": pa.string(), POSITION: pa.int64()})
_HASHES = pa.schema({"hash": pa.binary(HASH_BYTES), "rank": pa.int8(), "row": pa.int64()})


@dataclass(frozen=True)
class _Batch:
    """The compared samples of one shard, which start at row `start` of all."""

    start: int
    stop: int
    against: str | None


class Deduplicator:
    """Takes the shards' values in order, spools them to `scratch`, and then groups them."""

    def __init__(self, settings: Dedupe, scratch: Path) -> None:
        self._settings = settings
        self._scratch = scratch
        self._batches: list[_Batch] = []
        self._width = 0
        self._keys = pa.ipc.new_file(str(scratch / "keys"), _NAMES)
        self._nulls = 0

    @property
    def warnings(self) -> list[str]:
        if not (count := self._nulls):
            return []
        samples = f"{count:,} sample{'s' * (count > 1)}"
        return [f"`dedupe.by` is null for {samples}, kept without a comparison."]

    def add_shard(self, candidates: pa.Table, splits: Sequence[str]) -> None:
        """Add the result of a `CandidatesTask`. `splits` names the split of each rule."""
        ranks = np.array([_TRAIN if name.startswith("train") else _HELD_OUT for name in splits])
        self._nulls += candidates[COMPARED].null_count
        self._add(candidates, ranks[candidates["rule"].to_numpy()], None)

    def add_against(self, release: Release, cache: SummaryCache) -> None:
        """Add every sample of a dataset in `against`. Call it after all shards are added."""
        schema = release_schema(release, cache)
        field = self._settings.by.rpartition(".")[2].strip('" ')
        if field.lower() not in map(str.lower, schema.names):
            raise SourceError(
                f"{release.ref}, in `dedupe.against`, has no field '{field}' to compare. "
                f"{nearest_hint(field, schema.names)}"
            )
        schema = only(schema, {field.lower(), "media_hash"})
        by = compared_sql(EXACT, schema) if self._settings.by == EXACT else quoted(field)
        for split in release.manifest.splits:
            query = Query(split, schema, None, {COMPARED: by, "key": "key"})
            for shard in shards_of(release, split):
                table = query.evaluate(query.samples(shard, None))
                self._add(table, np.full(len(table), _AGAINST), release.dataset.name)

    def duplicates(self) -> Iterator[pa.Table]:
        """Yield for each shard the position, `cause` and `duplicate_of` of each dropped sample."""
        self._keys.close()
        names = map_table(self._scratch / "keys")
        kept = self._kept_rows()
        starts = np.array([batch.start for batch in self._batches])
        for batch in self._batches:
            if batch.against:
                continue
            rows = np.arange(batch.start, batch.stop)
            rows = rows[kept[rows] != rows]
            homes = np.searchsorted(starts, kept[rows], side="right") - 1
            against = (self._batches[home].against for home in homes)
            causes = [f"matches {name}" if name else "duplicate" for name in against]
            keys = names["key"]
            columns = {
                POSITION: names[POSITION][batch.start : batch.stop].take(rows - batch.start),
                "cause": pa.array(causes, pa.string()),
                "duplicate_of": pa.array([keys[row].as_py() for row in kept[rows]], pa.string()),
            }
            yield pa.table(columns)

    def _add(self, table: pa.Table, ranks: NDArray[np.int64], against: str | None) -> None:
        present = np.flatnonzero(table[COMPARED].is_valid().to_numpy())
        table = table.take(present)
        subject = f"`dedupe.by` ({self._settings.by}){f' in {against}' if against else ''}"
        values = self._as_embeddings if self._settings.similarity else _as_hashes
        found = values(table, subject) if len(table) else np.zeros((0, 1))
        usable = found.any(axis=1)  # a blank image's hash is all zeros, and matches nothing
        with open(self._scratch / "values", "ab") as file:
            file.write(found[usable].tobytes())
        self._keys.write_table(table.select(_NAMES.names).filter(usable).cast(_NAMES))
        with open(self._scratch / "ranks", "ab") as file:
            file.write(ranks[present][usable].astype(np.int8).tobytes())
        start = self._batches[-1].stop if self._batches else 0
        self._batches.append(_Batch(start, start + int(usable.sum()), against))

    def _kept_rows(self) -> NDArray[np.int64]:
        """Return, for each row, the row that is kept of its group."""
        settings = self._settings
        if not (count := self._batches[-1].stop if self._batches else 0):
            return np.arange(0)
        if settings.by == EXACT or settings.distance == 0:
            return self._kept_of_equal(count)
        path = self._scratch / "values"
        if settings.similarity:
            vectors = np.memmap(path, np.float32, "r").reshape(count, -1)
            groups = group_embeddings(np.asarray(vectors), settings.similarity)
        else:
            hashes = np.memmap(path, np.uint8, "r").reshape(count, -1)
            groups = group_hashes(np.asarray(hashes), settings.distance or DEFAULT_DISTANCE)
        return _best_of_groups(groups, np.fromfile(self._scratch / "ranks", np.int8))

    def _kept_of_equal(self, count: int) -> NDArray[np.int64]:
        """Group equal hashes a partition at a time. The result is mapped from a file."""
        scratch = self._scratch
        kept = np.memmap(scratch / "kept", np.int64, "w+", shape=count)
        size = count * sum(kind.byte_width for kind in _HASHES.types)
        with Partitions(_HASHES, "hash", size, lambda: nullcontext(scratch)) as partitions:
            with open(scratch / "values", "rb") as values, open(scratch / "ranks", "rb") as ranks:
                for batch in self._batches:
                    rows = np.arange(batch.start, batch.stop)
                    kept[rows] = rows
                    data = [None, pa.py_buffer(values.read(len(rows) * HASH_BYTES))]
                    hashes = pa.Array.from_buffers(_HASHES.types[0], len(rows), data)
                    own = np.frombuffer(ranks.read(len(rows)), np.int8)
                    partitions.add(pa.table([hashes, own, rows], schema=_HASHES))
            for table in partitions:
                groups = table["hash"].combine_chunks().dictionary_encode().indices.to_numpy()
                rows = table["row"].to_numpy()
                best = rows[_best_of_groups(groups, table["rank"].to_numpy())]
                kept[rows[best != rows]] = best[best != rows]
        return np.asarray(kept)

    def _as_embeddings(self, table: pa.Table, subject: str) -> NDArray[np.float32]:
        """Return the vectors at unit length. One of zeros stays as it is."""
        column = table[COMPARED].combine_chunks()
        kind = getattr(column.type, "value_type", pa.null())
        if not pa.types.is_floating(kind) and not pa.types.is_integer(kind):
            raise SourceError(f"{subject} is no embedding. Remove `similarity`, or name one.")
        lengths = pc.list_value_length(column).to_numpy()
        self._width = self._width or int(lengths[0])
        if len(wrong := np.flatnonzero((lengths != self._width) | (lengths == 0))):
            raise SourceError(
                f"{subject} has {lengths[wrong[0]]:,} values for '{table['key'][wrong[0]]}', and "
                f"{self._width:,} for others. Compare embeddings of one model."
            )
        flat = column.flatten().to_numpy(zero_copy_only=False)
        vectors = flat.astype(np.float64).reshape(len(column), -1)
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        if len(wrong := np.flatnonzero(~np.isfinite(norms))):
            key = table["key"][wrong[0]]
            raise SourceError(f"{subject} is not finite for '{key}'. Leave it out with `where`.")
        unit: NDArray[np.float32] = (vectors / np.where(norms, norms, 1)).astype(np.float32)
        return unit


def _best_of_groups(groups: NDArray[np.int64], ranks: NDArray[np.int8]) -> NDArray[np.int64]:
    """Return, for each row, the first row of the lowest rank in its group."""
    count = len(groups)
    best = np.full(count, np.iinfo(np.int64).max)
    np.minimum.at(best, groups, ranks.astype(np.int64) * count + np.arange(count))
    kept: NDArray[np.int64] = best[groups] % count
    return kept


def _as_hashes(table: pa.Table, subject: str) -> NDArray[np.uint8]:
    column = table[COMPARED]
    if hasattr(column.type, "value_type"):
        raise SourceError(
            f"{subject} is an array. For an embedding, set `similarity`, such as 0.95."
        )
    texts = list(map(str, column.to_pylist()))
    is_hash = re.compile(rf"[0-9a-fA-F]{{{2 * HASH_BYTES}}}").fullmatch
    if not all(map(is_hash, texts)):
        row = next(row for row, text in enumerate(texts) if not is_hash(text))
        raise SourceError(
            f"{subject} is {texts[row]!r:.80} for '{table['key'][row]}', and not a hash of "
            f"{2 * HASH_BYTES} hexadecimal digits. To drop equal values of a column, write "
            "sha256(COLUMN) with `distance: 0`."
        )
    return np.frombuffer(bytes.fromhex("".join(texts)), np.uint8).reshape(-1, HASH_BYTES)
