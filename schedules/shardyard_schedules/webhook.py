"""The sensor that tells the catalog's webhook of each failed run.

Dagster's own failure sensor passes over the runs of `shardyard build`, and never tries twice.
"""

import json
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from shardyard_assets.catalog.webhook import Webhook
from shardyard_assets.orchestration.runs import datasets_of, fail_killed_runs
from shardyard_schedules.posting import PostError, post_json
from shardyard_store.errors import UsageError

_TRIES = 20
_TICK_SECONDS = 20
_RUNS_A_TICK = 50
_LONGEST_ERROR = 1500


@dataclass
class _Cursor:
    after: int | None = None
    """The last failure that is dealt with."""
    tries: int = 0
    """Of the one that follows it."""


def webhook_sensor(webhook: Webhook, datasets: Collection[str]) -> dg.SensorDefinition:
    """It tries once a tick, so that an outage of minutes loses nothing and no tick is long."""
    loaded = time.time()

    @dg.sensor(
        name="report_failures",
        description="Calls the catalog's webhook for each run that fails.",
        minimum_interval_seconds=30,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def report(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        instance, deadline = context.instance, time.monotonic() + _TICK_SECONDS
        if context.cursor:
            cursor = _Cursor(**json.loads(context.cursor))
        else:
            earlier = _failures(instance, before_timestamp=loaded, newest_first=True)
            cursor = _Cursor(earlier[0].storage_id if earlier else None)
        fail_killed_runs(instance)
        notes = []
        for record in _failures(instance, after_storage_id=cursor.after):
            run = instance.get_run_by_id(record.run_id)
            if run and not set(datasets).isdisjoint(datasets_of(run)):
                note, cursor.tries = _call(webhook, instance, run, record, cursor.tries + 1)
                notes.append(note)
                if cursor.tries:
                    break
            cursor = _Cursor(record.storage_id)
            if time.monotonic() > deadline:
                break
        context.update_cursor(json.dumps(asdict(cursor)))
        return dg.SkipReason("\n".join(notes) or "No further run has failed.")

    return report


def _failures(
    instance: dg.DagsterInstance, *, newest_first: bool = False, **bounds: Any
) -> list[dg.EventLogRecord]:
    wanted = dg.RunStatusChangeRecordsFilter(dg.DagsterEventType.RUN_FAILURE, **bounds)
    found = instance.fetch_run_status_changes(wanted, _RUNS_A_TICK, ascending=not newest_first)
    return list(found.records)


def _call(
    webhook: Webhook,
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    failure: dg.EventLogRecord,
    tries: int,
) -> tuple[str, int]:
    """What happened, and the tries so far if there is to be another."""
    try:
        post_json(webhook.url(), _message(instance, run, failure))
        note = f"The webhook was told of the run {run.run_id[:8]}."
    except (PostError, UsageError) as error:
        note = f"The webhook was not told of the run {run.run_id[:8]}: {error}"
        if isinstance(error, PostError) and error.may_pass and tries < _TRIES:
            return f"{note} That was try {tries} of {_TRIES}.", tries
    instance.report_engine_event(note, run)
    return note, 0


def _message(
    instance: dg.DagsterInstance, run: dg.DagsterRun, failure: dg.EventLogRecord
) -> dict[str, Any]:
    causes = []
    for entry in instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE):
        data = entry.get_dagster_event().step_failure_data
        given = data.user_failure_data and data.user_failure_data.description
        causes.append(f"{entry.step_key}: {given or data.error_display_string}".strip())
    error = "\n".join(causes) or failure.event_log_entry.message
    if len(error) > _LONGEST_ERROR:
        error = f"{error[:_LONGEST_ERROR]}..."
    datasets = datasets_of(run)
    # Chat services read `text`, in which angle brackets would make links and mentions.
    plain = error.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {
        "text": f"Shardyard: a run of {', '.join(datasets)} failed ({run.job_name}).\n{plain}",
        "datasets": datasets,
        "job": run.job_name,
        "run_id": run.run_id,
        "time": datetime.fromtimestamp(failure.timestamp, UTC).isoformat(timespec="seconds"),
        "error": error,
    }
