"""What all recipes of records share: writing them, and holding them to one set of fields."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from shardyard_assets.recipes.interface import P, Recipe, SchemaError
from shardyard_assets.recipes.job import ShardJob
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

_IDENTITY = {"key": pa.string(), "source": pa.string(), "content_hash": pa.string()}


@dataclass(frozen=True)
class Record:
    key: str
    source: str
    """The `source` of the input that it came from."""
    content_hash: str
    """SHA-256, in hexadecimal, of what it was made from. `diff` and `leakage` compare these."""
    fields: Mapping[str, object]
    columns: Mapping[str, object] = field(default_factory=dict)
    """Its values for the recipe's `columns`."""


class RecordRecipe(Recipe[P]):
    """A subclass gives `list_inputs` and `records`."""

    columns: ClassVar[Mapping[str, pa.DataType]] = {}
    """The recipe's own columns of the sample table."""

    @abstractmethod
    def records(self, job: ShardJob) -> Iterator[Record]:
        """The shard's records. List each sample that gives none with `job.reject`."""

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
                    {name: getattr(record, name) for name in _IDENTITY} | {**record.columns}
                )
            writer.finish()
        index = index_records(job.folder / RECORDS_FILE)
        (job.folder / RECORD_INDEX).write_bytes(table_to_bytes(index))
        table = pa.Table.from_pylist(rows, pa.schema({**_IDENTITY, **self.columns}))
        # The shard's fields, stored once, travel with its table to the release's checks.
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
        release_fields(tables)
        return ()

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        return {**summary, "fields": fields_to_json(release_fields(tables))}


def shard_fields(tables: Mapping[str, pa.Table]) -> Iterator[tuple[str, Fields]]:
    """Each shard's fields, after words that name its first record."""
    for split, table in tables.items():
        for batch in table.to_batches():
            for row in batch.slice(0, 1).to_pylist():
                name = f"'{row['key']}' ({split}, {row['source']})"
                yield name, fields_from_json(row["fields"])


def release_fields(tables: Mapping[str, pa.Table]) -> Fields:
    """Over all splits, so that a field which is ragged in one is a list in every batch."""
    shards = shard_fields(tables)
    first, joined = next(shards, ("", {}))
    for name, fields in shards:
        joined = join_fields(joined, fields, first, name)
    return joined
