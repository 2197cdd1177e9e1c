"""The base class of recipes that write records. It checks that all have the same fields."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from shardyard_assets.recipes.interface import P, Recipe, SchemaError
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.split_tables import SplitTable, by_shard
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordFile, RecordWriter
from shardyard_store.formats.records.fields import (
    FieldError,
    Fields,
    fields_from_json,
    fields_to_json,
    join_fields,
)
from shardyard_store.formats.records.index import RECORD_INDEX, index_records
from shardyard_store.io.arrow import table_to_bytes

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_REQUIRED_COLUMNS = {"key": pa.string(), "source": pa.string(), "content_hash": pa.string()}


@dataclass(frozen=True)
class Record:
    key: str
    source: str
    """The `source` of the input that the record came from."""
    content_hash: str
    """The hexadecimal SHA-256 of the record's source data. `diff` and `leakage` compare these."""
    fields: Mapping[str, object]
    columns: Mapping[str, object] = field(default_factory=dict)
    """The record's values for the recipe's own `columns` of the sample table."""


class RecordRecipe(Recipe[P]):
    """A recipe whose shards `Records` reads. A subclass implements `list_inputs` and `records`."""

    columns: ClassVar[Mapping[str, pa.DataType]] = {}
    """The recipe's own columns of the sample table."""

    @abstractmethod
    def records(self, job: ShardJob) -> Iterator[Record]:
        """Yield the shard's records. Call `job.reject` for each sample that gives no record."""

    def build(self, job: ShardJob) -> pa.Table:
        rows = []
        with open(job.folder / RECORDS_FILE, "wb") as file:
            writer = RecordWriter(file)
            for record in self.records(job):
                try:
                    writer.add(record.key, record.fields)
                except FieldError as error:
                    raise SchemaError(f"{record.source}: {error}") from None
                rows.append(
                    {name: getattr(record, name) for name in _REQUIRED_COLUMNS} | {**record.columns}
                )
            writer.finish()
        index = index_records(job.folder / RECORDS_FILE)
        (job.folder / RECORD_INDEX).write_bytes(table_to_bytes(index))
        table = pa.Table.from_pylist(rows, pa.schema({**_REQUIRED_COLUMNS, **self.columns}))
        # The release's checks see only sample tables, so the fields' types go into a column. It is
        # dictionary-encoded, which stores them once.
        fields = [json.dumps(fields_to_json(writer.fields))]
        return table.append_column(
            "fields", pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), fields)
        )

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Column, DataFrameSchema

        return DataFrameSchema({name: Column(kind) for name, kind in self.columns.items()})

    def read_back(self, job: ShardJob) -> Sequence[str]:
        file = RecordFile(job.folder / RECORDS_FILE)
        file.fields()
        return file.keys()

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        release_fields(by_shard(tables))
        return ()

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        return {**summary, "fields": fields_to_json(release_fields(by_shard(tables)))}


def _shard_fields(splits: Mapping[str, SplitTable]) -> Iterator[tuple[str, Fields]]:
    """Yield a description of each shard's first record, for errors, and the shard's fields."""
    for split, tables in splits.items():
        for table in tables:
            for row in table.select(["key", "source", "fields"])[:1].to_pylist():
                name = f"'{row['key']}' ({split}, {row['source']})"
                yield name, fields_from_json(row["fields"])


def release_fields(splits: Mapping[str, SplitTable]) -> Fields:
    """Merge the fields of all splits, so that a field that is ragged in one is ragged in all."""
    shards = _shard_fields(splits)
    first, joined = next(shards, ("", {}))
    for name, fields in shards:
        joined = join_fields(joined, fields, first, name)
    return joined
