"""The sample table: a row for each sample, as SQL, checks and `dataset.table()` see it.

A shard stores its rows in `samples.arrow`, with the source's metadata in columns named `json.NAME`.
Each shard is built alone, so shards may differ in those columns and in their types.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_store.formats.tar.metadata import Scalar

METADATA_PREFIX = "json."
MAX_METADATA_COLUMNS = 256
"""The most columns of metadata in a shard. In some sources, no two samples share a field."""

_FIRST = ("key", "label", "text", "width", "height")
_LISTS = ("labels", "captions")
_RESERVED = frozenset({*_FIRST, *_LISTS, "split"})
_INTERNAL = re.compile(r"fields|input:.*")
_INT64 = range(-(1 << 63), 1 << 63)


def sample_rows(stored: pa.Table, *, all_columns: bool = False) -> pa.Table:
    """Return a shard's rows of the sample table, given its `samples.arrow`. They lack `split`.

    With `all_columns`, they also have the recipe's internal columns, and those that hold lists.
    """
    names = stored.column_names
    metadata = [name for name in names if name.startswith(METADATA_PREFIX)]
    own = {name: stored[name] for name in names if not name.startswith(METADATA_PREFIX)}
    reserved = _RESERVED | {name.casefold() for name in own}
    if "text" not in own and _holds_lists(captions := own.get("captions")):
        not_empty = pc.if_else(pc.greater(pc.list_value_length(captions), 0), captions, None)
        own["text"] = pc.list_element(not_empty, 0)
    columns = {name: own[name] for name in _FIRST if name in own}
    for name, values in own.items():
        is_scalar = not pa.types.is_nested(values.type) and not _INTERNAL.fullmatch(name)
        if is_scalar or all_columns or name in _LISTS:
            columns[name] = values
    for name in metadata:
        columns[_shown_name(name.removeprefix(METADATA_PREFIX), reserved)] = stored[name]
    return pa.table(columns)


def with_metadata(stored: pa.Table, rows: Sequence[Mapping[str, Scalar]]) -> pa.Table:
    """Append a column for each field in `rows`, which has the scalar fields of each sample."""
    counts = Counter(name for row in rows for name in row if name and name.isprintable())
    for name in sorted(sorted(counts, key=lambda n: (-counts[n], n))[:MAX_METADATA_COLUMNS]):
        stored = stored.append_column(
            METADATA_PREFIX + name, _column([row.get(name) for row in rows])
        )
    return stored


def join_shards(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate the tables of shards or splits, which may differ in their columns and types."""
    tables = list(tables)
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables([conform(table, schema) for table in tables] or [schema.empty_table()])


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema with every column of `schemas`, of a type that holds all of its values."""
    found: dict[str, dict[pa.DataType, None]] = {}
    for schema in dict.fromkeys(schemas):
        for field in schema:
            found.setdefault(field.name, {})[field.type] = None
    return pa.schema({name: _common_type(kinds) for name, kinds in found.items()})


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Convert a table to its `common_schema`. A column that it lacks becomes nulls."""
    if table.schema == schema:
        return table
    names = set(table.column_names)
    columns = [
        _cast(table[field.name], field.type)
        if field.name in names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _holds_lists(column: pa.ChunkedArray | None) -> bool:
    return column is not None and pa.types.is_list(column.type)


def _shown_name(name: str, reserved: Collection[str]) -> str:
    """Prefix a name that SQL, which ignores case, would take for one of ours.

    `json_key` is prefixed too, so that it differs from the prefixed `key` in any shard.
    """
    return f"json_{name}" if re.sub(r"^(json_)+", "", name.casefold()) in reserved else name


def _common_type(kinds: Collection[pa.DataType]) -> pa.DataType:
    """Numbers mix as numbers, and any other scalars as text."""
    kinds = [kind for kind in kinds if not pa.types.is_null(kind)] or [pa.null()]
    if len(kinds) == 1:
        return kinds[0]
    if all(map(pa.types.is_integer, kinds)):
        return pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        return pa.float64()
    if any(map(pa.types.is_nested, kinds)):
        schemas = [pa.schema({"column": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.large_string() if pa.large_string() in kinds else pa.string()


def _cast(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    # A safe cast refuses every integer above 2**53 as a float.
    return values.cast(kind, safe=not pa.types.is_floating(kind))


def _column(values: Sequence[Scalar]) -> pa.Array | pa.ChunkedArray:
    """Make a column by the rule of `_common_type`. NaN, pandas' missing value, becomes null."""
    values = [None if value != value else value for value in values]
    values = [str(v) if type(v) is int and v not in _INT64 else v for v in values]
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int, float}:
        return pa.array([None if v is None else float(v) for v in values], pa.float64())
    if len(kinds) > 1 or kinds == {str}:
        return pa.array([None if v is None else _as_text(v) for v in values], pa.string())
    return pa.array(values)


def _as_text(value: bool | int | float | str) -> bytes:
    """Write a value as Arrow's cast does, so that it reads the same from any shard."""
    text: str = value if isinstance(value, str) else pa.scalar(value).cast(pa.string()).as_py()
    return text.encode(errors="backslashreplace")  # JSON can hold half of a surrogate pair
