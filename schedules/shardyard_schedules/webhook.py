"""The sensor that posts each failed run to the catalog's webhook.

Dagster's own failure sensor ignores the runs of `shardyard build`, and never retries.
"""

import json
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from shardyard_assets.catalog.webhook import Webhook
from shardyard_assets.orchestration.internals import note_on_run, step_errors
from shardyard_assets.orchestration.runs import datasets_of, fail_killed_runs
from shardyard_store.errors import ShardyardError
from shardyard_store.io.http import Client
from shardyard_store.io.retry import TransientError, is_transient

_MAX_ATTEMPTS = 20
_TIMEOUT_SECONDS = 10.0
_TICK_SECONDS = 20
_MAX_RUNS_PER_TICK = 50
_MAX_ERROR_LENGTH = 1500


class _WebhookClient(Client):
    follows_redirects = False  # the message is for the URL in the catalog, and for no other


@dataclass
class _Cursor:
    after: int | None = None
    """The storage id of the last failure that was delivered or given up on."""
    tries: int = 0
    """Delivery attempts for the next failure."""


def webhook_sensor(name: str, webhook: Webhook, datasets: Collection[str]) -> dg.SensorDefinition:
    """A sensor that posts failures. It retries on later ticks, so an outage loses no message."""
    loaded = time.time()

    @dg.sensor(
        name=name,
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
                note, cursor.tries = _deliver(webhook, instance, run, record, cursor.tries + 1)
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
    found = instance.fetch_run_status_changes(
        wanted, _MAX_RUNS_PER_TICK, ascending=not newest_first
    )
    return list(found.records)


def _deliver(
    webhook: Webhook,
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    failure: dg.EventLogRecord,
    tries: int,
) -> tuple[str, int]:
    """Make one attempt. Return a log message, and the attempts so far, or 0 if no retry follows."""
    try:
        _post(webhook.url(), _message(instance, run, failure))
        note = f"The webhook was notified of the run {run.run_id[:8]}."
    except TransientError as error:
        note = f"The webhook was not notified of the run {run.run_id[:8]}: {error}."
        if tries < _MAX_ATTEMPTS:
            return f"{note} That was attempt {tries} of {_MAX_ATTEMPTS}.", tries
    except ShardyardError as error:
        note = f"The webhook was not notified of the run {run.run_id[:8]}: {error}"
    note_on_run(instance, run, note)
    return note, 0


def _post(url: str, message: dict[str, Any]) -> None:
    """Send `message` as JSON. The URL is a secret, so errors call the webhook "it"."""
    headers, body = {"Content-Type": "application/json"}, json.dumps(message).encode()
    with _WebhookClient().request(
        "POST", url, headers, body=body, shown="it", timeout=_TIMEOUT_SECONDS
    ) as (response, _):
        if is_transient(response.status):
            raise TransientError.from_status("it", response.status, response.headers)
        if not 200 <= response.status < 300:
            raise ShardyardError(f"it answers {response.status}. Check its URL.")


def _message(
    instance: dg.DagsterInstance, run: dg.DagsterRun, failure: dg.EventLogRecord
) -> dict[str, Any]:
    error = "\n".join(step_errors(instance, run.run_id)) or failure.event_log_entry.message
    if len(error) > _MAX_ERROR_LENGTH:
        error = f"{error[:_MAX_ERROR_LENGTH]}..."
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
