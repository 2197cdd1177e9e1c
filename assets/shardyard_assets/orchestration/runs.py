"""Track Shardyard's runs: which datasets they work on, and whether they are still alive."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import dagster as dg
import psutil

from shardyard_assets.orchestration import internals
from shardyard_assets.orchestration.permissions import share_databases
from shardyard_store.io.processes import has_ended, this_process

PROCESS_TAG = "shardyard/process"
DATASETS_TAG = "shardyard/datasets"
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
    share_databases(internals.home_of(instance), run_id)  # so that anyone can mark it as killed
    internals.tag_run(instance, run_id, claim | _heartbeat(run_id) | dataset_tags(names))
    stop = threading.Event()

    def heartbeat() -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            with suppress(Exception):  # the database may be busy, and a missed one is harmless
                internals.tag_run(instance, run_id, claim | _heartbeat(run_id))

    thread = threading.Thread(target=heartbeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        if not whole_run:
            internals.tag_run(instance, run_id, {PROCESS_TAG: _NO_PROCESS})


def unfinished_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    """The runs that are queued or running, except those whose Shardyard steps have ended."""
    fail_killed_runs(instance)
    runs = _runs(instance, [_Status.QUEUED, *_IN_PROGRESS])
    return [run for run in runs if _claim(run)[0] != _NO_PROCESS]


def is_requested(instance: dg.DagsterInstance, assets: set[dg.AssetKey]) -> bool:
    """Whether an unfinished run or backfill is to materialise one of `assets`."""
    if not assets.isdisjoint(internals.backfilled_assets(instance)):
        return True
    runs = _runs(instance, [_Status.QUEUED, *_IN_PROGRESS])
    return any(
        not assets.isdisjoint(internals.planned_assets(instance, run))
        for run in runs
        if _claim(run)[0] != _NO_PROCESS
    )


def fail_killed_runs(instance: dg.DagsterInstance) -> None:
    """Mark killed runs as failed. They would otherwise block the queue and schedules for ever."""
    for run in _runs(instance, _IN_PROGRESS):
        if not (cause := _cause_of_death(instance, run)):
            continue
        # The run may have finished since it was listed.
        if (current := instance.get_run_by_id(run.run_id)) and not current.is_finished:
            internals.fail_run(instance, current, f"{cause} Run it again to resume.")


def _runs(instance: dg.DagsterInstance, statuses: list[_Status]) -> list[dg.DagsterRun]:
    return [each.dagster_run for each in instance.get_run_records(dg.RunsFilter(statuses=statuses))]


def _heartbeat(run_id: str) -> dict[str, str]:
    """The time is our own, since PostgreSQL gives a run's `update_timestamp` in its time zone."""
    return {internals.HEARTBEAT_TAG: f"{time.time()} {run_id}"}


def _claim(run: dg.DagsterRun) -> tuple[str, float]:
    """The process that has claimed a run, or "", and the time of the last heartbeat, or 0."""
    moment, _, run_id = run.tags.get(internals.HEARTBEAT_TAG, "0").partition(" ")
    if run.parent_run_id and run_id != run.run_id:  # a re-execution starts with its parent's tags
        return "", 0
    return run.tags.get(PROCESS_TAG, ""), float(moment)


def _cause_of_death(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str | None:
    process, heartbeat = _claim(run)
    if process == _NO_PROCESS:
        return None
    if has_ended(process):
        return "Its process was killed."
    if not datasets_of(run):
        return None
    last_sign = max(heartbeat, internals.last_event_time(instance, run.run_id) or 0)
    if not last_sign:  # it has only been created, so its silence is counted from here
        internals.tag_run(instance, run.run_id, {PROCESS_TAG: process} | _heartbeat(run.run_id))
        return None
    is_silent = time.time() - last_sign > _HEARTBEAT_TIMEOUT_SECONDS
    # If its process is alive, then this machine was suspended.
    if is_silent and not _runs_here_since(process, last_sign):
        return f"It has given no sign of life for {_HEARTBEAT_TIMEOUT_SECONDS // 60} minutes."
    return None


def _runs_here_since(process: str, moment: float) -> bool:
    """Whether `process` is running on this machine, and started before `moment`.

    A process that started later has only reused the id, as happens after a reboot.
    """
    host, _, pid = process.partition(".")
    if host == this_process().partition(".")[0]:
        with suppress(psutil.Error, ValueError):
            return psutil.Process(int(pid)).create_time() <= moment
    return False
