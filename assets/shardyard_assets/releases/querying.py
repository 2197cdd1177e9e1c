"""Run a user's SQL on a release's sample table, and find samples by key or by condition."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.recipes.view.frames import is_field, read_frame, read_schema
from shardyard_assets.recipes.view.sql import append, connect
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.errors.messages import one_line
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import ReleasedShard, read_verified, shards_of
from shardyard_store.releases.sample_table import common_schema, conform

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

Matches = dict[tuple[str, int], npt.NDArray[np.int64]]
"""Ascending rows of some shards, by split and by the shard's index in it. None is empty."""

_SAMPLES, _LEFT_OUT = "samples", "left_out"
_CAUSES = pa.schema({"key": pa.string(), "cause": pa.string(), "duplicate_of": pa.string()})
_PLACE = "$place"
"""The column that numbers the samples through all splits."""
_BATCH_ROWS = 1 << 14


@contextmanager
def run_query(release: Release, sql: str) -> Iterator[pa.RecordBatchReader]:
    """Yield the result of one SELECT on the tables `samples` and `left_out`, as a stream."""
    with _database(release, sql) as connection:
        reader = connection.sql(sql).to_arrow_reader(_BATCH_ROWS)
        names = reader.schema.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"The query gives two columns '{repeated[0]}'. Rename one with AS.")
        yield reader


def find_where(release: Release, condition: str) -> Matches:
    """Find the samples for which an SQL condition holds. Raises UsageError if there are none."""
    sql = f'SELECT "{_PLACE}" FROM {_SAMPLES} WHERE ({condition}\n) ORDER BY 1'
    with _database(release, sql, numbered=True) as connection:
        found = connection.sql(sql).to_arrow_table().column(0).to_numpy()
    matches, start = {}, 0
    for split, index, shard in _shards(release):
        low, high = found.searchsorted([start, start + shard.shard.samples])
        if low < high:
            matches[split, index] = found[low:high] - start
        start += shard.shard.samples
    if not matches:
        raise UsageError(f"No sample of {release.ref} matches: {condition}")
    return matches


def find_keys(release: Release, keys: Sequence[str], splits: Sequence[str] = ()) -> Matches:
    """Find samples by key, in `splits` or in all. Raises UsageError for a key that none has."""
    wanted = pa.array([key.encode(errors="backslashreplace") for key in keys], pa.string())
    matches, missing = {}, dict.fromkeys(wanted.to_pylist())
    for split, index, shard in _shards(release, splits):
        column = shard.table()["key"]
        if len(rows := np.flatnonzero(pc.is_in(column, wanted).to_numpy())):
            matches[split, index] = rows
            for key in column.take(rows).to_pylist():
                missing.pop(key, None)
    if missing:
        raise _absent(release, next(iter(missing)))
    return matches


def _absent(release: Release, key: str) -> UsageError:
    for _, _, shard in _shards(release):
        if (table := shard.left_out()) is not None:
            for row in table.filter(pc.equal(table["key"], key)).to_pylist():
                of = f" of '{row['duplicate_of']}'" if row.get("duplicate_of") else ""
                return UsageError(
                    f"{release.ref} leaves out '{key}' (cause: {row['cause']}{of}). "
                    f"Its parent {release.manifest.parent} has it."
                )
    return UsageError(
        f"{release.ref} has no sample with the key '{key}'. To list its keys, run: "
        f'shardyard query {release.ref} "select key from samples"'
    )


def _shards(
    release: Release, splits: Sequence[str] = ()
) -> Iterator[tuple[str, int, ReleasedShard]]:
    for split in splits or release.manifest.splits:
        for index, shard in enumerate(shards_of(release, split)):
            yield split, index, shard


@contextmanager
def _database(release: Release, sql: str, *, numbered: bool = False) -> Iterator["Connection"]:
    """Load what `sql` can read, a shard at a time, into a database that spills to disk."""
    import duckdb

    names = ["split"]
    with tempfile.TemporaryDirectory(prefix="shardyard-") as spill, connect(Path(spill)) as db:
        try:
            kinds = [each.type for each in db.extract_statements(sql)]
            if kinds != [duckdb.StatementType.SELECT]:
                raise UsageError(f"Give one query, such as: select * from {_SAMPLES} limit 5")
            schema = read_schema(release)
            names += schema.names
            _load_samples(db, release, _needed(db, schema, sql), numbered)
            if _LEFT_OUT in sql.lower():
                _load_left_out(db, release)
                names += _CAUSES.names
            yield db
        except (duckdb.Error, pa.ArrowException) as error:
            if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise UsageError(f"Cannot query {release.ref}. {_explain(error, names)}") from None


def _explain(error: Exception, columns: Sequence[str]) -> str:
    cause = str(error).partition("\n")[0].rstrip(".!")
    if "Referenced column " in cause:
        name = cause.partition("Referenced column ")[2].partition(" not found")[0].strip('"')
        return f"It has no column '{name}'. {nearest_hint(name, columns)}"
    if cause.startswith("Catalog Error: Table "):
        return f"{cause}. The tables are `{_SAMPLES}` and `{_LEFT_OUT}`."
    return f"{one_line(cause, 400)}."


def _needed(connection: "Connection", schema: pa.Schema, sql: str) -> pa.Schema:
    """Leave out the fields of records that `sql` does not ask for, since they are slow to read.

    `*` stands for numbers and text. An array or bytes must be named.
    """
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()

    def is_needed(column: pa.Field) -> bool:
        is_large = pa.types.is_nested(column.type) or pa.types.is_large_binary(column.type)
        is_named = f'"{column.name.lower()}"' in tree.lower() or not column.name.isidentifier()
        return not is_field(column) or is_named or ('"STAR"' in tree and not is_large)

    return pa.schema(filter(is_needed, schema))


def _load_samples(
    connection: "Connection", release: Release, schema: pa.Schema, numbered: bool
) -> None:
    def add(table: pa.Table, split: str, start: int) -> None:
        if numbered:
            table = table.append_column(_PLACE, pa.array(np.arange(start, start + len(table))))
        append(connection, _SAMPLES, _with_split(table, split))

    if "key" not in schema.names:  # the release has no shard
        schema = schema.append(pa.field("key", pa.string()))
    add(schema.empty_table(), "", start := 0)
    for split, _, shard in _shards(release):
        if shard.shard.samples:
            add(read_frame(shard, schema), split, start)
            start += shard.shard.samples


def _load_left_out(connection: "Connection", release: Release) -> None:
    """Load what a view left out. `split` is the parent's, as the sample is in none of its own."""
    view = release.manifest.view

    def tables() -> Iterator[tuple[str, pa.Table]]:
        for split, _, shard in _shards(release):
            if view and (table := shard.left_out(read_verified)) is not None:
                yield view.splits[split].parent_split, table

    schema = common_schema([_CAUSES, *{table.schema: None for _, table in tables()}])
    widened: dict[Any, Any] = {pa.float16(): pa.float32(), pa.null(): pa.string()}
    schema = pa.schema({each.name: widened.get(each.type, each.type) for each in schema})
    append(connection, _LEFT_OUT, _with_split(schema.empty_table(), ""))
    for split, table in tables():
        append(connection, _LEFT_OUT, _with_split(conform(table, schema), split))


def _with_split(table: pa.Table, split: str) -> pa.Table:
    return table.add_column(1, "split", pa.repeat(split, len(table)))
