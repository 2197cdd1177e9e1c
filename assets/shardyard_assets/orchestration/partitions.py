"""Group a dataset's shards into Dagster partitions, and describe the state of each."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from shardyard_assets.building.shards import ShardResult
from shardyard_assets.checks.release_checks import describe_reject
from shardyard_assets.inputs.listing import Input
from shardyard_assets.messages import by_cause
from shardyard_assets.planning.plan import Plan
from shardyard_assets.recipes.interface import SchemaError
from shardyard_store.errors import ChecksumError, SourceError
from shardyard_store.errors.messages import as_lines
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import Check

MAX_PARTITIONS = 1024
"""Dagster's lineage view takes minutes to show ten times as many."""

_KEY_DIGITS = (None, 2, 1, 0)
"""How many digits of a shard's hash are in its partition's key. None is all of them."""

_MAX_SHOWN = 20


def group_shards(ids: Sequence[str]) -> dict[str, list[str]]:
    """Return the ids of each partition's shards, by its key.

    Too many shards are grouped by the start of their ids, so a new shard changes one partition.
    """
    groups: dict[str, list[str]] = {}
    for digits in _KEY_DIGITS:
        groups = {}
        for shard in ids:
            groups.setdefault(_key(shard, digits), []).append(shard)
        if len(groups) <= MAX_PARTITIONS:
            break
    return groups


def partition_of(shard: str, keys: Container[str]) -> str | None:
    """The one of `keys` that covers a shard, however the shards were grouped when it was made."""
    return next((key for digits in _KEY_DIGITS if (key := _key(shard, digits)) in keys), None)


def _key(shard: str, digits: int | None) -> str:
    split, _, hashed = shard.rpartition("-")
    return f"{split}-{hashed[:digits]}"


@dataclass(frozen=True)
class Versions:
    """A partition's data versions."""

    raw: str
    shards: str
    """The data version of `shards`, or '' if a shard of the partition is not built."""

    @classmethod
    def of(cls, plan: Plan, results: Sequence[ShardResult]) -> "Versions":
        results = sorted(results, key=lambda each: each.part.id)
        contents = [
            each.record.made_from["content"]
            if each.record
            else hash_json(["stale", stamp(each.part.inputs)])
            for each in results
        ]
        # Without the parents, Dagster would call a partition unsynced that they left unchanged.
        parents = [*filter(None, [plan.parent]), *plan.joins.values()]
        built = [each.record.shard.fingerprint for each in results if each.record]
        return cls(
            _combined([*contents, *parents]), _combined(built) if len(built) == len(results) else ""
        )


@dataclass(frozen=True)
class Partition:
    """All that Dagster shows of a partition."""

    key: str
    versions: Versions
    raw_metadata: dict[str, int | str]
    shards_metadata: dict[str, int | float | str]
    rejects: str
    """A message that lists the first rejects, or '' if there is none."""
    failure: str
    """Why a shard of it could not be built, or ''."""

    @classmethod
    def of(cls, plan: Plan, key: str, results: Sequence[ShardResult]) -> "Partition":
        records = [each.record for each in results if each.record]
        reason = next((each.reason for each in results if each.reason), "")
        versions = Versions.of(plan, results)
        raw: dict[str, int | str] = {
            plan.dataset.recipe.unit: sum(len(each.part.inputs) for each in results),
            "bytes": sum(item.size for each in results for item in each.part.inputs),
        }
        shards: dict[str, int | float | str] = {
            "dagster/partition_row_count": sum(each.shard.samples for each in records),
            "rejected": sum(each.shard.rejected for each in records),
            "bytes": sum(each.shard.size for each in records),
            "why built": reason or "it was not: the stored shard is current",
            "build seconds": sum(each.seconds for each in records),
        }
        if reason and not versions.shards:
            raw["why stale"] = reason
        if key != results[0].part.id:
            raw["shards"] = shards["shards"] = len(results)
        else:
            inputs = results[0].part.inputs
            raw |= {"first": inputs[0].source, "last": inputs[-1].source}
            for record in records:
                shards |= {"checksum": record.shard.checksum, "folder": record.shard.folder}
        rejects = [
            describe_reject(each.part.split, reject)
            for each in results
            if each.record
            for reject in each.record.rejects[:_MAX_SHOWN]
        ]
        return cls(
            key,
            versions,
            raw,
            shards,
            as_lines(f"{shards['rejected']:,} rejected:", *rejects[:_MAX_SHOWN]) if rejects else "",
            _failures(results),
        )


def overall_checks(results: Sequence[ShardResult]) -> list[Check]:
    """The checks that are reported once for all of a run's shards, and name those that fail."""
    failed: dict[str, list[ShardResult]] = {"complete": [], "checksum_matches": [], "schema": []}
    for result in results:
        if error := result.failure and result.failure.error:
            if issubclass(error, SchemaError):
                failed["schema"].append(result)
            elif issubclass(error, SourceError):
                failed["checksum_matches" if error is ChecksumError else "complete"].append(result)
    checks = {
        name: Check(name=name, outcome="failed" if found else "passed", message=_failures(found))
        for name, found in failed.items()
    }
    with_rejects = (each.part for each in results if each.record and each.record.rejects)
    missing = [i.source for part in with_rejects for i in part.inputs if i.problem and not i.file]
    if missing and not failed["complete"]:
        message = f"{len(missing):,} missing, such as {missing[0]}. They are rejected."
        checks["complete"] = Check(name="complete", outcome="warned", message=message)
    return list(checks.values())


def stamp(inputs: Iterable[Input]) -> str:
    """A hash that changes with the inputs, even with those whose content is not hashed yet."""
    return hash_json(
        [
            [each.key, each.fields, each.file or each.digest or (each.remote and each.remote.size)]
            for each in inputs
        ]
    )


def _combined(hashes: Sequence[str]) -> str:
    return (hashes[0] if len(hashes) == 1 else hash_json(hashes))[:12]


def _failures(results: Sequence[ShardResult]) -> str:
    failures = {each.part.id: each.failure.message for each in results if each.failure}
    return as_lines(*by_cause(failures)[:_MAX_SHOWN])
