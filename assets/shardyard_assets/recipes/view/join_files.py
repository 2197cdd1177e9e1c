"""Reading a joined Parquet, CSV or JSON Lines file as Arrow tables with a `key` of text."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode_text

_DELIMITERS = ",\t;|"
_BLOCK_SIZE = 1 << 26
"""No row of a text file may be longer."""
_ID = r"^\s*[+-]?(0[0-9xX]|[0-9]{19,}\s*$)"
"""A cell that would lose its zeros or its last digits as a number."""


class JoinFile:
    """A joined file. Parquet is streamed, and a text file is read whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._table: pa.Table | None = None
        readers = {".csv": _read_csv, ".tsv": _read_csv}
        readers |= dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json_lines)
        suffix = path.suffix.lower()
        with self._errors():
            if suffix in (".parquet", ".pq"):
                from pyarrow import parquet

                schema = parquet.read_schema(path)
            elif suffix in readers:
                self._table = readers[suffix](decode_text(path.read_bytes(), where=path))
                schema = self._table.schema
            else:
                raise ValueError("a joined file's name ends in .parquet, .csv, .tsv or .jsonl")
        self.schema = self._checked(schema)

    def tables(self, names: Collection[str]) -> Iterator[pa.Table]:
        """Yield the rows in batches, with those of `names` that the file has."""
        from pyarrow import parquet

        schema = pa.schema(column for column in self.schema if column.name in names)
        with self._errors():
            if self._table is None:
                batches = parquet.ParquetFile(self.path).iter_batches(columns=schema.names)
            else:
                batches = self._table.to_batches()
            for batch in batches:
                if batch["key"].null_count:
                    raise ValueError("one of its rows has no key")
                yield pa.Table.from_batches([batch]).select(schema.names).cast(schema)

    def _checked(self, schema: pa.Schema) -> pa.Schema:
        folded = [name.lower() for name in schema.names]
        if "key" not in schema.names:
            hint = nearest_hint("key", schema.names)
            raise SourceError(f"{self.path} has no column 'key', so it cannot be joined. {hint}")
        if twice := next((name for name in folded if folded.count(name) > 1), None):
            raise SourceError(f"{self.path} has two columns named '{twice}'. Rename one of them.")
        key = _plain(schema.field("key").type)
        if key != pa.string() and not pa.types.is_integer(key):
            raise SourceError(f"The keys in {self.path} are {key}. Write them as text.")
        named = (column for column in schema if column.name)  # pandas gives its index no name
        return pa.schema(
            (c.name, pa.string() if c.name == "key" else _plain(c.type)) for c in named
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, csv.Error, pa.ArrowException) as error:
            cause = str(error).rstrip(".")
            raise SourceError(f"Cannot join {self.path}: {cause}. Correct the file.") from None
        except OSError as error:
            raise unreadable_error(str(self.path), error) from error


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type in which a column is given to DuckDB. One with no values counts as text."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if kind in (pa.null(), pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.float32() if kind == pa.float16() else kind


def _read_csv(text: str) -> pa.Table:
    from pyarrow import csv as arrow_csv

    header = text.lstrip().partition("\n")[0]
    fitting = (each for each in _DELIMITERS if "key" in next(csv.reader([header], delimiter=each)))
    delimiter = next(fitting, ",")

    def read(text_columns: Collection[str]) -> pa.Table:
        types = dict.fromkeys(text_columns, pa.string())
        return arrow_csv.read_csv(
            io.BytesIO(text.encode()),
            arrow_csv.ReadOptions(block_size=_BLOCK_SIZE),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            # A caption may be the word "null".
            arrow_csv.ConvertOptions(
                column_types=types, null_values=[""], strings_can_be_null=True
            ),
        )

    table = read(["key"])
    numbers = [n for n, kind in enumerate(table.schema.types) if kind in (pa.int64(), pa.float64())]
    cells = read(table.column_names) if numbers else table
    for number in numbers:
        if pc.any(pc.match_substring_regex(cells[number], _ID)).as_py():
            table = table.set_column(number, cells.field(number), cells[number])
    return table


def _read_json_lines(text: str) -> pa.Table:
    from pyarrow import json as arrow_json

    def read(text_columns: Collection[str]) -> pa.Table:
        return arrow_json.read_json(
            io.BytesIO(text.encode()),
            arrow_json.ReadOptions(block_size=_BLOCK_SIZE),
            arrow_json.ParseOptions(pa.schema((name, pa.string()) for name in text_columns)),
        )

    table = read(())
    # pyarrow turns text that looks like a date into a timestamp, which loses its spelling.
    dates = [column.name for column in table.schema if pa.types.is_timestamp(column.type)]
    return read(dates) if dates else table
