"""Reading a joined Parquet, CSV or JSON Lines file as Arrow tables with a `key` of text."""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode_text

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 20
_BLOCK_SIZE = 1 << 24
"""The bytes that are parsed at a time. No row of a CSV file may be longer."""
_ID = r"^\s*[+-]?(0[0-9xX]|[0-9]{19,}\s*$)"
"""A cell that would lose its zeros or its last digits as a number."""
_CSV_TYPES = (
    pa.null(),
    pa.int64(),
    pa.bool_(),
    pa.date32(),
    pa.time32("s"),
    *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "ns")),
    pa.float64(),
)
"""The types that pyarrow tries in turn on a column that it reads whole, before text."""


class JoinFile:
    """A joined file, which is streamed. A text file is first read through for its types."""

    def __init__(self, path: Path) -> None:
        self.path = path
        forms: dict[str, type[_Parquet | _Csv | _JsonLines]] = {
            **dict.fromkeys((".parquet", ".pq"), _Parquet),
            **dict.fromkeys((".csv", ".tsv"), _Csv),
            **dict.fromkeys((".jsonl", ".ndjson", ".json"), _JsonLines),
        }
        with self._errors():
            if path.suffix.lower() not in forms:
                raise ValueError("a joined file's name ends in .parquet, .csv, .tsv or .jsonl")
            self._file = forms[path.suffix.lower()](path)
        self.schema = self._checked(self._file.schema)

    def tables(self, names: Collection[str]) -> Iterator[pa.Table]:
        """Yield the rows in batches, with those of `names` that the file has."""
        schema = pa.schema(column for column in self.schema if column.name in names)
        with self._errors():
            for batch in self._file.batches(schema.names):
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


class _Parquet:
    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        self._path = path
        self.schema = parquet.read_schema(path)

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import parquet

        yield from parquet.ParquetFile(self._path, pre_buffer=False).iter_batches(columns=names)


class _Text:
    """Opens a text file as UTF-8. One in another encoding is converted in memory, as a whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._streamed = _is_utf8(path)
        if not self._streamed:
            decode_text(path.read_bytes(), where=path)  # for its warning

    def open(self) -> BinaryIO:
        if not self._streamed:
            return io.BytesIO(decode_text(self._path.read_bytes()).encode())
        file = self._path.open("rb")
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        return file

    def for_arrow(self) -> str | pa.BufferReader:
        """Return a path or a buffer. pyarrow reads ahead on threads, which must not call Python."""
        return str(self._path) if self._streamed else pa.BufferReader(self.open().read())


def _is_utf8(path: Path) -> bool:
    with suppress(UnicodeDecodeError), open(path, encoding="utf-8") as file:
        chunks = iter(partial(file.read, 1 << 20), "")
        # UTF-16 and ISO-2022 can pass for UTF-8.
        return not any("\0" in chunk or "\x1b$B" in chunk for chunk in chunks)
    return False


class _Csv:
    def __init__(self, path: Path) -> None:
        self._text = _Text(path)
        with io.TextIOWrapper(self._text.open(), "utf-8") as lines:
            self._title_lines, self._delimiter = _find_header(lines)
        self.schema = self._infer()

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Leave out empty rows, which spreadsheets write as `,,,`."""
        others = dict.fromkeys(self.schema.names, pa.string())
        for batch in self._open(others | {name: self.schema.field(name).type for name in names}):
            yield batch.select(names).filter(reduce(pc.or_, map(pc.is_valid, batch.columns)))

    def _infer(self) -> pa.Schema:
        """Find the types that fit every row. pyarrow's stream takes those of its first block."""
        first = self._open({"key": pa.string()}).schema
        if len(set(first.names)) < len(first):
            return first  # which is refused
        types = dict(zip(first.names, first.types, strict=True))
        numbers = (pa.null(), pa.int64(), pa.float64())
        ids: set[str] = set()
        for cells in self._open(dict.fromkeys(types, pa.string())):
            maybe = (name for name in types.keys() - ids if types[name] in numbers)
            ids |= {n for n in maybe if pc.any(pc.match_substring_regex(cells[n], _ID)).as_py()}
        typed = {name: kind for name, kind in types.items() if kind in _CSV_TYPES}
        if typed and not self._fits(typed):
            for name, kind in typed.items():
                wider = _CSV_TYPES[_CSV_TYPES.index(kind) :]
                types[name] = next((t for t in wider if self._fits({name: t})), pa.string())
        return pa.schema(types | {name: pa.string() for name in ids if types[name] in numbers})

    def _fits(self, types: Mapping[str, pa.DataType]) -> bool:
        with suppress(pa.ArrowInvalid):
            deque(self._open(types, list(types)), maxlen=0)
            return True
        return False

    def _open(
        self, types: Mapping[str, pa.DataType], names: list[str] | None = None
    ) -> pa.RecordBatchReader:
        from pyarrow import csv as arrow_csv

        return arrow_csv.open_csv(
            self._text.for_arrow(),
            arrow_csv.ReadOptions(block_size=_BLOCK_SIZE, skip_rows=self._title_lines),
            arrow_csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
            # A caption may be the word "null".
            arrow_csv.ConvertOptions(
                column_types=types,
                include_columns=names,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


def _find_header(lines: Iterable[str]) -> tuple[int, str]:
    """Return the number of lines above the one that names `key`, and its delimiter.

    Only a title, a blank line or Excel's `sep=` may stand there, so none has several values.
    """
    for number, line in enumerate(islice(lines, _MAX_TITLE_LINES + 1)):
        rows = {d: next(csv.reader([line.lstrip(" ")], delimiter=d)) for d in _DELIMITERS}
        if delimiter := next((d for d, cells in rows.items() if "key" in cells), None):
            return number, delimiter
        if len(re.split(f"[{_DELIMITERS}]", line.strip(f"{_DELIMITERS} \n"))) > 1:
            break
    return 0, ","


class _JsonLines:
    def __init__(self, path: Path) -> None:
        self._text = _Text(path)
        self.schema = pa.schema([])
        for table in self._tables(None):
            found = pa.schema(map(_with_dates_as_text, table.schema))
            self.schema = pa.unify_schemas([self.schema, found], promote_options="permissive")

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        for table in self._tables(self.schema):
            yield from table.to_batches()

    def _tables(self, schema: pa.Schema | None) -> Iterator[pa.Table]:
        """Parse a block of whole lines at a time."""
        from pyarrow import json as arrow_json

        line = 1
        with self._text.open() as file:
            while (block := file.read(_BLOCK_SIZE) + file.readline()) or line == 1:
                options = arrow_json.ReadOptions(block_size=len(block) + 1)
                try:
                    yield arrow_json.read_json(
                        pa.BufferReader(block), options, arrow_json.ParseOptions(schema)
                    )
                except pa.ArrowInvalid as error:
                    counted = f", counted from line {line:,}" if line > 1 else ""
                    raise ValueError(f"{error}{counted}") from None
                line += max(1, block.count(b"\n"))


def _with_dates_as_text(column: pa.Field) -> pa.Field:
    """Type a column's timestamps as text. pyarrow infers them from text, and loses its spelling."""
    if pa.types.is_struct(column.type):
        return column.with_type(pa.struct(map(_with_dates_as_text, column.type)))
    if pa.types.is_list(column.type):
        return column.with_type(pa.list_(_with_dates_as_text(column.type.value_field)))
    return column.with_type(pa.string()) if pa.types.is_timestamp(column.type) else column
