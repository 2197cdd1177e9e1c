"""The checks that a shard must pass before it enters the store."""

from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.recipes.interface import Recipe, SchemaError
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.errors import ShardyardError
from shardyard_store.formats.tar.conformance import must_conform, webdataset_mismatch
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema


class ReadBackError(ShardyardError):
    """A shard's files do not hold what its sample table says."""


def check_schema(table: pa.Table, own_columns: "DataFrameSchema") -> None:
    """Validate a sample table's required columns, and the recipe's `own_columns`."""
    # pandera takes most of a second to import, which a build with nothing to do should not pay.
    from pandera.errors import SchemaErrors
    from pandera.pyarrow import Check, Column

    schema = own_columns
    # pandera takes milliseconds for each column, so it gets the required ones only if it must.
    if schema.strict or schema.ordered or not _required_columns_are_valid(table):
        schema = schema.add_columns(
            {
                "key": Column(pa.string(), Check.str_length(min_value=1), unique=True),
                "source": Column(pa.string()),
                "content_hash": Column(pa.string(), Check.str_length(64, 64)),
            }
        )
    try:
        schema.validate(table, lazy=True)
    except SchemaErrors as error:
        cases = error.failure_cases.to_pylist()
        more = f", and {len(cases) - 1:,} more" if len(cases) > 1 else ""
        raise SchemaError(
            f"The sample table breaks its schema: {_describe(cases[0], table)}{more}."
        ) from None


def _required_columns_are_valid(table: pa.Table) -> bool:
    names = ("key", "source", "content_hash")
    if any(table.column_names.count(name) != 1 for name in names):
        return False
    if any(table[name].type != pa.string() or table[name].null_count for name in names):
        return False
    return bool(
        pc.count_distinct(table["key"]).as_py() == len(table)
        and pc.all(pc.greater(pc.utf8_length(table["key"]), 0)).as_py()
        and pc.all(pc.equal(pc.utf8_length(table["content_hash"]), 64)).as_py()
    )


def check_reads_back(table: pa.Table, recipe: Recipe[Any], job: ShardJob) -> None:
    """Require that a shard's files hold the keys of its sample table, in the same order."""
    try:
        found = list(recipe.read_back(job))
    except (ShardyardError, ValueError) as error:
        raise ReadBackError(f"The shard does not read back: {error}") from error
    listed = table["key"].to_pylist()
    if found != listed:
        unmatched = sorted(set(found) ^ set(listed))
        raise ReadBackError(
            f"The shard reads back {len(found):,} samples, and its table lists {len(listed):,}; "
            + (f"only one of them has '{unmatched[0]}'." if unmatched else "their order differs.")
        )
    _check_webdataset(job)


def _check_webdataset(job: ShardJob) -> None:
    """If the recipe wrote an indexed tar, require that `webdataset` finds the indexed samples."""
    files = [name for name in (TAR_FILE, INDEX_FILE) if (job.folder / name).is_file()]
    if not must_conform(files, job.details):
        return
    index = (job.folder / INDEX_FILE).read_bytes()
    with open(job.folder / TAR_FILE, "rb", buffering=0) as tar:
        mismatch = webdataset_mismatch(iter(partial(tar.read, 1 << 16), b""), index)
    if mismatch:
        raise ReadBackError(
            f"The shard does not read back from {TAR_FILE}: {mismatch}. Fix the recipe, so that "
            "each sample's members are adjacent and named KEY.SUFFIX, with no dot in the key."
        )


def _describe(case: dict[str, Any], table: pa.Table) -> str:
    column, value, row = case["column"], case["failure_case"], case["index"]
    if row is None and column in table.column_names:
        values = table[column].to_pylist()
        row = next((i for i, each in enumerate(values) if str(each) == str(value)), None)
    sample = ""
    if row is not None and "key" in table.column_names:
        sample = f" in the sample '{table['key'][row]}'"
    return f"{column or 'it'} fails {case['check']} with {value}{sample}"
