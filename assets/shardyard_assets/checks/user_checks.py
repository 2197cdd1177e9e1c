"""The user's own checks on a release's sample table. An ambiguous result counts as a failure."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.messages import listed
from shardyard_assets.user_code.references import code_hashes, describe_error, load_object
from shardyard_store.errors import UsageError
from shardyard_store.releases.manifest import Check
from shardyard_store.releases.sample_table import join_shards, sample_rows


def user_checks(
    references: Sequence[str], base: Path, tables: Mapping[str, pa.Table]
) -> Iterator[Check]:
    """Run each check on one table of all splits, which has the added column `split`."""
    if not references:
        return
    with_split = (
        sample_rows(table, all_columns=True).append_column("split", pa.repeat(split, len(table)))
        for split, table in tables.items()
    )
    table = join_shards(with_split)
    for reference in references:
        if problem := _run_check(reference, base, table):
            message = f"The check {reference} " + problem
            yield Check(name=reference, outcome="failed", message=message)
        else:
            yield Check(name=reference, outcome="passed", message="")


def code_of_checks(references: Sequence[str], base: Path) -> dict[str, str]:
    """Hash the checks' code, so that an edit reruns them. The hashes enter no fingerprint."""
    hashes: dict[str, str] = {}
    for reference in references:
        with suppress(UsageError):  # the error is reported when the check runs
            hashes |= code_hashes(reference, base)
    return hashes


def _run_check(reference: str, base: Path, table: pa.Table) -> str:
    """Load and run a check. Returns why it failed, or an empty string."""
    with redirect_stdout(sys.stderr):  # keep a check's prints out of the `--json` output
        try:
            check = load_object(reference, base)
        except UsageError as error:
            return f"cannot be loaded. {error}"
        try:
            return _describe_failure(check(table), table)
        except (Exception, SystemExit) as error:
            return f"raised {describe_error(error, base)}"


def _describe_failure(result: Any, table: pa.Table) -> str:
    """Interpret a check's return value. Returns why it fails, or an empty string."""
    if isinstance(result, pa.BooleanScalar | np.bool_):
        result = pa.scalar(result).as_py()
        if result is None:
            return "returned null, which is neither true nor false."
    if result is None or result is True:
        return ""
    if result is False:
        return "returned False."
    if isinstance(result, str) and result.strip():
        return f"failed: {result}"
    if (passed := _as_mask(result)) is not None and len(passed) == len(table):
        failed = table.select(["split", "key", "source"]).filter(pc.invert(passed.fill_null(False)))
        if not len(failed):
            return ""
        lines = [f"{r['split']}: '{r['key']}' ({r['source']})" for r in failed[:5].to_pylist()]
        return listed(f"fails for {len(failed):,} of {len(table):,} samples.", lines, len(failed))
    return (
        f"returned {result!r:.60}. It should return True or None to pass, False or a message to "
        f"fail, or a boolean for each of the {len(table):,} samples."
    )


def _as_mask(result: Any) -> pa.Array | pa.ChunkedArray | None:
    if not isinstance(result, pa.Array | pa.ChunkedArray):
        if not isinstance(result, list) and getattr(result, "ndim", None) != 1:
            return None
        try:
            result = pa.array(result)
        except pa.ArrowException:
            return None
    return result if pa.types.is_boolean(result.type) else None
