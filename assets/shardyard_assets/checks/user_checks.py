"""The user's own checks on a release's sample table. Only a clear yes lets a release through."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.printable import listed
from shardyard_assets.user_code.loading import code_hashes, describe_error, load_object
from shardyard_store.errors import UsageError
from shardyard_store.releases.manifest import Check


def user_checks(
    references: Sequence[str], base: Path, tables: Mapping[str, pa.Table]
) -> Iterator[Check]:
    """Each is given all splits as one table, with the column `split`."""
    if not references:
        return
    with_split = (
        table.append_column("split", pa.repeat(split, len(table)))
        for split, table in tables.items()
    )
    table = pa.concat_tables(with_split, promote_options="default")
    for reference in references:
        if problem := _problem(reference, base, table):
            message = f"The check {reference} {problem}"
            yield Check(name=reference, outcome="failed", message=message)
        else:
            yield Check(name=reference, outcome="passed", message="")


def code_of_checks(references: Sequence[str], base: Path) -> dict[str, str]:
    """Hashes that tell when the checks are due again. They enter no fingerprint."""
    hashes: dict[str, str] = {}
    for reference in references:
        with suppress(UsageError):  # running the check tells of it
            hashes |= code_hashes(reference, base)
    return hashes


def _problem(reference: str, base: Path, table: pa.Table) -> str:
    with redirect_stdout(sys.stderr):  # what a check prints must not spoil `--json`
        try:
            check = load_object(reference, base)
        except UsageError as error:
            return f"cannot be loaded. {error}"
        try:
            return _verdict(check(table), table)
        except (Exception, SystemExit) as error:
            return f"raised {describe_error(error, base)}"


def _verdict(answer: Any, table: pa.Table) -> str:
    if isinstance(answer, pa.BooleanScalar | np.bool_):
        answer = pa.scalar(answer).as_py()
        if answer is None:
            return "returned null, which is neither true nor false."
    if answer is None or answer is True:
        return ""
    if answer is False:
        return "returned False."
    if isinstance(answer, str) and answer.strip():
        return f"failed: {answer}"
    if (passed := _as_mask(answer)) is not None and len(passed) == len(table):
        failed = table.select(["split", "key", "source"]).filter(pc.invert(passed.fill_null(False)))
        if not len(failed):
            return ""
        lines = [f"{r['split']}: '{r['key']}' ({r['source']})" for r in failed[:5].to_pylist()]
        return f"fails for {len(failed):,} of {len(table):,} samples.{listed(lines, len(failed))}"
    return (
        f"returned {answer!r:.60}. It should return True or None to pass, False or a message to "
        f"fail, or a boolean for each of the {len(table):,} samples."
    )


def _as_mask(answer: Any) -> pa.Array | pa.ChunkedArray | None:
    if not isinstance(answer, pa.Array | pa.ChunkedArray):
        if not isinstance(answer, list) and getattr(answer, "ndim", None) != 1:
            return None
        try:
            answer = pa.array(answer)
        except pa.ArrowException:
            return None
    return answer if pa.types.is_boolean(answer.type) else None
