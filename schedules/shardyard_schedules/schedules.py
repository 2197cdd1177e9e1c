"""The Dagster schedules for a catalog's `schedule` and `verify` keys."""

from collections.abc import Callable, Sequence
from pathlib import Path

import dagster as dg

from shardyard_assets.catalog.traits import Timing
from shardyard_assets.orchestration.names import VERIFY_PREFIX, Names
from shardyard_assets.orchestration.runs import datasets_of, unfinished_runs
from shardyard_assets.orchestration.steps import LoadEntry
from shardyard_schedules.staleness import Decision, check_staleness
from shardyard_store.errors import ShardyardError
from shardyard_store.releases.store import Store

_REASON_TAG = "shardyard/reason"
_MAX_TAG_LENGTH = 300


def refresh_schedule(
    job: dg.JobDefinition, timing: Timing, catalog: Path, datasets: Sequence[Names]
) -> dg.ScheduleDefinition:
    """A schedule that runs `job` if any of `datasets`, which the job builds, is stale."""

    def conflicts(run: dg.DagsterRun) -> bool:
        builds = not run.job_name.startswith(VERIFY_PREFIX)
        return builds and not {each.qualified for each in datasets}.isdisjoint(datasets_of(run))

    names = [each.dataset for each in datasets]
    return _schedule(job, timing, conflicts, lambda: check_staleness(catalog, names))


def verify_schedule(
    job: dg.JobDefinition, timing: Timing, load: LoadEntry
) -> dg.ScheduleDefinition:
    def decide() -> Decision:
        try:
            dataset = load()
            latest = Store(dataset.store).dataset(dataset.name).pointers.read().latest
        except ShardyardError as error:
            return Decision(True, str(error))  # so that the run fails visibly and calls the webhook
        if latest is None:
            return Decision(False, f"{dataset.name} has no release yet.")
        return Decision(True, f"{dataset.name}@{latest} is due to be verified.")

    return _schedule(job, timing, lambda run: run.job_name == job.name, decide)


def _schedule(
    job: dg.JobDefinition,
    timing: Timing,
    conflicts: Callable[[dg.DagsterRun], bool],
    decide: Callable[[], Decision],
) -> dg.ScheduleDefinition:
    def skip_if_busy(instance: dg.DagsterInstance) -> dg.SkipReason | None:
        for run in filter(conflicts, unfinished_runs(instance)):
            names = ", ".join(datasets_of(run))
            return dg.SkipReason(f"The run {run.run_id[:8]} of {names} has not ended yet.")
        return None

    @dg.schedule(
        name=job.name,
        description=job.description,
        job=job,
        cron_schedule=timing.cron,
        execution_timezone=timing.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if skip := skip_if_busy(context.instance):
            return skip
        decision = decide()
        if not decision.run:
            return dg.SkipReason(decision.reason)
        # Check again, since another run may have started while this tick was planning.
        return skip_if_busy(context.instance) or dg.RunRequest(
            # The key is the tick's time, not the stale work, so that failed work is retried.
            run_key=f"{job.name}@{context.scheduled_execution_time.isoformat()}",
            tags={_REASON_TAG: " ".join(decision.reason.split())[:_MAX_TAG_LENGTH]},
        )

    return tick
