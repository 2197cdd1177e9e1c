"""The checks that built shards must pass together before they are released."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import pyarrow as pa

from shardyard_assets.catalog.schema import Strictness
from shardyard_assets.checks.repeats import Repeats
from shardyard_assets.messages import MAX_LISTED, by_cause, listed
from shardyard_assets.recipes.split_tables import SplitTable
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


def all_shards_present(total: int, absent: Mapping[str, str]) -> Check:
    """Fail if a shard is missing. `absent` maps each such shard's id to the cause."""
    if not absent:
        return _passed("all_shards_present", f"All {total:,} shards are present.")
    message = listed(f"{len(absent):,} of {total:,} shards could not be used.", by_cause(absent))
    return Check(name="all_shards_present", outcome="failed", message=message)


def over_budget(rejected: int, samples: int, max_rejected: float) -> bool:
    return _exceeds(rejected, rejected + samples, max_rejected)


def _exceeds(part: int, whole: int, share: float) -> bool:
    """Compare exactly with the share as it was typed: the float nearest 0.3 is below 3/10."""
    return part > Fraction(str(share)) * whole


def rejects_within_budget(
    rejects: Mapping[str, Sequence[Reject]], samples: int, max_rejected: float
) -> Check:
    if not (count := sum(map(len, rejects.values()))):
        return _passed("rejects_within_budget", "No sample is rejected.")
    share = f"{count:,} of {samples + count:,} samples {'are' if count > 1 else 'is'} rejected"
    if not over_budget(count, samples, max_rejected):
        return _passed("rejects_within_budget", f"{share}; max_rejected is {max_rejected:g}.")
    lines = [describe_reject(split, r) for split in rejects for r in rejects[split][:MAX_LISTED]]
    message = as_lines(
        listed(f"{share}, and max_rejected is {max_rejected:g}.", lines, count),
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


def keys_unique(splits: Mapping[str, SplitTable], find: Callable[[], Repeats]) -> Check:
    if not (repeated := find().keys).count:
        return _passed("keys_unique")
    lines = []
    for split, rows in repeated.first:
        [key] = splits[split].values("key", rows[:1])
        lines.append(f"{split}: '{key}' is in {' and '.join(splits[split].values('source', rows))}")
    heading = f"Keys must be unique in a split, and {repeated.count:,} repeat."
    message = listed(heading, lines, repeated.count)
    return Check(name="keys_unique", outcome="failed", message=message)


def leakage(
    splits: Mapping[str, SplitTable], find: Callable[[], Repeats], mode: Strictness
) -> Check:
    if mode == "off":
        return _passed("leakage", "Not looked for, since leakage is off.")
    leaks = find().leaks
    if not (total := sum(each.count for each in leaks.values())):
        return _passed("leakage")
    shown = [(pair, rows) for pair, each in leaks.items() for rows in each.first][:MAX_LISTED]
    lines = []
    for (first, second), (row, match) in shown:
        [ours], [theirs] = splits[first].values("key", [row]), splits[second].values("key", [match])
        lines.append(f"'{ours}' in {first} equals '{theirs}' in {second}")
    message = listed(f"Splits share content in {total:,} of their samples.", lines, total)
    return _failed_or_warned("leakage", mode, message)


def duplicates(
    splits: Mapping[str, SplitTable], find: Callable[[], Repeats], mode: Strictness
) -> Check:
    if mode == "off":
        return _passed("duplicates", "Not looked for, since duplicates is off.")
    if not (groups := find().contents).count:
        return _passed("duplicates")
    lines = []
    for split, rows in groups.first:
        keys = splits[split].values("key", rows[:2])
        more = f" and {len(rows) - 2:,} more" if len(rows) > 2 else ""
        lines.append(f"{split}: '{keys[0]}' equals '{keys[1]}'{more}")
    repeat = "samples repeat" if groups.copies > 1 else "sample repeats"
    heading = f"{groups.copies:,} {repeat} the content of another in the same split."
    message = as_lines(
        listed(heading, lines, groups.count),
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
