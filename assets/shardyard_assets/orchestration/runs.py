"""Track Shardyard's runs: which datasets they work on, and whether they are still alive."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import dagster as dg
import psutil

from shardyard_store.io.processes import has_ended, this_process

PROCESS_TAG = "shardyard/process"
DATASETS_TAG = "shardyard/datasets"
_HEARTBEAT_TAG = ".dagster/shardyard_alive"  # the UI hides tags with this prefix
_NO_PROCESS = "none"
_HEARTBEAT_SECONDS = 60.0
_HEARTBEAT_TIMEOUT_SECONDS = 15 * 60

_Status = dg.DagsterRunStatus
_IN_PROGRESS = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]


def dataset_tags(names: Iterable[str]) -> dict[str, str]:
    return {DATASETS_TAG: ",".join(names)}


def datasets_of(run: dg.DagsterRun) -> list[str]:
    """The datasets that a run works on. The list is empty if the run is not Shardyard's."""
    return [name for name in run.tags.get(DATASETS_TAG, "").split(",") if name]


@contextmanager
def claimed(
    instance: dg.DagsterInstance, run_id: str, dataset: str, *, whole_run: bool = True
) -> Iterator[None]:
    """Tag the run with this process's id, and write heartbeats that other machines can see.

    An asset run may continue in other processes, or with a team's own steps, which write no
    heartbeats. Pass `whole_run=False` for such a run, to remove the claim when the block ends.
    """
    run = instance.get_run_by_id(run_id)
    names = dict.fromkeys([*(datasets_of(run) if run else ()), dataset])
    claim = {PROCESS_TAG: this_process()}
    instance.add_run_tags(run_id, claim | dataset_tags(names))
    stop = threading.Event()

    def heartbeat() -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            with suppress(Exception):  # the database may be busy, and a missed one is harmless
                instance.add_run_tags(run_id, claim | {_HEARTBEAT_TAG: str(time.time())})

    thread = threading.Thread(target=heartbeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        if not whole_run:
            instance.add_run_tags(run_id, {PROCESS_TAG: _NO_PROCESS})


def unfinished_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    """The runs that are queued or running, except those whose Shardyard steps have ended."""
    fail_killed_runs(instance)
    runs = instance.get_runs(dg.RunsFilter(statuses=[_Status.QUEUED, *_IN_PROGRESS]))
    return [run for run in runs if run.tags.get(PROCESS_TAG) != _NO_PROCESS]


def fail_killed_runs(instance: dg.DagsterInstance) -> None:
    """Mark killed runs as failed. They would otherwise block the queue and schedules for ever."""
    for record in instance.get_run_records(dg.RunsFilter(statuses=_IN_PROGRESS)):
        run, last_update = record.dagster_run, record.update_timestamp.timestamp()
        process = run.tags.get(PROCESS_TAG, "")
        if process == _NO_PROCESS:
            continue
        if has_ended(process):
            cause = "Its process was killed."
        elif datasets_of(run) and time.time() - last_update > _HEARTBEAT_TIMEOUT_SECONDS:
            if _runs_here_since(process, last_update):  # it is alive, so this machine was suspended
                continue
            cause = f"It has given no sign of life for {_HEARTBEAT_TIMEOUT_SECONDS // 60} minutes."
        else:
            continue
        # The run may have finished since it was listed.
        if (current := instance.get_run_by_id(run.run_id)) and not current.is_finished:
            instance.report_run_failed(current, f"{cause} Run it again to resume.")


def _runs_here_since(process: str, moment: float) -> bool:
    """Whether `process` is running on this machine, and started before `moment`.

    A process that started later has only reused the id, as happens after a reboot.
    """
    host, _, pid = process.partition(".")
    if host == this_process().partition(".")[0]:
        with suppress(psutil.Error, ValueError):
            return psutil.Process(int(pid)).create_time() <= moment
    return False
