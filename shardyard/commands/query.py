"""`shardyard query`: run SQL on a release's sample table."""

import json
import math
import os
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardyard.commands.options import AsJson, CatalogFile, Ref, release_of
from shardyard.terminal import counted, say, say_json, say_table
from shardyard_store.errors import UsageError
from shardyard_store.errors.messages import one_line

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_ROWS, _MAX_CELL_LENGTH = 100, 80


def query(
    ref: Ref,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One query, in DuckDB's SQL.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Write the result to a .parquet file."),
    ] = None,
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Run SQL on a release's samples.

    The table `samples` has a row for each sample. For a view, the table `left_out` has a row for
    each sample of its parent that it leaves out, with the `cause`.
    """
    from shardyard_assets.releases.querying import run_query

    if output and (output.suffix.lower() != ".parquet" or output.is_dir()):
        raise UsageError(f"--output is {output}. Name a file that ends in .parquet.")
    with run_query(release_of(ref, catalog), sql) as result:
        if output:
            count = _write_parquet(result, output)
            if as_json:
                say_json({"output": str(output), "rows": count})
            else:
                say(f"Wrote {counted(count, 'row')} to {output}")
        elif as_json:
            _print_json(result)
        else:
            _print_table(result)


def _write_parquet(result: "pa.RecordBatchReader", path: Path) -> int:
    """Write the result, and return its number of rows. A failure leaves an earlier file."""
    import pyarrow.parquet as pq

    draft, count = path.with_name(f".{path.name}.{os.getpid()}"), 0
    try:
        with open(draft, "wb") as file, pq.ParquetWriter(file, result.schema) as writer:
            for batch in result:
                writer.write_batch(batch)
                count += len(batch)
        os.replace(draft, path)
    except OSError as error:
        if not error.errno:
            raise  # Arrow passes on the query's own errors as OSError
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Name another file with --output."
        ) from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
    return count


def _print_json(result: "pa.RecordBatchReader") -> None:
    """Print a list with an object for each row, without holding all of them."""
    before = "["
    for row in _rows(result):
        print(f"{before}\n  {json.dumps(row)}", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def _print_table(result: "pa.RecordBatchReader") -> None:
    rows = list(islice(_rows(result, finite=False), _MAX_ROWS + 1))
    cells = [[_as_cell(value) for value in row.values()] for row in rows[:_MAX_ROWS]]
    say_table([result.schema.names, *cells], indent="", left=len(result.schema))
    if len(rows) > _MAX_ROWS:
        say(f"These are the first {_MAX_ROWS} rows. --json and --output give all of them.")


def _as_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return one_line(text, _MAX_CELL_LENGTH)


def _rows(result: "pa.RecordBatchReader", *, finite: bool = True) -> Iterator[dict[str, Any]]:
    """The rows as JSON values. With `finite`, NaN and infinity, which JSON lacks, become null."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, Decimal):  # such as a sum of integers
            return int(value) if value.as_tuple().exponent == 0 else float(value)
        if isinstance(value, float):
            return None if finite and not math.isfinite(value) else value
        if isinstance(value, bytes):
            return value.hex()
        return value if value is None or isinstance(value, int | str) else str(value)

    return (plain(row) for batch in result for row in batch.to_pylist())
