"""The columns of a release that SQL can name: its sample table, and the fields of its records."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.summary_cache import SummaryCache, Values
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.formats.records.fields import BFLOAT16, BYTES, TEXT, Field, fields_from_json
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import (
    ReleasedShard,
    all_shards_of,
    read_verified,
)
from shardyard_store.releases.sample_table import common_schema, conform
from shardyard_store.releases.views import superseded_fields


def read_schema(release: Release) -> pa.Schema:
    """Return every column of a release. Shards differ in their metadata, so all are looked at."""
    shards = all_shards_of(release)
    distinct: dict[pa.Schema, pa.Schema] = {}  # one of 256 columns takes tens of kilobytes

    def schema_of(shard: ReleasedShard) -> pa.Schema:
        found = shard.schema()
        return distinct.setdefault(found, found)

    schemas = release.dataset.folder.map(schema_of, shards)
    schema = common_schema(schemas)
    if all(RECORDS_FILE in shard.base.shard.files for shard in shards):
        fields = fields_from_json(release.manifest.tables.get("fields", {}))
        hidden = superseded_fields(release.manifest.view_columns, fields)
        taken = {"split", *map(str.lower, schema.names), *hidden}
        for name, field in fields.items():
            if name.lower() not in taken:
                taken.add(name.lower())
                schema = schema.append(pa.field(name, _arrow_type(field), metadata=_IS_FIELD))
    return pa.schema(column.with_type(_without_float16(column.type)) for column in schema)


def release_schema(release: Release, cache: SummaryCache) -> pa.Schema:
    """Return `read_schema`, from the cache if it is there."""

    def read() -> Values:
        return {"schema": read_schema(release).serialize().to_pybytes().hex()}

    found = cache.remembered(["schema of", release.ref], read)
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(found["schema"])))


def is_field(column: pa.Field) -> bool:
    """Whether a column is read from the records, which costs more than the sample table."""
    return bool(column.metadata == _IS_FIELD)


def only(schema: pa.Schema, names: Collection[str] | None) -> pa.Schema:
    """Keep `key`, and the columns whose lower-case names are in `names`. None keeps all."""
    return pa.schema(c for c in schema if names is None or c.name.lower() in {"key", *names})


def read_frame(shard: ReleasedShard, schema: pa.Schema) -> pa.Table:
    """Read the columns of `schema` for a shard's samples. One that the shard lacks is null."""
    table = shard.table(read_verified)
    fields = [column.name for column in schema if is_field(column)]
    if fields and len(table):
        found = shard.field_table(fields)
        for name, values in zip(found.column_names, found.columns, strict=True):
            table = table.append_column(name, values)
    table = table.select([name for name in table.column_names if name in schema.names])
    return nan_as_null(conform(table, schema))


def nan_as_null(table: pa.Table) -> pa.Table:
    """Replace NaN by null. DuckDB puts NaN above every number, so it would pass `score > 5`."""
    for number, column in enumerate(table.schema):
        if pa.types.is_floating(column.type):
            values = table.column(number)
            table = table.set_column(number, column, pc.if_else(pc.is_nan(values), None, values))
    return table


def in_canonical_form(table: pa.Table, rows: Sequence[int] | np.ndarray | None = None) -> pa.Table:
    """Copy rows of a table so that equal values give equal bytes.

    DuckDB leaves arbitrary bytes where a value is null, and `take` writes zeros there.
    """
    rows = np.arange(len(table)) if rows is None else rows
    return table.take(pa.array(rows, pa.int64())).replace_schema_metadata()


_IS_FIELD = {b"in": RECORDS_FILE.encode()}


def _arrow_type(field: Field) -> pa.DataType:
    named = {TEXT: pa.string(), BYTES: pa.large_binary(), BFLOAT16: pa.float32()}
    kind = named.get(field.dtype) or pa.from_numpy_dtype(np.dtype(field.dtype))
    return pa.large_list(_without_float16(kind)) if field.shape else kind


def _without_float16(kind: pa.DataType) -> pa.DataType:
    return pa.float32() if kind == pa.float16() else kind  # DuckDB has no such type
