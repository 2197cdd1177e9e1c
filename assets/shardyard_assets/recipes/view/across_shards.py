"""The work that no shard can do alone: joins, SQL that spans samples, and duplicates.

It runs while a view is planned, and leaves a `Piece` for each shard. The pieces are kept until an
input changes, and their hashes enter the shards' fingerprints.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pyarrow as pa

from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.recipes.interface import RunTasks
from shardyard_assets.recipes.view import sql
from shardyard_assets.recipes.view.dedupe import Deduplicator
from shardyard_assets.recipes.view.joins import JoinedTable, Matcher
from shardyard_assets.recipes.view.params import SAMPLES, Dedupe
from shardyard_assets.recipes.view.query import FAILS, check_expressions, in_parent_order, names_in
from shardyard_assets.recipes.view.selection import (
    DUPLICATES,
    EVALUATED,
    JOINED,
    CandidatesTask,
    Piece,
    Selector,
)
from shardyard_assets.recipes.view.sql import Expression
from shardyard_store.releases.released_shards import ReleasedShard

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_INDEX = "pieces.json"


@dataclass(frozen=True)
class AcrossShards:
    expressions: Sequence[Expression]
    parent_schema: pa.Schema
    unread: Sequence[ReleasedShard]
    """The shards of those of the parent's splits that the view does not read."""
    joins: Sequence[JoinedTable]
    dedupe: Dedupe | None
    access: SourceAccess
    run_tasks: RunTasks

    def complete(
        self, selectors: Sequence[Selector], identity: object
    ) -> tuple[list[Selector], list[str]]:
        """Return the selectors with their pieces, and warnings. `identity` covers the parent."""
        if not self.joins and not self.dedupe and not self._spans_samples:
            check_expressions(self.expressions, self.parent_schema, {})
            return list(selectors), []
        against = self.dedupe.against if self.dedupe else ()
        identity = [
            identity,
            [[join.alias, join.identity] for join in self.joins],
            [self.access.release(ref).ref for ref in against],
        ]
        try:
            folder = self.access.unpacked.folder(
                identity, lambda folder: self._write(folder, selectors), why=""
            )
            return _read_index(folder, selectors)
        except PendingError:
            if self.access.may_fetch:
                raise
        with TemporaryDirectory() as temporary:  # a plan needs only the hashes, and stores nothing
            self._write(Path(temporary), selectors)
            return _read_index(Path(temporary), selectors)

    @property
    def _spans_samples(self) -> bool:
        return any(each.spans_samples for each in self.expressions)

    def _write(self, folder: Path, selectors: Sequence[Selector]) -> None:
        schemas = {join.alias: join.schema for join in self.joins}
        check_expressions(self.expressions, self.parent_schema, schemas)
        (scratch := folder / "scratch").mkdir()
        pieces, warnings = _Pieces(folder, list(selectors)), []
        with closing(sql.connect(scratch / "spill")) as connection, sql.sql_errors(FAILS):
            if self.joins:
                warnings += self._join(connection, pieces)
            if self._spans_samples:
                _evaluate(connection, pieces)
        if self.dedupe:
            warnings += self._find_duplicates(self.dedupe, pieces, scratch)
        shutil.rmtree(scratch)
        digests = [{kind: p.digest for kind, p in s.pieces.items()} for s in pieces.selectors]
        (folder / _INDEX).write_text(json.dumps({"digests": digests, "warnings": warnings}))

    def _join(self, connection: "Connection", pieces: "_Pieces") -> list[str]:
        shards = [(each.query.parent_split, each.parent) for each in pieces.selectors]
        matcher = Matcher(connection, shards, self.unread)
        for join in self.joins:
            matcher.add(join, names_in(self.expressions, join.alias))
        for number, table in enumerate(matcher.tables()):
            pieces.add(number, JOINED, table)
        return matcher.warnings

    def _find_duplicates(self, settings: Dedupe, pieces: "_Pieces", scratch: Path) -> list[str]:
        # Results arrive in any order, and the search must see them in the parent's.
        tasks = [CandidatesTask(selector) for selector in pieces.selectors]
        results = self.run_tasks("comparing", tasks, len(tasks))
        spooled = {n: Piece.write(scratch / str(n), table) for n, table in results}
        deduplicator = Deduplicator(settings, scratch)
        for number, selector in enumerate(pieces.selectors):
            deduplicator.add_shard(spooled[number].read(), selector.division.splits)
            spooled[number].path.unlink()
        for ref in settings.against:
            deduplicator.add_against(self.access.release(ref), self.access.summaries)
        for number, table in enumerate(deduplicator.duplicates()):
            if len(table):
                pieces.add(number, DUPLICATES, table)
        return deduplicator.warnings


@dataclass(frozen=True)
class _Pieces:
    """Writes pieces into a folder, and adds each to its shard's selector."""

    folder: Path
    selectors: list[Selector]

    def add(self, number: int, kind: str, table: pa.Table) -> None:
        selector = self.selectors[number]
        pieces = {**selector.pieces, kind: Piece.write(_path(self.folder, number, kind), table)}
        if kind == EVALUATED and JOINED in pieces:  # the results hold all that is used of them
            pieces.pop(JOINED).path.unlink()
        self.selectors[number] = replace(selector, pieces=pieces)


def _evaluate(connection: "Connection", pieces: _Pieces) -> None:
    numbers: dict[str, list[int]] = {}
    for number, selector in enumerate(pieces.selectors):
        samples = selector.samples()
        samples = samples.append_column("$shard", pa.repeat(number, len(samples)))
        sql.append(connection, SAMPLES, samples)
        numbers.setdefault(selector.query.across_shards, []).append(number)
    for query, shards in numbers.items():
        tables = sql.tables_by_shard(connection, query, shards)
        for number, table in zip(shards, tables, strict=True):
            pieces.add(number, EVALUATED, in_parent_order(table))


def _read_index(folder: Path, selectors: Sequence[Selector]) -> tuple[list[Selector], list[str]]:
    index = json.loads((folder / _INDEX).read_text())

    def with_pieces(number: int, digests: Mapping[str, str]) -> Selector:
        pieces = {kind: Piece(_path(folder, number, kind), d) for kind, d in digests.items()}
        return replace(selectors[number], pieces=pieces)

    return [with_pieces(*each) for each in enumerate(index["digests"])], index["warnings"]


def _path(folder: Path, number: int, kind: str) -> Path:
    return folder / f"{number}.{kind.replace(' ', '-')}.arrow"
