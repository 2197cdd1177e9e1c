"""Report a build's results as Dagster events, separately for each partition.

Step outputs cannot do this: a range of partitions would share one outcome and one data version.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg

from shardyard_assets.building.build import BuildReport
from shardyard_assets.building.candidate import Candidate
from shardyard_assets.building.shards import ShardResult
from shardyard_assets.catalog.schema import check_label
from shardyard_assets.checks.release_checks import describe_reject
from shardyard_assets.checks.shard_checks import ReadBackError
from shardyard_assets.orchestration import internals
from shardyard_assets.orchestration.markdown import as_markdown
from shardyard_assets.orchestration.names import (
    RAW_CHECKS,
    SHARD_CHECKS,
    Names,
    code_version,
)
from shardyard_assets.orchestration.release_metadata import release_metadata
from shardyard_assets.planning.layout import Part
from shardyard_assets.planning.plan import Plan
from shardyard_assets.recipes.interface import SchemaError
from shardyard_store.errors import ChecksumError, SourceError
from shardyard_store.errors.messages import as_lines
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import Check
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import ShardRecord
from shardyard_store.releases.store import Store

Event = dg.AssetMaterialization | dg.AssetCheckEvaluation
_MAX_SHOWN = 20


class Reporter:
    """Creates a build's events.

    Pass each event to Dagster before taking the next one, which may refer to it.
    """

    def __init__(
        self,
        instance: dg.DagsterInstance,
        names: Names,
        plan: Plan,
        assets: Collection[dg.AssetKey] | None,
    ) -> None:
        """Only `assets` are reported as materialised; None means all three."""
        self._instance = instance
        self._dataset = dataset = plan.dataset
        self._parents = [*filter(None, [plan.parent]), *plan.joins.values()]
        self._previous_version = plan.latest
        self._names = names
        self._assets = {names.raw, names.shards, names.release} if assets is None else assets
        self._stored = Store(dataset.store).dataset(dataset.name)
        self._code_version = code_version(dataset)
        self._latest_cache: dict[dg.AssetKey, tuple[str | None, dg.EventLogRecord | None]] = {}

    def already_reported(self, records: Mapping[str, ShardRecord]) -> set[str]:
        """The ids of the shards that Dagster already shows as current, with all checks passed."""
        raw = internals.green_partitions(self._instance, self._names.raw, RAW_CHECKS)
        shards = internals.green_partitions(self._instance, self._names.shards, SHARD_CHECKS)
        return {
            name
            for name, record in records.items()
            if raw.get(name) == self._raw_version(record.made_from["content"])
            and shards.get(name) == record.shard.fingerprint[:12]
        }

    def raw(self, result: ShardResult) -> Iterator[Event]:
        asset, part, failure = self._names.raw, result.part, result.failure
        if failure and failure.error and issubclass(failure.error, SourceError):
            name = "checksum_matches" if failure.error is ChecksumError else "complete"
            yield from self._checks(asset, part.id, [_failed(name, failure.message)])
            return
        content = result.record.made_from["content"] if result.record else _content(part)
        if asset in self._assets:
            metadata = {
                self._dataset.recipe.unit: len(part.inputs),
                "bytes": sum(each.size for each in part.inputs),
                "first": part.inputs[0].source,
                "last": part.inputs[-1].source,
            }
            parents = [self._names.of(name).release for name in self._dataset.parents]
            yield self._materialised(asset, part.id, self._raw_version(content), parents, metadata)
        complete = _passed("complete")
        if missing := [each.source for each in part.inputs if each.problem and not each.file]:
            message = f"{len(missing):,} missing, such as {missing[0]}. They are rejected."
            complete = Check(name="complete", outcome="warned", message=message)
        yield from self._checks(asset, part.id, [complete, _passed("checksum_matches")])

    def shard(self, result: ShardResult, *, rejects_block: bool = False) -> Iterator[Event]:
        asset, part, record = self._names.shards, result.part, result.record
        if record is None:
            message = result.failure.message if result.failure else "The shard is not built."
            error = result.failure and result.failure.error
            named = {SchemaError: ["schema"], ReadBackError: ["reads_back"]}
            failed = next((v for k, v in named.items() if k is error), list(SHARD_CHECKS))
            yield from self._checks(asset, part.id, [_failed(name, message) for name in failed])
            return
        shard = record.shard
        accepted = _passed("samples_accepted")
        rejects = [describe_reject(part.split, each) for each in record.rejects]
        if rejects:
            accepted = Check(
                name="samples_accepted",
                outcome="failed" if rejects_block else "warned",
                message=as_lines(f"{len(rejects):,} rejected:", *rejects[:_MAX_SHOWN]),
            )
        if asset in self._assets and accepted.outcome != "failed":
            metadata = {
                "dagster/partition_row_count": shard.samples,
                "rejected": shard.rejected,
                "bytes": shard.size,
                "why built": result.reason or "it was not: the stored shard is current",
                "build seconds": record.seconds,
                "checksum": shard.checksum,
                "path": dg.MetadataValue.path(
                    self._stored.folder.where(self._stored.shard_file(shard, ""))
                ),
            }
            yield self._materialised(
                asset, part.id, shard.fingerprint[:12], [self._names.raw], metadata
            )
        yield from self._checks(
            asset, part.id, [_passed("schema"), _passed("reads_back"), accepted]
        )

    def release(self, candidate: Candidate, report: BuildReport | None) -> Iterator[Event]:
        asset, manifest = self._names.release, candidate.manifest
        if manifest and report and report.published:
            last = self._latest(asset, None)
            shown = last.asset_materialization if last else None
            metadata = release_metadata(
                Release(self._stored, manifest),
                self._previous_version,
                shown.metadata if shown else None,
            )
            yield self._materialised(asset, None, manifest.version, [self._names.shards], metadata)
        yield from self._checks(asset, None, candidate.checks)

    def _raw_version(self, content: str) -> str:
        """The data version of a `raw` partition.

        It includes the parents' versions, or Dagster would show an unchanged shard as unsynced
        after a parent changes.
        """
        return (hash_json([content, *self._parents]) if self._parents else content)[:12]

    def _materialised(
        self,
        asset: dg.AssetKey,
        partition: str | None,
        version: str,
        parents: Sequence[dg.AssetKey],
        metadata: Mapping[str, Any],
    ) -> dg.AssetMaterialization:
        code = self._code_version if parents else None
        # The parents of `raw` are releases, which have no partitions.
        parent_partition = None if asset == self._names.raw else partition
        records = [self._latest(parent, parent_partition) for parent in parents]
        self._latest_cache.pop(asset, None)
        tags = internals.version_tags(version, code, records)
        return dg.AssetMaterialization(asset, partition=partition, metadata=metadata, tags=tags)

    def _checks(
        self, asset: dg.AssetKey, partition: str | None, checks: Sequence[Check]
    ) -> Iterator[Event]:
        latest = self._latest(asset, partition)
        for check in checks:
            is_error = check.outcome != "warned"
            yield dg.AssetCheckEvaluation(
                asset_key=asset,
                check_name=check_label(check.name),
                partition=partition,
                passed=check.outcome == "passed",
                severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
                description=as_markdown(check.message),
                target_materialization_data=internals.check_target(latest) if latest else None,
            )

    def _latest(self, asset: dg.AssetKey, partition: str | None) -> dg.EventLogRecord | None:
        """The latest materialisation, cached because the asset's checks and child also need it."""
        if asset not in self._latest_cache or self._latest_cache[asset][0] != partition:
            partitions = [partition] if partition else None
            wanted = dg.AssetRecordsFilter(asset, asset_partitions=partitions)
            records = self._instance.fetch_materializations(wanted, limit=1).records
            self._latest_cache[asset] = partition, next(iter(records), None)
        return self._latest_cache[asset][1]


def _content(part: Part) -> str:
    return hash_json([each.digest for each in part.inputs])


def _passed(name: str) -> Check:
    return Check(name=name, outcome="passed", message="")


def _failed(name: str, message: str) -> Check:
    return Check(name=name, outcome="failed", message=message)
