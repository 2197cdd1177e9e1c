"""The bodies of Dagster's steps. Each runs part of a build and reports results as they come."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import dagster as dg

from shardyard_assets.building.build import Build, BuildReport
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.checks.release_checks import describe_reject
from shardyard_assets.orchestration.internals import silent_output
from shardyard_assets.orchestration.names import PENDING, Names
from shardyard_assets.orchestration.reporting import Event, Reporter
from shardyard_assets.orchestration.runs import DATASETS_TAG, claimed
from shardyard_assets.progress import LineProgress, Progress
from shardyard_assets.releases.verify import verify_release
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.errors.messages import as_lines, displayed
from shardyard_store.releases.release import open_release

Events = Generator[Event | dg.MaterializeResult[None], None, None]
LoadEntry = Callable[[], DatasetEntry]
"""A function that reloads the dataset's entry from the catalog file."""


def materialise_shards(context: dg.AssetExecutionContext, names: Names, load: LoadEntry) -> Events:
    """Materialise `raw` and `shards`, or only run their checks, for the run's partitions."""
    with _step(context, names) as stack:
        dataset = load()
        assets = context.selected_asset_keys
        keys = set(context.partition_keys)
        build = Build(
            dataset, LineProgress(context.log.info), lambda _, key: key in keys or PENDING in keys
        )
        stack.enter_context(build)
        _add_partitions(context.instance, names, [shard.part.id for shard in build.plan.shards])
        if gone := keys - {shard.part.id for shard in build.selected} - {PENDING}:
            context.log.warning(f"The source no longer has these shards: {sorted(gone)}")
        reporter = Reporter(context.instance, names, build.plan, assets)
        if names.shards in assets:
            failures = yield from _report_shards(build, reporter, context.log, ())
        else:
            failures = []
            checked = {key.asset_key for key in context.selected_asset_check_keys}
            for result in build.raw():
                yield from reporter.raw(result)
                failures += [result.failure.message] if result.failure else []
                if names.shards in checked:
                    yield from reporter.shard(result, rejects_block=build.rejects_block_release())
        if failures:
            raise dg.Failure(as_lines(*failures[:20]))
        if PENDING in keys:
            # A backfill starts the release only when all requested partitions are materialised.
            yield from (dg.AssetMaterialization(asset, partition=PENDING) for asset in assets)
        yield from (silent_output(each) for each in (names.raw, names.shards) if each in assets)


def materialise_release(context: dg.AssetExecutionContext, names: Names, load: LoadEntry) -> Events:
    with _step(context, names) as stack:
        dataset = load()
        # A parent's new release may have added shards since the backfill chose its partitions.
        catches_up = bool(dataset.parents) and "dagster/backfill" in context.run.tags
        build = Build(dataset, LineProgress(context.log.info), may_fetch=catches_up)
        stack.enter_context(build)
        ids = [shard.part.id for shard in build.plan.shards]
        _add_partitions(context.instance, names, ids)
        if catches_up:
            reporter = Reporter(context.instance, names, build.plan, None)
            yield from _report_shards(build, reporter, context.log, set(build.records))
        candidate = build.check()
        report = build.release(candidate) if context.selected_asset_keys else None
        yield from Reporter(context.instance, names, build.plan, None).release(candidate, report)
        if report:
            _log_and_raise_errors(report, context.log)
            if report.published:
                yield silent_output(names.release)


def build_and_release(
    context: dg.OpExecutionContext,
    names: Names,
    load: LoadEntry,
    progress: Progress | None,
    on_report: Callable[[BuildReport], object],
) -> Events:
    """Build the stale shards and publish, in one step. Current partitions get no new events."""
    instance = context.instance
    with _step(context, names) as stack:
        dataset = load()
        try:
            build = stack.enter_context(Build(dataset, progress or LineProgress(context.log.info)))
            ids = [shard.part.id for shard in build.plan.shards]
            _add_partitions(instance, names, ids)
            for key in set(instance.get_dynamic_partitions(names.partitions)) - set(ids):
                instance.delete_dynamic_partition(names.partitions, key)
            reporter = Reporter(instance, names, build.plan, None)
            reported = reporter.already_reported(build.records)
            yield from _report_shards(build, reporter, context.log, reported)
            candidate = build.check()
            report = build.release(candidate)
        except ShardyardError as error:
            if not isinstance(error, UsageError):
                on_report(BuildReport(dataset.name, errors=(str(error),)))
            raise
        on_report(report)
        yield from reporter.release(candidate, report)
        _log_and_raise_errors(report, context.log)


def verify_latest(context: dg.OpExecutionContext, names: Names, load: LoadEntry) -> None:
    with _step(context, names):
        release = open_release(names.dataset, load().store)
        report = verify_release(release, LineProgress(context.log.info))
        if not report.ok:
            raise dg.Failure(report.message)
        found: dict[str, str | int] = {
            "verified": release.ref,
            "files": report.files,
            "bytes": report.bytes,
        }
        context.log_event(dg.AssetObservation(names.release, metadata=found))


def _add_partitions(instance: dg.DagsterInstance, names: Names, ids: Sequence[str]) -> None:
    known = set(instance.get_dynamic_partitions(names.partitions))
    if new := [each for each in ids if each not in known]:
        instance.add_dynamic_partitions(names.partitions, new)


def _report_shards(
    build: Build, reporter: Reporter, log: dg.DagsterLogManager, reported: Collection[str]
) -> Generator[Event, None, list[str]]:
    """Build shards and yield events for those not in `reported`. Return the failure messages."""
    failures, with_rejects = [], []
    with closing(build.shards()) as results:
        for result in results:
            if result.part.id in reported:
                continue
            yield from reporter.raw(result)
            if result.failure:
                failures.append(f"{result.part.id}: " + result.failure.message)
                log.error(f"{result.part.id}: " + result.failure.in_full)
            if result.record and result.record.rejects:
                with_rejects.append((result, result.record.rejects))
            else:
                yield from reporter.shard(result)
    # Whether rejects fail a partition depends on the total, so these partitions come last.
    block = build.rejects_block_release()
    for result, rejects in with_rejects:
        yield from reporter.shard(result, rejects_block=block)
        if block:
            first = describe_reject(result.part.split, rejects[0])
            failures.append(f"{result.part.id}: more rejects than max_rejected allows. {first}")
    return failures


def _log_and_raise_errors(report: BuildReport, log: dg.DagsterLogManager) -> None:
    for warning in report.warnings:
        log.warning(displayed(warning))
    if report.errors:
        raise dg.Failure(as_lines("Nothing was published.", *report.errors))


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
