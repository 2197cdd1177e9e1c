"""Report the state of a dataset as Dagster events, separately for each partition.

Step outputs cannot do this: a range of partitions would share one outcome and one data version.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import dagster as dg

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.catalog.schema import check_label
from shardyard_assets.orchestration import internals
from shardyard_assets.orchestration.markdown import as_markdown
from shardyard_assets.orchestration.names import PARTITION_CHECKS, RAW_CHECKS, Names
from shardyard_assets.orchestration.partitions import Partition, Versions, partition_of
from shardyard_assets.orchestration.release_metadata import release_metadata
from shardyard_assets.orchestration.runs import PROCESS_TAG, is_requested
from shardyard_assets.orchestration.specs import DatasetSpecs
from shardyard_assets.releases.verify import VerifyReport
from shardyard_store.errors.messages import as_lines
from shardyard_store.hashing import hash_json
from shardyard_store.io.processes import this_process
from shardyard_store.releases.manifest import Check
from shardyard_store.releases.release import Release, open_release
from shardyard_store.releases.store import Store
from shardyard_store.releases.views import base_release

Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
"""The configuration of a run in this process, whose terminal is not Dagster's."""


class Reporter:
    """Creates a dataset's events, for a run or for `report_outside_run`.

    Pass each event to Dagster before taking the next one, which may refer to it.
    """

    def __init__(
        self, instance: dg.DagsterInstance, specs: DatasetSpecs, dataset: DatasetEntry
    ) -> None:
        self._instance = instance
        self._dataset = dataset
        self._names = specs.names
        self._deps = {
            spec.key: [dep.asset_key for dep in spec.deps] for spec in (*specs.built, specs.release)
        }
        self._stored = Store(dataset.store).dataset(dataset.name)

    def shown(self) -> dict[str, Versions]:
        """The versions that Dagster shows, by partition. `shards` is '' unless it is in sync."""
        raw = internals.partition_versions(self._instance, self._names.raw)
        shards = internals.partition_versions(self._instance, self._names.shards)
        return {
            key: Versions(version, shards[key][0] if shards.get(key, ("", 0))[1] > event else "")
            for key, (version, event) in raw.items()
        }

    def built_versions(self) -> dict[str, str]:
        """The version of `shards` that Dagster last recorded for each partition."""
        found = internals.partition_versions(self._instance, self._names.shards)
        return {key: version for key, (version, _) in found.items()}

    def readable(self) -> set[str | None]:
        """The partitions that have passed the check `reads_back`."""
        check = dg.AssetCheckKey(self._names.shards, "reads_back")
        return internals.passed_partitions(self._instance, check)

    def raw(self, partition: Partition) -> Iterator[Event]:
        asset, version = self._names.raw, partition.versions.raw
        # Naming `source` as an input would make every partition unsynced when one file changes.
        inputs = [self._latest(each) for each in self._deps[asset] if self._dataset.parents]
        yield self._materialised(asset, partition.key, version, inputs, partition.raw_metadata)

    def shards(
        self, partition: Partition, *, materialise: bool = True, rejects_block: bool = False
    ) -> Iterator[Event]:
        asset, key = self._names.shards, partition.key
        if not partition.versions.shards:
            message = partition.failure or "It is not built."
            yield from self._checks(asset, key, [_failed(c, message) for c in PARTITION_CHECKS])
            return
        accepted = _passed("samples_accepted")
        if partition.rejects:
            outcome = "failed" if rejects_block else "warned"
            accepted = Check(name=accepted.name, outcome=outcome, message=partition.rejects)
        if materialise and accepted.outcome != "failed":
            metadata: dict[str, Any] = dict(partition.shards_metadata)
            if folder := metadata.pop("folder", None):
                where = self._stored.folder.where(f"{self._stored.prefix}/{folder}")
                metadata["path"] = dg.MetadataValue.path(where)
            inputs = [
                self._latest(d, key if d == self._names.raw else None) for d in self._deps[asset]
            ]
            yield self._materialised(asset, key, partition.versions.shards, inputs, metadata)
        yield from self._checks(asset, key, [_passed("reads_back"), accepted])

    def overall(self, checks: Sequence[Check], *, of_shards: bool = True) -> Iterator[Event]:
        """Report the checks of `raw` and `shards` that have no partitions."""
        yield from self._checks(self._names.raw, None, [c for c in checks if c.name in RAW_CHECKS])
        others = [check for check in checks if of_shards and check.name not in RAW_CHECKS]
        yield from self._checks(self._names.shards, None, others)

    def release(
        self, release: Release, previous: str | None, *, in_sync: bool = True
    ) -> Iterator[Event]:
        """Report `release` as the one that loaders get, in place of the version `previous`.

        Without `in_sync`, the asset stays as synced or unsynced as it was.
        """
        asset, version = self._names.release, release.manifest.version
        last = self._last(asset)
        metadata = release_metadata(release, previous, last.metadata if last else None)
        if not self._last(self._names.source):
            yield self._source(version, f"It makes {release.ref}.")
        if in_sync or not last:
            inputs = [self._latest(each) for each in self._deps[asset]]
            yield self._materialised(asset, None, version, inputs, metadata)
        else:
            tags = {**(last.tags or {}), internals.DATA_VERSION: version}
            yield dg.AssetMaterialization(asset, metadata=metadata, tags=tags)

    def release_checks(self, checks: Sequence[Check]) -> Iterator[Event]:
        yield from self._checks(self._names.release, None, checks)

    def latest(self, *, in_sync: bool = False, again: bool = False) -> Iterator[Event]:
        """Report `latest` unless Dagster shows it already, or `again`.

        With `in_sync`, it is also reported if Dagster takes it to be behind one of its parents.
        """
        if not (version := self._stored.pointers.read().latest):
            return
        names = self._names
        last = self._last(names.release)
        shown = internals.data_version_of(last)
        is_behind = in_sync and (
            not internals.input_version(last, names.source)
            or any(
                internals.input_version(last, each) != internals.data_version_of(self._last(each))
                for each in self._deps[names.release]
                if each not in (names.source, names.shards)
            )
        )
        if shown != version or is_behind or again:
            release = open_release(f"{self._dataset.name}@{version}", self._dataset.store)
            yield from self.release(release, shown, in_sync=in_sync)
            yield from self.release_checks(release.manifest.checks)

    def source(self, change: str | None, reason: str) -> Iterator[Event]:
        """Make `release` unsynced while the source has a `change`, which is a hash of its state.

        A build leaves the source's version as it is, so only a change starts an automatic run.
        """
        built_from = internals.input_version(self._last(self._names.release), self._names.source)
        version = built_from
        if change:
            version = (hash_json(change) if change[:12] == built_from else change)[:12]
        if version and version != internals.data_version_of(self._last(self._names.source)):
            yield self._source(version, reason)

    def verification(self, release: Release, report: VerifyReport) -> Iterator[Event]:
        """Fail the checks of what `verify` found damaged, and pass those of what is intact."""
        names = self._names
        holders = {each.dataset.name: each for each in (release, base_release(release))}
        for name, holder in holders.items():
            yield from self._read_back(names.of(name), holder, report)
        if report.ok:
            found: dict[str, Any] = {"files": report.files, "bytes": report.bytes}
            yield dg.AssetObservation(names.release, metadata={"verified": release.ref, **found})
        present = "all_shards_present"
        if not report.ok:
            yield from self.release_checks([_failed(present, report.message)])
        elif (last := self._stored.last_build()) and last.version:  # or its failure would be hidden
            yield from self.release_checks([_passed(present)])

    def _read_back(self, names: Names, release: Release, report: VerifyReport) -> Iterator[Event]:
        keys = set(self._instance.get_dynamic_partitions(names.partitions))
        shards = [shard for split in release.manifest.splits.values() for shard in split.shards]
        partitions = {shard.id: key for shard in shards if (key := partition_of(shard.id, keys))}
        problems: dict[str, list[str]] = {}
        for problem in report.problems:
            if key := partitions.get(problem.shard or ""):
                problems.setdefault(key, []).append(str(problem))
        for key, found in problems.items():
            failed = _failed("reads_back", as_lines(*found[:20], report.advice))
            yield from self._checks(names.shards, key, [failed])
        if names == self._names:  # a partition that is not in sync has failed for another reason
            synced = {key for key, versions in self.shown().items() if versions.shards}
            intact = synced.intersection(partitions.values()) - problems.keys()
            for key in sorted(intact - self.readable()):
                yield from self._checks(names.shards, key, [_passed("reads_back")])

    def _source(self, version: str, reason: str) -> dg.AssetMaterialization:
        return self._materialised(self._names.source, None, version, [], {"found": str(reason)})

    def _materialised(
        self,
        asset: dg.AssetKey,
        partition: str | None,
        version: str,
        inputs: Sequence[dg.EventLogRecord | None],
        metadata: Mapping[str, Any],
    ) -> dg.AssetMaterialization:
        # Dagster reads an event's inputs only if it has a code version. The specs have none, since
        # they are loaded once, and the catalog may change at any time.
        code = self._dataset.recipe_name if inputs else None
        tags = internals.version_tags(version, code, inputs)
        return dg.AssetMaterialization(asset, partition=partition, metadata=metadata, tags=tags)

    def _checks(
        self, asset: dg.AssetKey, partition: str | None, checks: Sequence[Check]
    ) -> Iterator[Event]:
        latest = self._latest(asset, partition) if checks else None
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

    def _latest(self, asset: dg.AssetKey, partition: str | None = None) -> dg.EventLogRecord | None:
        wanted = dg.AssetRecordsFilter(asset, asset_partitions=[partition] if partition else None)
        return next(iter(self._instance.fetch_materializations(wanted, limit=1).records), None)

    def _last(self, asset: dg.AssetKey) -> dg.AssetMaterialization | None:
        return record.asset_materialization if (record := self._latest(asset)) else None


def report_outside_run(instance: dg.DagsterInstance, names: Names, events: Iterator[Event]) -> None:
    """Store events that no run has caused.

    Without a run, Dagster can store only one result of a check for each partition, ever. So the
    events from the first such result on are stored by a short run in this process.
    """
    for event in events:
        if isinstance(event, dg.AssetCheckEvaluation) and event.partition:
            break
        instance.report_runless_asset_event(event)
    else:
        return

    @dg.op(name=names.step("report"), out={})
    def report() -> Iterator[Event]:
        yield from chain([event], events)

    @dg.job(name=f"report_{names.group}", description="Shows what was done outside Dagster.")
    def job() -> None:
        report()

    job.execute_in_process(QUIET, instance, tags={PROCESS_TAG: this_process()})


def set_partitions(instance: dg.DagsterInstance, names: Names, keys: Sequence[str]) -> None:
    """Add the new partitions, and delete the others unless a run or a backfill may need them."""
    known = set(instance.get_dynamic_partitions(names.partitions))
    if new := [key for key in keys if key not in known]:
        instance.add_dynamic_partitions(names.partitions, new)
    if (gone := known.difference(keys)) and not is_requested(instance, {names.raw, names.shards}):
        for key in gone:
            instance.delete_dynamic_partition(names.partitions, key)


def _passed(name: str) -> Check:
    return Check(name=name, outcome="passed", message="")


def _failed(name: str, message: str) -> Check:
    return Check(name=name, outcome="failed", message=message)
