"""The Dagster schedules for a catalog's `schedule` and `verify` keys."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import dagster as dg

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.catalog.traits import Timing
from shardyard_assets.orchestration.jobs import Job
from shardyard_assets.orchestration.names import VERIFY_PREFIX, Names
from shardyard_assets.orchestration.runs import datasets_of, unfinished_runs
from shardyard_assets.orchestration.steps import LoadEntry
from shardyard_schedules.staleness import Decision, check_staleness
from shardyard_schedules.surveys import surveys_folder, tick_seconds
from shardyard_store.errors import ShardyardError
from shardyard_store.releases.store import Store

_REASON_TAG = "shardyard/reason"
_MAX_TAG_LENGTH = 300

_Outcome = dg.RunRequest | dg.SkipReason


def refresh_schedule(
    job: Job, timing: Timing, catalog: Path, names: Names, family: Sequence[DatasetEntry]
) -> tuple[dg.ScheduleDefinition, dg.SensorDefinition]:
    """A schedule that runs `job` if any of `family`, which the job builds, is stale.

    The sensor finishes a tick whose planning takes longer than Dagster allows.
    """
    members, sensor = {names.of(each.name).qualified for each in family}, f"finish_{job.name}"

    def conflicts(run: dg.DagsterRun) -> bool:
        builds = not run.job_name.startswith(VERIFY_PREFIX)
        return builds and not members.isdisjoint(datasets_of(run))

    def unfinished() -> Path:
        """A file that holds the time of the tick that is still planning, and when it began."""
        return surveys_folder(catalog) / f"{job.name}.tick"

    def refresh(instance: dg.DagsterInstance, due: str, began: float, limit: float) -> _Outcome:
        def decide() -> Decision:
            deadline = time.monotonic() + limit / 2
            if decision := check_staleness(catalog, family, began, deadline):
                unfinished().unlink(missing_ok=True)
                return decision
            (draft := unfinished().with_suffix(".draft")).write_text(f"{due} {began}")
            draft.replace(unfinished())
            return Decision(False, f"Planning is in progress. The sensor {sensor} will decide.")

        return _request(instance, f"{job.name}@{due}", conflicts, decide)

    def read_unfinished() -> tuple[str, float] | None:
        try:
            due, began = unfinished().read_text().split()
        except FileNotFoundError:
            return None
        return due, float(began)

    def tick(instance: dg.DagsterInstance, due: str) -> _Outcome:
        # Starting afresh, a schedule that ticks more often than a plan ends would never decide.
        due, began = read_unfinished() or (due, time.time())
        return refresh(instance, due, began, tick_seconds("SCHEDULE"))

    @dg.sensor(
        name=sensor,
        description=f"Finishes a tick of {job.name} whose planning takes long.",
        job=job,
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def finish(context: dg.SensorEvaluationContext) -> _Outcome:
        if not (found := read_unfinished()):
            return dg.SkipReason("No tick is waiting for a plan.")
        return refresh(context.instance, *found, tick_seconds("SENSOR"))

    return _schedule(job, timing, tick), finish


def verify_schedule(job: Job, timing: Timing, load: LoadEntry) -> dg.ScheduleDefinition:
    def decide() -> Decision:
        try:
            dataset = load()
            latest = Store(dataset.store).dataset(dataset.name).pointers.read().latest
        except ShardyardError as error:
            return Decision(True, str(error))  # so that the run fails visibly and calls the webhook
        if latest is None:
            return Decision(False, f"{dataset.name} has no release yet.")
        return Decision(True, f"{dataset.name}@{latest} is due to be verified.")

    def tick(instance: dg.DagsterInstance, due: str) -> _Outcome:
        return _request(instance, f"{job.name}@{due}", lambda run: run.job_name == job.name, decide)

    return _schedule(job, timing, tick)


def _request(
    instance: dg.DagsterInstance,
    run_key: str,
    conflicts: Callable[[dg.DagsterRun], bool],
    decide: Callable[[], Decision],
) -> _Outcome:
    """Request a run. `run_key` is the tick's time, not the stale work, so failures are retried."""

    def skip_if_busy() -> dg.SkipReason | None:
        for run in filter(conflicts, unfinished_runs(instance)):
            names = ", ".join(datasets_of(run))
            return dg.SkipReason(f"The run {run.run_id[:8]} of {names} has not ended yet.")
        return None

    if skip := skip_if_busy():
        return skip
    decision = decide()
    if not decision.run:
        return dg.SkipReason(decision.reason)
    # Check again, since another run may have started while this tick was planning.
    reason = " ".join(decision.reason.split())[:_MAX_TAG_LENGTH]
    return skip_if_busy() or dg.RunRequest(run_key=run_key, tags={_REASON_TAG: reason})


def _schedule(
    job: Job, timing: Timing, tick: Callable[[dg.DagsterInstance, str], _Outcome]
) -> dg.ScheduleDefinition:
    @dg.schedule(
        name=job.name,
        description=job.description,
        job=job,
        cron_schedule=timing.cron,
        execution_timezone=timing.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def evaluate(context: dg.ScheduleEvaluationContext) -> _Outcome:
        return tick(context.instance, context.scheduled_execution_time.isoformat())

    return evaluate
