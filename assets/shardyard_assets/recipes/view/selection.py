"""Selecting the rows of one shard of the parent. This is the part that runs on the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.progress import Advance
from shardyard_assets.recipes.view.frames import in_canonical_form
from shardyard_assets.recipes.view.query import COMPARED, POSITION, Query, stored_columns
from shardyard_assets.recipes.view.splits import NO_SPLIT, Division
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.released_shards import ReleasedShard, read_verified
from shardyard_store.releases.views import ROW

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
        left_out = []
        if split == self.division.splits[-1]:
            filtered = np.ones(self.parent.shard.samples, bool)
            filtered[positions] = False
            left_out.append(_with_cause(np.flatnonzero(filtered), "where"))
            left_out.append(_with_cause(positions[assigned == NO_SPLIT], "no split"))
        if (duplicates := self._piece(DUPLICATES)) is not None:
            dropped = duplicates[POSITION].to_numpy()
            left_out.append(duplicates.filter(np.isin(dropped, positions[ours])))
            ours = ours[~np.isin(positions[ours], dropped)]

        inherited = self.parent.selection(read_verified)
        if inherited is None:
            inherited = pa.table({ROW: np.arange(self.parent.shard.samples, dtype=np.uint32)})
        names = [name for name in self.query.columns if not name.startswith("$")]
        replaced = [c for c in inherited.column_names if c.lower() in map(str.lower, names)]
        rows = inherited.drop_columns(replaced).take(positions[ours])
        for name, values in stored_columns(evaluated.select(names).take(ours), names).items():
            rows = rows.append_column(name, values)
            if name in ("text", "label") and values.null_count:
                raise self._null_error(
                    name, positions[ours][pc.index(values.is_null(), True).as_py()]
                )
        return in_canonical_form(rows), _left_out_table(left_out, inherited[ROW])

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


def _with_cause(positions: np.ndarray, cause: str) -> pa.Table:
    return pa.table({POSITION: positions, "cause": pa.repeat(cause, len(positions))})


def _left_out_table(parts: list[pa.Table], base_rows: pa.ChunkedArray) -> pa.Table:
    """Join the parts in the parent's order. A row takes 5 bytes, unless it names a duplicate."""
    parts = [_with_cause(np.arange(0), ""), *filter(len, parts)]
    table = pa.concat_tables(parts, promote_options="default")
    table = in_canonical_form(table, np.argsort(table[POSITION].to_numpy(), kind="stable"))
    causes = pc.dictionary_encode(table["cause"].combine_chunks())
    table = table.set_column(1, "cause", causes.cast(pa.dictionary(pa.int8(), pa.string())))
    return table.set_column(0, ROW, base_rows.take(table[POSITION]))
