"""Matching the rows of joined datasets and files with the parent's samples, by key.

The matching runs in DuckDB, which spills to disk. Its result is one table for each shard of the
parent, so that a shard of the view is rebuilt only if its own joined rows have changed.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.source_cache import require_unchanged
from shardyard_assets.inputs.walking import source_file
from shardyard_assets.recipes.view import sql
from shardyard_assets.recipes.view.frames import (
    in_canonical_form,
    nan_as_null,
    only,
    read_frame,
    release_schema,
)
from shardyard_assets.recipes.view.join_files import JoinFile
from shardyard_assets.recipes.view.sql import quoted
from shardyard_store.errors import SourceError
from shardyard_store.releases.lineage import origin_of
from shardyard_store.releases.manifest import SplitOrigin
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import ReleasedShard, read_verified, shards_of
from shardyard_store.releases.sample_table import common_schema, conform

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_PARENT = '"$parent"'
_SCOPE = "$scope"
"""The column that names the parent's split in which a joined row is matched; '' for all."""
_IS_REPEAT = "$repeat"
"""Whether a joined row is there already for another scope. A subquery must see it only once."""


class JoinedTable(ABC):
    """One entry of `join`."""

    def __init__(self, alias: str, title: str, identity: object) -> None:
        self.alias = alias
        self.title = f"`join.{alias}` ({title})"
        self.identity = identity
        """A JSON value that changes whenever the joined rows may."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def tables(self, schema: pa.Schema) -> Iterator[tuple[list[str], pa.Table]]:
        """Yield the rows in batches, each with the parent's splits that it is for, or ['']."""


class DatasetJoin(JoinedTable):
    def __init__(
        self, alias: str, release: Release, parent: Mapping[str, SplitOrigin], access: SourceAccess
    ) -> None:
        """`parent` has the origin of each of the parent's splits that the view reads."""
        own = {split: origin_of(release, split) for split in release.manifest.splits}
        self._splits = {split: _same_samples(origin, own) for split, origin in parent.items()}
        self._release, self._access = release, access
        super().__init__(alias, release.ref, [release.ref, self._splits])

    @cached_property
    def schema(self) -> pa.Schema:
        return release_schema(self._release, self._access.summaries)

    def tables(self, schema: pa.Schema) -> Iterator[tuple[list[str], pa.Table]]:
        for split in self._release.manifest.splits:
            scopes = [scope for scope, splits in self._splits.items() if split in splits]
            for shard in shards_of(self._release, split) if scopes else ():
                yield scopes, read_frame(shard, schema)


def _same_samples(wanted: SplitOrigin, origins: Mapping[str, SplitOrigin]) -> list[str]:
    """Choose the splits of a joined dataset in which to look for the keys of `wanted`.

    A key is unique only within the split that it was first built in, whatever a view has since
    called that split. An unrelated dataset that has no split of that name is searched whole.
    """
    chosen = [split for split, origin in origins.items() if origin.split == wanted.split]
    is_related = any(origin.dataset == wanted.dataset for origin in origins.values())
    return chosen if chosen or is_related else list(origins)


class FileJoin(JoinedTable):
    def __init__(self, alias: str, title: str, paths: Sequence[Path], access: SourceAccess) -> None:
        self._listed = {(file := source_file(p)): access.cache.digest(file) for p in paths}
        super().__init__(alias, title, list(self._listed.values()))

    @cached_property
    def _files(self) -> list[JoinFile]:
        return [JoinFile(Path(file.path)) for file in self._listed]

    @cached_property
    def schema(self) -> pa.Schema:
        return common_schema([file.schema for file in self._files])

    def tables(self, schema: pa.Schema) -> Iterator[tuple[list[str], pa.Table]]:
        for file in self._files:
            for table in file.tables(schema.names):
                yield [""], nan_as_null(conform(table, schema))
        for listed, digest in self._listed.items():
            require_unchanged(listed, digest)


class Matcher:
    """Loads the parent's keys and the joined tables into a database, and matches them there."""

    def __init__(
        self,
        connection: "Connection",
        shards: Sequence[tuple[str, ReleasedShard]],
        unread: Sequence[ReleasedShard],
    ) -> None:
        """`shards` are those that the view reads, with their splits, and `unread` the others."""
        self._unread = unread
        self._connection = connection
        self._count = len(shards)
        self._columns: list[str] = []
        self._joins: list[str] = []
        self.warnings: list[str] = []
        for number, (split, shard) in enumerate(shards):
            keys = shard.table(read_verified)["key"]
            rows = {"key": keys, "row": np.arange(len(keys))}
            rows |= {"split": pa.repeat(split, len(keys)), "$shard": pa.repeat(number, len(keys))}
            sql.append(connection, "$parent", pa.table(rows))

    def add(self, join: JoinedTable, names: Collection[str] | None) -> None:
        """Load the columns `names` of a join. In a subquery, its alias then names its table."""
        schema = only(join.schema, None if names is None else {*names, "split"})
        name, table = f"${join.alias}", quoted(f"${join.alias}")
        sql.append(self._connection, name, _with_scope(schema.empty_table(), ""))
        for scopes, rows in join.tables(schema):
            for scope in scopes:
                sql.append(self._connection, name, _with_scope(rows, scope, scope != scopes[0]))
        on = f"{table}.key = {_PARENT}.key"
        if isinstance(join, DatasetJoin):
            on += f' AND {table}."{_SCOPE}" = {_PARENT}.split'
            self._require_unique(join, table, f'key, "{_SCOPE}"')
        elif "split" in schema.names and (
            self._ambiguous_key(table) or self._is_also_unread(table)
        ):
            on += f" AND CAST({table}.split AS VARCHAR) = {_PARENT}.split"
            self._require_unique(join, table, "key, split")
        else:
            self._require_unique(join, table, "key")
            if key := self._ambiguous_key(table):
                self.warnings.append(
                    f"{join.title} has the key '{key}', which names a sample in several splits, "
                    "so all of them get its row. To tell them apart, add a column `split`."
                )
        self._check_matches(join, table, on)
        used = [quoted(each) for each in only(schema, names).names]
        fields = ", ".join(f"{each} := {table}.{each}" for each in used)
        self._columns.append(
            f"CASE WHEN {table}.key IS NOT NULL THEN struct_pack({fields}) END "
            f"AS {quoted(join.alias)}"
        )
        self._joins.append(f"LEFT JOIN {table} ON {on}")
        once = f'SELECT {", ".join(used)} FROM {table} WHERE NOT "{_IS_REPEAT}"'
        self._connection.execute(f"CREATE VIEW {quoted(join.alias)} AS {once}")

    def tables(self) -> Iterator[pa.Table]:
        """Yield a table for each shard, with a row for each sample and a struct for each alias."""
        query = (
            f'SELECT {_PARENT}."$shard", {", ".join(self._columns)} FROM {_PARENT} '
            f'{" ".join(self._joins)} ORDER BY {_PARENT}."$shard", {_PARENT}.row'
        )
        tables = sql.tables_by_shard(self._connection, query, range(self._count))
        return map(in_canonical_form, tables)

    def _require_unique(self, join: JoinedTable, table: str, columns: str) -> None:
        if key := self._first(f"FROM {table} GROUP BY {columns} HAVING count(*) > 1"):
            raise SourceError(
                f"{join.title} has the key '{key}' more than once. Keep one row for each key."
            )

    def _ambiguous_key(self, table: str) -> str | None:
        """Find a joined key that several samples have, which must then be in different splits."""
        joined = f"key IN (SELECT key FROM {table})"
        return self._first(f"FROM {_PARENT} WHERE {joined} GROUP BY key HAVING count(*) > 1")

    def _is_also_unread(self, table: str) -> bool:
        """Whether a joined key names both a sample of the view's and one of another split."""
        if not self._unread:
            return False
        for shard in self._unread:
            sql.append(self._connection, "$unread", shard.table(read_verified).select(["key"]))
        both = f'FROM "$unread" SEMI JOIN {table} USING (key) SEMI JOIN {_PARENT} USING (key)'
        return self._first(both) is not None

    def _check_matches(self, join: JoinedTable, table: str, on: str) -> None:
        unmatched = f"FROM {table} ANTI JOIN {_PARENT} ON {on}"
        counts = f"SELECT (SELECT count(*) FROM {table}), (SELECT count(*) {unmatched})"
        [(total, unused)] = self._connection.execute(counts).fetchall()
        example = self._first(unmatched) if unused else None
        if unused == total:
            found = f"Its keys are like '{example}'" if total else "It has no rows for those splits"
            raise SourceError(
                f"{join.title} matches no key of the parent. {found}, and the parent's keys are "
                f"like '{self._first(f'FROM {_PARENT}')}'. Write them the same way."
            )
        if unused and isinstance(join, FileJoin):
            self.warnings.append(
                f"{unused:,} of the {total:,} rows of {join.title} match no sample, such as "
                f"'{example}'."
            )

    def _first(self, rows: str) -> str | None:
        """Return the smallest key of a query that lacks its SELECT."""
        [(key,)] = self._connection.execute(f"SELECT min(key) FROM (SELECT key {rows})").fetchall()
        return None if key is None else str(key)


def _with_scope(table: pa.Table, scope: str, is_repeat: bool = False) -> pa.Table:
    table = table.append_column(_IS_REPEAT, pa.repeat(is_repeat, len(table)))
    return table.append_column(_SCOPE, pa.repeat(scope, len(table)))
