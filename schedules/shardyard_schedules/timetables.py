"""The schedules that a catalog's `schedule` and `verify` ask for."""

from collections.abc import Callable, Sequence
from pathlib import Path

import dagster as dg

from shardyard_assets.catalog.schema import Timing
from shardyard_assets.orchestration.names import VERIFY_PREFIX
from shardyard_assets.orchestration.runs import datasets_of, unfinished_runs
from shardyard_assets.orchestration.steps import Load
from shardyard_schedules.survey import Decision, survey_in_time
from shardyard_store.errors import ShardyardError
from shardyard_store.releases.store import Store

_REASON_TAG = "shardyard/reason"
_LONGEST_TAG = 300


def refresh_schedule(
    job: dg.JobDefinition, timing: Timing, catalog: Path, family: Sequence[str]
) -> dg.ScheduleDefinition:
    """`family` is the datasets that `job` builds."""

    def is_in_the_way(run: dg.DagsterRun) -> bool:
        builds = not run.job_name.startswith(VERIFY_PREFIX)
        return builds and not set(family).isdisjoint(datasets_of(run))

    return _schedule(job, timing, is_in_the_way, lambda: survey_in_time(catalog, family))


def verify_schedule(job: dg.JobDefinition, timing: Timing, load: Load) -> dg.ScheduleDefinition:
    def decide() -> Decision:
        try:
            dataset = load()
            latest = Store(dataset.store).dataset(dataset.name).pointers.read().latest
        except ShardyardError as error:
            return Decision(True, str(error))  # a failed run is seen, and calls the webhook
        if latest is None:
            return Decision(False, f"{dataset.name} has no release yet.")
        return Decision(True, f"{dataset.name}@{latest} is due to be verified.")

    return _schedule(job, timing, lambda run: run.job_name == job.name, decide)


def _schedule(
    job: dg.JobDefinition,
    timing: Timing,
    is_in_the_way: Callable[[dg.DagsterRun], bool],
    decide: Callable[[], Decision],
) -> dg.ScheduleDefinition:
    def wait(instance: dg.DagsterInstance) -> dg.SkipReason | None:
        for run in filter(is_in_the_way, unfinished_runs(instance)):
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
        if skip := wait(context.instance):
            return skip
        decision = decide()
        if not decision.run:
            return dg.SkipReason(decision.reason)
        # Once more, since another run may have begun while this tick planned.
        return wait(context.instance) or dg.RunRequest(
            # By the time, not by what is stale: the same work is tried again after a failure.
            run_key=f"{job.name}@{context.scheduled_execution_time.isoformat()}",
            tags={_REASON_TAG: " ".join(decision.reason.split())[:_LONGEST_TAG]},
        )

    return tick
