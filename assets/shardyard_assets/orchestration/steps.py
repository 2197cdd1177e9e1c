"""The bodies of Dagster's steps. Each runs part of a build and reports results as they come."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

import dagster as dg

from shardyard_assets.building.build import Build, BuildReport
from shardyard_assets.building.candidate import Candidate
from shardyard_assets.building.publish import publish
from shardyard_assets.building.shards import ShardResult
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.messages import by_cause
from shardyard_assets.orchestration.internals import finished_outputs
from shardyard_assets.orchestration.names import PENDING, Names
from shardyard_assets.orchestration.partitions import (
    Partition,
    Versions,
    group_shards,
    overall_checks,
    partition_of,
)
from shardyard_assets.orchestration.reporting import Event, Reporter, set_partitions
from shardyard_assets.orchestration.runs import DATASETS_TAG, claimed
from shardyard_assets.orchestration.specs import DatasetSpecs
from shardyard_assets.progress import LineProgress, Progress
from shardyard_assets.releases.verify import verify_release
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.errors.messages import as_lines, displayed
from shardyard_store.releases.manifest import Check
from shardyard_store.releases.release import Release, open_release
from shardyard_store.releases.shards import Reject
from shardyard_store.releases.store import Store

Events = Generator[object, None, None]
LoadEntry = Callable[[], DatasetEntry]
"""A function that reloads the dataset's entry from the catalog file."""

_MAX_SHOWN = 20


def materialise_shards(
    context: dg.AssetExecutionContext, specs: DatasetSpecs, load: LoadEntry
) -> Events:
    """Materialise `raw` and `shards`, or only run their checks, for the run's partitions."""
    names, assets, keys = specs.names, context.selected_asset_keys, set(context.partition_keys)

    def is_selected(_: int, shard: str) -> bool:
        return PENDING in keys or bool(partition_of(shard, keys))

    with _step(context, names) as stack:
        build = stack.enter_context(Build(load(), LineProgress(context.log.info), is_selected))
        groups = _update_partitions(context.instance, names, build)
        reporter = Reporter(context.instance, specs, build.plan.dataset)
        if names.shards in assets:
            failures = yield from _build_shards(build, groups, reporter, context.log, {})
            if failures:
                _record_failure(build, failures)
        else:
            results = list(build.raw())
            checks_shards = any(
                k.asset_key == names.shards for k in context.selected_asset_check_keys
            )
            block = build.rejects_block_release()
            for key, members in _by_partition(iter(results), groups):
                partition = Partition.of(build.plan, key, members)
                if names.raw in assets and not partition.failure:
                    yield from reporter.raw(partition)
                if checks_shards:
                    yield from reporter.shards(partition, materialise=False, rejects_block=block)
            yield from reporter.overall(overall_checks(results), of_shards=checks_shards)
            failures = [each.failure.message for each in results if each.failure]
        if failures:
            raise dg.Failure(as_lines(*failures[:_MAX_SHOWN]))
        # A backfill starts the release only when all the partitions that it chose are materialised.
        for key in sorted(keys - groups.keys()):
            note = {"note": "It stands for no shard of the source as it is, and will be removed."}
            for asset in (each for each in (names.raw, names.shards) if each in assets):
                yield dg.AssetMaterialization(asset, partition=key, metadata=note)
        yield from finished_outputs(context, [names.raw, names.shards])


def materialise_release(
    context: dg.AssetExecutionContext,
    specs: DatasetSpecs,
    load: LoadEntry,
    progress: Progress | None,
    on_report: Callable[[BuildReport], object],
) -> Events:
    """Build the shards that are still stale, and publish. Current partitions get no new events.

    A backfill chooses its partitions at its launch, and the source may have changed since.
    """
    names, progress = specs.names, progress or LineProgress(context.log.info)
    with _step(context, names) as stack:
        dataset = load()
        try:
            reporter = Reporter(context.instance, specs, dataset)
            if not context.selected_asset_keys:
                build = stack.enter_context(Build(dataset, progress, may_fetch=False))
                yield from reporter.release_checks(build.check().checks)
                yield from finished_outputs(context, [])
                return
            build = stack.enter_context(Build(dataset, progress))
            groups = _update_partitions(context.instance, names, build)
            readable = reporter.readable()
            shown = {key: each for key, each in reporter.shown().items() if key in readable}
            yield from _build_shards(build, groups, reporter, context.log, shown)
            candidate = build.check()
            report = build.release(candidate)
        except ShardyardError as error:
            if not isinstance(error, UsageError):
                on_report(BuildReport(dataset.name, errors=(str(error),)))
            raise
        on_report(report)
        for warning in report.warnings:
            context.log.warning(displayed(warning))
        if candidate.manifest and report.published:
            release = Release(Store(dataset.store).dataset(dataset.name), candidate.manifest)
            yield from reporter.release(release, build.plan.latest)
        elif candidate.manifest:  # loaders get another version, as after a rollback
            yield from reporter.latest(in_sync=True, again=True)
        if report.published or report.errors:
            yield from reporter.release_checks(candidate.checks)
        if report.errors:
            raise dg.Failure(as_lines("Nothing was published.", *report.errors))
        yield from finished_outputs(context, [names.release])


def verify_latest(context: dg.OpExecutionContext, specs: DatasetSpecs, load: LoadEntry) -> Events:
    with _step(context, specs.names):
        dataset = load()
        release = open_release(dataset.name, dataset.store)
        report = verify_release(release, LineProgress(context.log.info))
        yield from Reporter(context.instance, specs, dataset).verification(release, report)
        if not report.ok:
            raise dg.Failure(report.message)


def _update_partitions(
    instance: dg.DagsterInstance, names: Names, build: Build
) -> dict[str, list[str]]:
    groups = group_shards([shard.part.id for shard in build.plan.shards])
    set_partitions(instance, names, list(groups))
    return groups


def _by_partition(
    results: Iterator[ShardResult], groups: Mapping[str, Collection[str]]
) -> Iterator[tuple[str, list[ShardResult]]]:
    """Yield each partition's key and results, as soon as all its shards have one."""
    keys = {shard: key for key, shards in groups.items() for shard in shards}
    waiting: dict[str, list[ShardResult]] = {}
    for result in results:
        key = keys[result.part.id]
        waiting.setdefault(key, []).append(result)
        if len(waiting[key]) == len(groups[key]):
            yield key, waiting.pop(key)


def _build_shards(
    build: Build,
    groups: Mapping[str, Collection[str]],
    reporter: Reporter,
    log: dg.DagsterLogManager,
    shown: Mapping[str, Versions],
) -> Generator[Event, None, list[str]]:
    """Build shards, and report the partitions that differ from `shown`. Return the failures."""
    results, failures, with_rejects = [], [], []

    def logged(outcomes: Iterator[ShardResult]) -> Iterator[ShardResult]:
        for result in outcomes:
            results.append(result)
            if result.failure:
                log.error(f"{result.part.id}: " + result.failure.in_full)
            yield result

    def report(key: str, members: Sequence[ShardResult], *, block: bool) -> Iterator[Event]:
        was_stale = any(each.reason for each in members)
        if block or was_stale or Versions.of(build.plan, members) != shown.get(key):
            partition = Partition.of(build.plan, key, members)
            yield from reporter.raw(partition)
            yield from reporter.shards(partition, rejects_block=block)
            if block:
                failures.append(f"{key}: more than max_rejected allows. " + partition.rejects)

    with closing(build.shards()) as outcomes:
        for key, members in _by_partition(logged(outcomes), groups):
            if any(each.record and each.record.rejects for each in members):
                with_rejects.append((key, members))
            else:
                yield from report(key, members, block=False)
    # Whether rejects fail a partition depends on the total, so these partitions come last.
    block = build.rejects_block_release()
    for key, members in with_rejects:
        yield from report(key, members, block=block)
    yield from reporter.overall(overall_checks(results))
    return by_cause({r.part.id: r.failure.message for r in results if r.failure}) + failures


def _record_failure(build: Build, failures: Sequence[str]) -> None:
    """Leave the outcome for `status`, since the release's step will not run."""
    plan = build.plan
    if len(build.selected) == len(plan.shards):
        if (candidate := build.check()).manifest is None:
            build.release(candidate)
        return
    rejects: dict[str, list[Reject]] = {}
    for shard in build.selected:
        if record := build.records.get(shard.part.id):
            rejects.setdefault(shard.part.split, []).extend(record.rejects)
    message = as_lines(*failures[:_MAX_SHOWN])
    failed = Check(name="all_shards_present", outcome="failed", message=message)
    fingerprints = {name: record.shard.fingerprint for name, record in build.records.items()}
    stored = Store(plan.dataset.store).dataset(plan.dataset.name)
    publish(Candidate([failed], rejects, fingerprints, None), stored, plan.latest, {})


@contextmanager
def _step(
    context: dg.OpExecutionContext | dg.AssetExecutionContext, names: Names
) -> Iterator[ExitStack]:
    """Wrap a step: claim its run, and turn Shardyard's errors into Dagster failures."""
    instance, is_our_job = context.instance, DATASETS_TAG in context.job_def.run_tags
    try:
        with (
            claimed(instance, context.run.run_id, names.qualified, whole_run=is_our_job),
            ExitStack() as stack,
        ):
            yield stack
    except ShardyardError as error:
        raise dg.Failure(str(error)) from None
