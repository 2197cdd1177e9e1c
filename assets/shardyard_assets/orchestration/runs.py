"""Which runs are Shardyard's, which datasets they work on, and whether they are still alive."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import dagster as dg
import psutil

from shardyard_store.io.processes import has_ended, this_process

PROCESS_TAG = "shardyard/process"
DATASETS_TAG = "shardyard/datasets"
_ALIVE_TAG = ".dagster/shardyard_alive"  # the UI hides tags that start so
_NO_PROCESS = "none"
_BEAT_SECONDS = 60.0
_SILENT_SECONDS = 15 * 60

_Status = dg.DagsterRunStatus
_UNDER_WAY = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]


def dataset_tags(names: Iterable[str]) -> dict[str, str]:
    return {DATASETS_TAG: ",".join(names)}


def datasets_of(run: dg.DagsterRun) -> list[str]:
    """None for a run that is not Shardyard's."""
    return [name for name in run.tags.get(DATASETS_TAG, "").split(",") if name]


@contextmanager
def claimed(
    instance: dg.DagsterInstance, run_id: str, dataset: str, *, whole_run: bool = True
) -> Iterator[None]:
    """Mark the run as this process's, and give signs of life that other machines can see.

    A run of assets may go on in other processes, and with a team's own steps, which give no such
    signs. Without `whole_run`, the claim therefore ends with the block.
    """
    run = instance.get_run_by_id(run_id)
    names = dict.fromkeys([*(datasets_of(run) if run else ()), dataset])
    claim = {PROCESS_TAG: this_process()}
    instance.add_run_tags(run_id, claim | dataset_tags(names))
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(Exception):  # a busy database; many beats may be missed
                instance.add_run_tags(run_id, claim | {_ALIVE_TAG: str(time.time())})

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        if not whole_run:
            instance.add_run_tags(run_id, {PROCESS_TAG: _NO_PROCESS})


def unfinished_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    """Those that wait or are alive, unless Shardyard's steps in them are over."""
    fail_killed_runs(instance)
    runs = instance.get_runs(dg.RunsFilter(statuses=[_Status.QUEUED, *_UNDER_WAY]))
    return [run for run in runs if run.tags.get(PROCESS_TAG) != _NO_PROCESS]


def fail_killed_runs(instance: dg.DagsterInstance) -> None:
    """A killed run would count as running for ever, and hold up the queue and the schedules."""
    for record in instance.get_run_records(dg.RunsFilter(statuses=_UNDER_WAY)):
        run, heard = record.dagster_run, record.update_timestamp.timestamp()
        process = run.tags.get(PROCESS_TAG, "")
        if process == _NO_PROCESS:
            continue
        if has_ended(process):
            cause = "Its process was killed."
        elif datasets_of(run) and time.time() - heard > _SILENT_SECONDS:
            if _runs_here_since(process, heard):  # this machine has been asleep
                continue
            cause = f"It has given no sign of life for {_SILENT_SECONDS // 60} minutes."
        else:
            continue
        # It may have ended well since it was listed.
        if (current := instance.get_run_by_id(run.run_id)) and not current.is_finished:
            instance.report_run_failed(current, f"{cause} Run it again to go on.")


def _runs_here_since(process: str, moment: float) -> bool:
    """A younger process has only inherited the id, as after a restart of the machine."""
    host, _, pid = process.partition(".")
    if host == this_process().partition(".")[0]:
        with suppress(psutil.Error, ValueError):
            return psutil.Process(int(pid)).create_time() <= moment
    return False
