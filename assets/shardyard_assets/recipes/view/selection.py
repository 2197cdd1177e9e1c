"""Selecting the rows of one shard of the parent. This is the part that runs on the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardyard_assets.progress import Advance
from shardyard_assets.recipes.view.frames import in_canonical_form
from shardyard_assets.recipes.view.query import COMPARED, POSITION, Query, stored_columns
from shardyard_assets.recipes.view.splits import NO_SPLIT, Division
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.released_shards import ReleasedShard, read_verified
from shardyard_store.releases.views import ROLE_MEMBERS, ROW

JOINED, EVALUATED, DUPLICATES = "joined rows", "SQL results", "duplicates"
"""The kinds of `Piece`. A plan uses these words to say what has changed."""


@dataclass(frozen=True)
class Piece:
    """One shard's part of a result that was computed across all shards, in an Arrow file."""

    path: Path
    digest: str

    @classmethod
    def write(cls, path: Path, table: pa.Table) -> "Piece":
        path.write_bytes(data := table_to_bytes(table))
        return cls(path, hash_bytes(data))

    def read(self) -> pa.Table:
        try:
            if hash_bytes(data := self.path.read_bytes()) == self.digest:
                return pa.ipc.open_file(data).read_all()
        except OSError as error:
            raise StoreError(
                f"Cannot read {self.path}: {error.strerror}. Workers must share that folder."
            ) from error
        raise StoreError(f"{self.path} is damaged. Delete it, and run the build again.")


@dataclass(frozen=True)
class Selector:
    """Everything that decides what becomes of the samples of one shard of the parent."""

    parent: ReleasedShard
    query: Query
    division: Division
    pieces: Mapping[str, Piece] = field(default_factory=dict)

    def samples(self) -> pa.Table:
        return self.query.samples(self.parent, self._piece(JOINED))

    def evaluate(self) -> pa.Table:
        evaluated = self._piece(EVALUATED)
        return self.query.evaluate(self.samples()) if evaluated is None else evaluated

    def select(self, split: str) -> tuple[pa.Table, pa.Table]:
        """Return a split's rows with the view's columns, and the rows that it leaves out.

        A sample that reaches none of the splits is accounted for by the last of them.
        """
        evaluated = self.evaluate()
        positions, assigned = evaluated[POSITION].to_numpy(), self.division.assign(evaluated)
        ours = np.flatnonzero(assigned == self.division.splits.index(split))
        causes = {}
        if split == self.division.splits[-1]:
            filtered = np.ones(self.parent.shard.samples, bool)
            filtered[positions] = False
            causes["where"] = np.flatnonzero(filtered)
            causes["no split"] = positions[assigned == NO_SPLIT]
        if (duplicates := self._piece(DUPLICATES)) is not None:
            duplicates = duplicates.filter(np.isin(duplicates[POSITION], positions[ours]))
            dropped, why = duplicates[POSITION].to_numpy(), duplicates["cause"].to_numpy()
            causes |= {cause: dropped[why == cause] for cause in set(why)}
            ours = ours[~np.isin(positions[ours], dropped)]

        inherited = self.parent.selection(read_verified)
        if inherited is None:
            inherited = pa.table({ROW: np.arange(self.parent.shard.samples, dtype=np.uint32)})
        names = [name for name in self.query.columns if not name.startswith("$")]
        replaced = [c for c in inherited.column_names if c.lower() in map(str.lower, names)]
        rows = inherited.drop_columns(replaced).take(positions[ours])
        for name, values in stored_columns(evaluated.select(names).take(ours), names).items():
            rows = rows.append_column(name, values)
            if name in ROLE_MEMBERS and values.null_count:
                raise self._null_error(
                    name, positions[ours][pc.index(values.is_null(), True).as_py()]
                )
        return in_canonical_form(rows), _left_out_table(causes, duplicates, inherited[ROW])

    def _piece(self, kind: str) -> pa.Table | None:
        return self.pieces[kind].read() if kind in self.pieces else None

    def _null_error(self, name: str, position: int) -> SourceError:
        key = self.parent.table()["key"][position]
        return SourceError(
            f"`columns.{name}` is null for '{key}'. Give such samples a value with coalesce(), or "
            "leave them out with `where`."
        )


@dataclass(frozen=True)
class CandidatesTask:
    """Finds the samples of one shard that `dedupe` compares: those that have reached a split."""

    selector: Selector

    def run(self, advance: Advance) -> pa.Table:
        evaluated = self.selector.evaluate()
        assigned = self.selector.division.assign(evaluated)
        table = evaluated.select([POSITION, COMPARED]).append_column("rule", pa.array(assigned))
        table = table.filter(assigned != NO_SPLIT)
        advance(1)
        return table.append_column("key", self.selector.parent.table()["key"].take(table[POSITION]))


def _left_out_table(
    causes: Mapping[str, NDArray[np.int64]], originals: pa.Table | None, base_rows: pa.ChunkedArray
) -> pa.Table:
    """List the positions of each cause in order. A row takes 5 bytes, unless it is a duplicate."""
    names = sorted(name for name, positions in causes.items() if len(positions))
    codes = np.full(len(base_rows), -1, np.int8)
    for code, name in enumerate(names):
        codes[causes[name]] = code
    positions = np.flatnonzero(codes >= 0)
    cause = pa.DictionaryArray.from_arrays(codes[positions], pa.array(names, pa.string()))
    table = pa.table({ROW: base_rows.take(positions), "cause": cause})
    if originals is None or not len(originals):
        return table
    found = pc.index_in(positions, value_set=originals[POSITION].combine_chunks())
    return table.append_column("duplicate_of", originals["duplicate_of"].take(found))
