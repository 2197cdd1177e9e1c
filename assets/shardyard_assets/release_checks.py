"""The checks that stand between built shards and a release."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from textwrap import indent
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_store.errors import ShardyardError
from shardyard_store.manifest import Check
from shardyard_store.shards import Reject

RELEASE_CHECKS = {
    "all_shards_present": "Every shard of the source is built and current.",
    "rejects_within_budget": "No more samples are rejected than `max_rejected` allows.",
    "not_empty": "Every split has samples.",
    "keys_unique": "No key comes twice in a split.",
    "leakage": "No two splits hold equal content.",
    "recipe_checks": "The recipe finds nothing wrong across the shards.",
}
_SHOWN = 5


def all_shards_present(total: int, absent: Mapping[str, str]) -> Check:
    """`absent` gives the cause for each shard that is not there."""
    if not absent:
        return _passed("all_shards_present", f"All {total:,} shards are present.")
    by_cause: dict[str, list[str]] = {}
    for shard, cause in absent.items():
        by_cause.setdefault(cause, []).append(shard)
    lines = [
        f"{shards[0]}{f' and {len(shards) - 1:,} more' if shards[1:] else ''}: {cause}"
        for cause, shards in by_cause.items()
    ]
    message = f"{len(absent):,} of {total:,} shards could not be used.{listed(lines)}"
    return Check(name="all_shards_present", outcome="failed", message=message)


def over_budget(rejected: int, samples: int, max_rejected: float) -> bool:
    return rejected > 0 and rejected / (rejected + samples) > max_rejected


def rejects_within_budget(
    rejects: Mapping[str, Sequence[Reject]], samples: int, max_rejected: float
) -> Check:
    lines = [describe_reject(split, each) for split, found in rejects.items() for each in found]
    if not lines:
        return _passed("rejects_within_budget", "No sample is rejected.")
    total = samples + len(lines)
    share = f"{len(lines):,} of {total:,} samples {'are' if lines[1:] else 'is'} rejected"
    if not over_budget(len(lines), samples, max_rejected):
        return _passed("rejects_within_budget", f"{share}; max_rejected is {max_rejected:g}.")
    message = (
        f"{share}, and max_rejected is {max_rejected:g}.{listed(lines)}\n"
        "Mend or remove them, or raise `checks: {max_rejected: ...}` in the catalog."
    )
    raised = (each for found in rejects.values() for each in found if each.traceback)
    if first := next(raised, None):
        message += f"\nFor '{first.key}':\n{indent(first.traceback, '  ')}"
        message += (
            "\nRejects are kept with their shards. If the cause lay elsewhere, raise `revision`."
        )
    return Check(name="rejects_within_budget", outcome="failed", message=message)


def not_empty(tables: Mapping[str, pa.Table]) -> Check:
    if empty := [split for split, table in tables.items() if not table.num_rows]:
        message = f"Every sample of the split '{empty[0]}' is rejected."
        return Check(name="not_empty", outcome="failed", message=message)
    return _passed("not_empty", "Every split has samples.")


def keys_unique(tables: Mapping[str, pa.Table]) -> Check:
    lines = []
    for split, table in tables.items():
        counts = pc.value_counts(_wide(table, "key"))
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        sources: dict[str, list[str]] = {}
        for row in _rows_with(table, "key", repeated).to_pylist():
            sources.setdefault(row["key"], []).append(row["source"])
        lines += [f"{split}: '{key}' is in {' and '.join(at)}" for key, at in sources.items()]
    if lines:
        message = f"Keys must be unique in a split, and {len(lines):,} repeat.{listed(lines)}"
        return Check(name="keys_unique", outcome="failed", message=message)
    return _passed("keys_unique", "Every key is unique in its split.")


def leakage(tables: Mapping[str, pa.Table], mode: Literal["warn", "error", "off"]) -> Check:
    if mode == "off":
        return _passed("leakage", "Not looked for, since leakage is off.")
    lines = []
    for first, second in combinations(sorted(tables, key=lambda name: len(tables[name])), 2):
        theirs = _rows_with(tables[second], "content_hash", _wide(tables[first], "content_hash"))
        ours = _rows_with(tables[first], "content_hash", _wide(theirs, "content_hash"))
        twins = {row["content_hash"]: row["key"] for row in theirs.to_pylist()}
        lines += [
            f"'{row['key']}' in {first} equals '{twins[row['content_hash']]}' in {second}"
            for row in ours.to_pylist()
        ]
    if not lines:
        return _passed("leakage", "No two splits hold equal content.")
    return Check(
        name="leakage",
        outcome="failed" if mode == "error" else "warned",
        message=f"Splits share content in {len(lines):,} of their samples.{listed(lines)}",
    )


def recipe_checks(
    check: Callable[[Mapping[str, pa.Table]], Sequence[str]], tables: Mapping[str, pa.Table]
) -> Check:
    try:
        warnings = check(tables)
    except ShardyardError as error:
        return Check(name="recipe_checks", outcome="failed", message=str(error))
    if warnings:
        return Check(name="recipe_checks", outcome="warned", message="\n".join(warnings))
    return _passed("recipe_checks", RELEASE_CHECKS["recipe_checks"])


def describe_reject(split: str, reject: Reject) -> str:
    return f"{split}, {reject.source}: {reject.reason}"


def _passed(name: str, message: str) -> Check:
    return Check(name=name, outcome="passed", message=message)


def listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in [*lines[:_SHOWN], *more])


def _wide(table: pa.Table, column: str) -> pa.ChunkedArray:
    """A plain string array ends at 2 GB, which is 33 million hashes."""
    return table[column].cast(pa.large_string())


def _rows_with(table: pa.Table, column: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    wanted = pc.is_in(_wide(table, column), value_set=values)
    return table.select(["key", "source", "content_hash"]).filter(wanted)
