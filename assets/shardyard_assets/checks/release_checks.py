"""The checks that built shards must pass together before they are released."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.catalog.schema import Strictness
from shardyard_assets.messages import MAX_LISTED, listed
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH
from shardyard_assets.recipes.view import sql
from shardyard_store.errors import ShardyardError
from shardyard_store.errors.messages import as_lines, quoted
from shardyard_store.releases.manifest import Check, Split
from shardyard_store.releases.shards import Reject

RELEASE_CHECKS = {
    "all_shards_present": "Every shard of the source is built and current.",
    "rejects_within_budget": "No more samples are rejected than `max_rejected` allows.",
    "not_empty": "Every split has samples.",
    "keys_unique": "No key comes twice in a split.",
    "leakage": "No two splits hold equal content.",
    "duplicates": "No split holds equal content twice.",
    "not_shrunk": "No split has lost more of its samples than `max_shrink` allows.",
    "recipe_checks": "The recipe finds nothing wrong across the shards.",
}
_WORTH_HASHING = 100_000
"""Below this many values, starting DuckDB costs more than it saves."""


def all_shards_present(total: int, absent: Mapping[str, str]) -> Check:
    """Fail if a shard is missing. `absent` maps each such shard's id to the cause."""
    if not absent:
        return _passed("all_shards_present", f"All {total:,} shards are present.")
    by_cause: dict[str, list[str]] = {}
    for shard, cause in absent.items():
        by_cause.setdefault(cause, []).append(shard)
    lines = [
        f"{shards[0]}{f' and {len(shards) - 1:,} more' if shards[1:] else ''}: " + cause
        for cause, shards in by_cause.items()
    ]
    message = listed(f"{len(absent):,} of {total:,} shards could not be used.", lines)
    return Check(name="all_shards_present", outcome="failed", message=message)


def over_budget(rejected: int, samples: int, max_rejected: float) -> bool:
    return _exceeds(rejected, rejected + samples, max_rejected)


def _exceeds(part: int, whole: int, share: float) -> bool:
    """Compare exactly with the share as it was typed: the float nearest 0.3 is below 3/10."""
    return part > Fraction(str(share)) * whole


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
    message = as_lines(
        listed(f"{share}, and max_rejected is {max_rejected:g}.", lines),
        "Fix or remove them, or raise `checks: {max_rejected: ...}` in the catalog.",
    )
    raised = (each for found in rejects.values() for each in found if each.traceback)
    if first := next(raised, None):
        message = as_lines(
            message,
            f"For '{first.key}':",
            quoted(first.traceback),
            "Rejects are kept with their shards. If the cause was temporary, raise `revision`.",
        )
    return Check(name="rejects_within_budget", outcome="failed", message=message)


def not_empty(splits: Mapping[str, Split], *, is_view: bool) -> Check:
    if empty := [name for name, split in splits.items() if not split.samples]:
        message = f"Every sample of the split '{empty[0]}' is rejected."
        if is_view:
            causes = sum((Counter(split.left_out) for split in splits.values()), Counter[str]())
            left_out = f" Left out: {describe_causes(causes)}." if causes else ""
            message = (
                f"The view selects no sample for the split '{empty[0]}'.{left_out} Loosen its "
                "`where` or `dedupe`, raise its `share`, or remove the split."
            )
        return Check(name="not_empty", outcome="failed", message=message)
    return _passed("not_empty")


def keys_unique(tables: Mapping[str, pa.Table]) -> Check:
    lines = []
    for split, table in tables.items():
        repeated = _repeated(_large_strings(table, "key"))
        sources: dict[str, list[str]] = {}
        for row in _rows_with(table, "key", repeated).to_pylist():
            sources.setdefault(row["key"], []).append(row["source"])
        lines += [f"{split}: '{key}' is in {' and '.join(at)}" for key, at in sources.items()]
    if lines:
        message = listed(f"Keys must be unique in a split, and {len(lines):,} repeat.", lines)
        return Check(name="keys_unique", outcome="failed", message=message)
    return _passed("keys_unique")


def leakage(tables: Mapping[str, pa.Table], mode: Strictness) -> Check:
    if mode == "off":
        return _passed("leakage", "Not looked for, since leakage is off.")
    tables = {split: _with_comparison_hash(table) for split, table in tables.items()}
    lines, total = [], 0
    for first, second in combinations(sorted(tables, key=lambda name: len(tables[name])), 2):
        theirs = _rows_with(tables[second], "content_hash", tables[first]["content_hash"])
        ours = _rows_with(tables[first], "content_hash", theirs["content_hash"])
        total += len(ours)
        for row in ours[:MAX_LISTED].to_pylist():
            match = theirs["key"][pc.index(theirs["content_hash"], row["content_hash"]).as_py()]
            lines.append(f"'{row['key']}' in {first} equals '{match}' in {second}")
    if not total:
        return _passed("leakage")
    message = listed(f"Splits share content in {total:,} of their samples.", lines, total)
    return _failed_or_warned("leakage", mode, message)


def duplicates(tables: Mapping[str, pa.Table], mode: Strictness) -> Check:
    if mode == "off":
        return _passed("duplicates", "Not looked for, since duplicates is off.")
    lines, groups, copies = [], 0, 0
    for split, table in tables.items():
        table = _with_comparison_hash(table)
        repeated = _repeated(table["content_hash"])
        rows = _rows_with(table, "content_hash", repeated)
        groups += len(repeated)
        copies += len(rows) - len(repeated)
        for content in repeated[:MAX_LISTED]:
            keys = rows["key"].filter(pc.equal(rows["content_hash"], content))
            more = f" and {len(keys) - 2:,} more" if len(keys) > 2 else ""
            lines.append(f"{split}: '{keys[0]}' equals '{keys[1]}'{more}")
    if not groups:
        return _passed("duplicates")
    repeat = "samples repeat" if copies > 1 else "sample repeats"
    message = as_lines(
        listed(f"{copies:,} {repeat} the content of another in the same split.", lines, groups),
        "Remove the copies, or set `checks: {duplicates: off}` in the catalog.",
    )
    return _failed_or_warned("duplicates", mode, message)


def not_shrunk(
    name: str, before: Mapping[str, int], now: Mapping[str, int], max_shrink: float
) -> Check:
    """Compare each split's sample count with `latest`. One removed from the catalog is exempt."""
    lines = [
        f"{split}: from {before[split]:,} samples to {count:,}"
        for split, count in now.items()
        if split in before and _exceeds(before[split] - count, before[split], max_shrink)
    ]
    if not lines:
        # The message has no counts: the next build would get others, and rewrite the manifest.
        return _passed("not_shrunk")
    message = as_lines(
        listed(f"It has shrunk against `latest` by more than max_shrink, {max_shrink:g}.", lines),
        f"Restore the source or, if this is wanted, run `shardyard build {name} --allow-shrink`.",
    )
    return Check(name="not_shrunk", outcome="failed", message=message)


def recipe_checks(
    check: Callable[[Mapping[str, pa.Table]], Sequence[str] | bool], tables: Mapping[str, pa.Table]
) -> Check:
    try:
        warnings = check(tables)
    except ShardyardError as error:
        return Check(name="recipe_checks", outcome="failed", message=str(error))
    if isinstance(warnings, bool):  # mistaken for a custom check; False must not pass silently
        message = f"The recipe's `check` returned {warnings}. It should return a list of warnings."
        return Check(name="recipe_checks", outcome="failed", message=message)
    if isinstance(warnings, str):
        warnings = [warnings]
    if warnings:
        return Check(name="recipe_checks", outcome="warned", message=as_lines(*warnings))
    return _passed("recipe_checks")


def describe_causes(left_out: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} ({cause})" for cause, count in left_out.items())


def describe_reject(split: str, reject: Reject) -> str:
    return f"{split}, {reject.source}: {reject.reason}"


def _passed(name: str, message: str = "") -> Check:
    return Check(name=name, outcome="passed", message=message or RELEASE_CHECKS[name])


def _failed_or_warned(name: str, mode: Strictness, message: str) -> Check:
    return Check(name=name, outcome="failed" if mode == "error" else "warned", message=message)


def _large_strings(table: pa.Table, column: str) -> pa.ChunkedArray:
    """Cast a column to large strings. A plain string array holds 2 GB, or 33 million hashes."""
    return table[column].cast(pa.large_string())


def _repeated(values: pa.ChunkedArray) -> pa.Array:
    if len(values) > _WORTH_HASHING:
        # Sorting hashes is several times faster than counting, and leaves few values to count.
        hashes = sql.run("SELECT hash(v) AS h FROM t", t=pa.table({"v": values}))["h"].to_numpy()
        ordered = np.sort(hashes)
        values = values.filter(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    counts = pc.value_counts(values)
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))


def _with_comparison_hash(table: pa.Table) -> pa.Table:
    """Return keys, sources and a `content_hash` that is the media hash where there is one."""
    same = _large_strings(table, "content_hash")
    if MEDIA_HASH in table.column_names:
        same = pc.coalesce(_large_strings(table, MEDIA_HASH), same)
    return table.select(["key", "source"]).append_column("content_hash", same)


def _rows_with(table: pa.Table, column: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    wanted = pc.is_in(_large_strings(table, column), value_set=values)
    return table.select(["key", "source", "content_hash"]).filter(wanted)
