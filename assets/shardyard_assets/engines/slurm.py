"""Run tasks as one Slurm job array.

Tasks and outcomes pass through a folder that all nodes share. Job states come from `squeue`,
because many clusters have no accounting database.
"""

import math
import pickle
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from shardyard_assets.engines import slurm_job
from shardyard_assets.engines.slurm_commands import JobArray, gpus_of_job, sbatch_options
from shardyard_assets.engines.slurm_job import JobFolder
from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.progress import Advance
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.io.local import LocalFolder

R = TypeVar("R")

_MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize
_FINAL_STATES = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran past its limit; raise the engine's `time`",
    "OUT_OF_MEMORY": "ran out of memory; raise the engine's `memory`",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "PREEMPTED": "was preempted",
    "DEADLINE": "missed its deadline",
    "FAILED": "failed or was killed",
    "COMPLETED": "ended without a result",
    "GONE": "left the queue without a result",
}
_USUAL_REASONS = ("None", "Priority", "Resources", "JobArrayTaskLimit", "BeginTime", "Prolog")
"""Why a job normally waits in the queue. Any other reason is reported."""
_SQUEUE_TIMEOUT_SECONDS = 900


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise UsageError(
            "Slurm's commands are not on the PATH. Build on the cluster, or use --engine local."
        )
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    workers = max(1, gpus_of_job(sbatch_options(settings)))
    jobs = min(math.ceil(len(tasks) / workers), settings.workers or _MAX_ARRAY_SIZE)
    files = JobFolder(Path(settings.folder).absolute() / name, len(tasks), jobs, workers)
    array, keep_logs = None, False
    try:
        with LocalFolder(files.path).translate_errors("write to"):
            files.path.mkdir(parents=True)
            for index, task in enumerate(tasks):
                files.task(index).write_bytes(pickle.dumps(task))
            array = _submit(settings, files)
        where = f" on {array.cluster}" if array.cluster else ""
        _log(f"Slurm job {array.id}{where}, of {jobs} tasks; its logs are in {files.path}")
        for index, outcome in _watch(array, files, advance):
            keep_logs |= isinstance(outcome, Failure)
            yield index, outcome
    finally:
        if array:
            array.cancel()
        for each in files.path.glob("*") if keep_logs else ():
            if each.suffix not in (".out", ".sh"):
                each.unlink(missing_ok=True)
        if not keep_logs:
            shutil.rmtree(files.path, ignore_errors=True)


def _submit(settings: EngineSettings, files: JobFolder) -> JobArray:
    logs = {
        "output": f"{str(files.path).replace('%', '%%')}/%a.out",
        "open-mode": "append",  # a requeued job keeps its log
    }
    array = f"0-{files.jobs - 1}%{min(files.jobs, settings.max_parallel or files.jobs)}"
    options = logs | sbatch_options(settings) | {"array": array}
    arguments = map(str, (files.path, files.tasks, files.jobs, files.workers))
    command = shlex.join([sys.executable, "-u", "-m", slurm_job.__name__, *arguments])
    # With `exec`, a `trap` in the user's `setup` would never run.
    return JobArray.submit(files.path / "job.sh", options, [*settings.setup, command])


def _watch(
    array: JobArray, files: JobFolder, advance: Advance
) -> Generator[tuple[int, Any], None, None]:
    """Poll the jobs, and yield each task's index and outcome as it becomes known."""
    pending = {job: set(files.assigned(job)) for job in range(files.jobs)}
    counted = dict.fromkeys(pending, 0)
    ended: dict[int, tuple[str, float]] = {}
    reported_reasons = set(_USUAL_REASONS)
    start = last_answer = last_poll = time.monotonic()
    while pending:
        time.sleep(min(5.0, 0.3 + (time.monotonic() - start) / 100))
        now = time.monotonic()
        if now - last_poll > min(30.0, 1 + (now - start) / 20):
            last_poll = now
            if (states := array.states()) is not None:
                last_answer = now
                for job in pending:
                    state, reason = states.get(f"{array.id}_{job}", ("GONE", ""))
                    if state not in _FINAL_STATES:
                        ended.pop(job, None)  # it was requeued
                    else:
                        ended.setdefault(job, (state, now))
                    if state == "PENDING" and reason not in reported_reasons:
                        reported_reasons.add(reason)
                        _log(f"Slurm job {array.id}_{job} is waiting: {reason}")
            elif now - last_answer > _SQUEUE_TIMEOUT_SECONDS:
                raise ShardyardError("`squeue` has not answered for 15 minutes. Build again later.")
        present = set(files.path.iterdir())
        for job, indexes in list(pending.items()):
            if files.progress(job) in present:
                with suppress(OSError, ValueError):
                    done = int(files.progress(job).read_text())
                    advance(done - counted[job])
                    counted[job] = done
            for index in sorted(i for i in indexes if files.outcome(i) in present):
                indexes.remove(index)
                yield index, pickle.loads(files.outcome(index).read_bytes())
            state, since = ended.get(job, ("", now))
            # A shared file system may show a finished job's last file up to a minute late.
            if indexes and (
                not state or now - since < (60 if state in ("COMPLETED", "GONE") else 2)
            ):
                continue
            del pending[job]
            job_id, log = f"{array.id}_{job}", files.log(job)
            _forward_log(log, job_id)
            for index in sorted(indexes):
                message = f"Its Slurm task {job_id} {_FINAL_STATES[state]}. {_log_hint(log)}"
                yield index, Failure(message)


def _forward_log(log: Path, job_id: str) -> None:
    with suppress(OSError):
        for line in log.read_text(errors="replace").splitlines()[-200:]:
            _log(f"[{job_id}] {line}")


def _log_hint(log: Path) -> str:
    if log.exists():
        return f"Its log is {log}"
    return f"It left no log. If it started, check that the nodes can write to {log.parent}"


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
