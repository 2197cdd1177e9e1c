"""Run tasks as one Slurm job array, through submitit.

Tasks and outcomes pass through a folder that all nodes share. Job states come from `squeue`,
because submitit asks only the accounting database, which many clusters lack.
"""

import io
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import submitit
from submitit.core.utils import FailedJobError

from shardyard_assets.engines.slurm_job import JobFolder, run_job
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
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_SQUEUE_TIMEOUT_SECONDS = 900


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    if not shutil.which("sbatch") or not shutil.which("srun"):
        raise UsageError(
            "Slurm's commands are not on the PATH. Build on the cluster, or use --engine local."
        )
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    files = JobFolder(Path(settings.folder).absolute() / name)
    count = min(math.ceil(len(tasks) / _job_workers(settings)), settings.workers or _MAX_ARRAY_SIZE)
    assignments = [range(first, len(tasks), count) for first in range(count)]
    jobs: list[submitit.Job[None]] = []
    keep_logs = False
    try:
        with LocalFolder(files.path).translate_errors("write to"):
            files.path.mkdir(parents=True)
            for index, task in enumerate(tasks):
                files.task(index).write_bytes(pickle.dumps(task))
        jobs = _submit(settings, files, assignments)
        _log(f"Slurm job {_array_id(jobs)}, of {count} tasks; its logs are in {files.path}")
        for index, outcome in _watch(jobs, assignments, files, advance):
            keep_logs |= isinstance(outcome, Failure)
            yield index, outcome
    finally:
        if jobs:
            _run_slurm("scancel", _array_id(jobs))
        for each in files.path.glob("*") if keep_logs else ():
            if each.suffix not in (".out", ".sh"):
                each.unlink(missing_ok=True)
        if not keep_logs:
            shutil.rmtree(files.path, ignore_errors=True)


def sbatch_options(settings: EngineSettings) -> dict[str, Any]:
    """Translate the engine's settings to submitit's parameters."""
    memory = settings.memory and re.sub(r"[ iB]", "", settings.memory.upper().replace("I", ""))
    options = {
        "job_name": "shardyard",
        "partition": settings.partition,
        "account": settings.account,
        "time": settings.time and math.ceil(settings.time / 60),
        "cpus_per_task": settings.cpus,
        "mem": memory,
        "gres": f"gpu:{settings.gpus}" if settings.gpus not in (None, "0") else None,
        "array_parallelism": settings.max_parallel or _MAX_ARRAY_SIZE,
        "setup": ["set -e", *settings.setup],
        "wckey": None,
        "stderr_to_stdout": True,
        "use_srun": False,
        "signal_delay_s": 0,
    }
    extra = {k.lstrip("-"): v for k, v in settings.extra.items() if v is not False}
    return options | {"additional_parameters": {k.replace("-", "_"): v for k, v in extra.items()}}


def _job_workers(settings: EngineSettings) -> int:
    """A job runs one worker for each of its GPUs."""
    return max(1, int((settings.gpus or "0").rpartition(":")[2]))


def _submit(
    settings: EngineSettings, files: JobFolder, assignments: list[range]
) -> list[submitit.Job[None]]:
    executor = submitit.SlurmExecutor(files.path)
    executor.update_parameters(**sbatch_options(settings))
    try:
        # submitit would print Slurm's error as well as raise it.
        with _outside_this_allocation(), redirect_stderr(io.StringIO()):
            job = partial(run_job, files, workers=_job_workers(settings))
            return executor.map_array(job, assignments)
    except FailedJobError as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"Slurm refused the job. Check the `engine`. {cause}") from None


@contextmanager
def _outside_this_allocation() -> Iterator[None]:
    """Hide the variables of an enclosing Slurm job, which would override the array's options."""
    kept = {
        k: v for k, v in os.environ.items() if k in _CONNECTION_VARIABLES or k.startswith("SBATCH_")
    }
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


def _watch(
    jobs: list[submitit.Job[None]], assignments: list[range], files: JobFolder, advance: Advance
) -> Generator[tuple[int, Any], None, None]:
    """Poll the jobs, and yield each task's index and outcome as it becomes known."""
    pending = {job: set(assigned) for job, assigned in zip(jobs, assignments, strict=True)}
    counted = dict.fromkeys(jobs, 0)
    first = {job: assigned[0] for job, assigned in zip(jobs, assignments, strict=True)}
    ended: dict[str, tuple[str, float]] = {}
    reported_reasons = set(_USUAL_REASONS)
    start = last_answer = last_poll = time.monotonic()
    while pending:
        time.sleep(min(5.0, 0.3 + (time.monotonic() - start) / 100))
        now = time.monotonic()
        if now - last_poll > min(30.0, 1 + (now - start) / 20):
            last_poll = now
            if (states := _states(_array_id(jobs))) is not None:
                last_answer = now
                for job in pending:
                    state, reason = states.get(job.job_id, ("GONE", ""))
                    if state not in _FINAL_STATES:
                        ended.pop(job.job_id, None)  # it was requeued
                    else:
                        ended.setdefault(job.job_id, (state, now))
                    if state == "PENDING" and reason not in reported_reasons:
                        reported_reasons.add(reason)
                        _log(f"Slurm job {job.job_id} is waiting: {reason}")
            elif now - last_answer > _SQUEUE_TIMEOUT_SECONDS:
                raise ShardyardError("`squeue` has not answered for 15 minutes. Build again later.")
        present = set(files.path.iterdir())
        for job, indexes in list(pending.items()):
            if files.progress(first[job]) in present:
                with suppress(OSError, ValueError):
                    done = int(files.progress(first[job]).read_text())
                    advance(done - counted[job])
                    counted[job] = done
            for index in sorted(i for i in indexes if files.outcome(i) in present):
                indexes.remove(index)
                yield index, pickle.loads(files.outcome(index).read_bytes())
            state, since = ended.get(job.job_id, ("", now))
            # A shared file system may show a finished job's last file up to a minute late.
            if indexes and (
                not state or now - since < (60 if state in ("COMPLETED", "GONE") else 2)
            ):
                continue
            del pending[job]
            _forward_log(job)
            for index in sorted(indexes):
                message = f"Its Slurm task {job.job_id} {_FINAL_STATES[state]}. {_log_hint(job)}"
                yield index, Failure(message)


def _states(array: str) -> dict[str, tuple[str, str]] | None:
    """The state and reason of each job in the array, or None if Slurm did not answer."""
    done = _run_slurm(
        "squeue", "--noheader", "--array", "--states=all", "--jobs", array, "--format=%i|%T|%r"
    )
    if done is None or done.returncode:
        return {} if done and "Invalid job id" in done.stderr else None
    rows = (line.strip().split("|", 2) for line in done.stdout.splitlines() if line.count("|") > 1)
    return {job: (state, reason) for job, state, reason in rows}


def _run_slurm(*command: str) -> subprocess.CompletedProcess[str] | None:
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=60)
    return None


def _array_id(jobs: list[submitit.Job[None]]) -> str:
    return jobs[0].job_id.partition("_")[0]


def _forward_log(job: submitit.Job[None]) -> None:
    with suppress(OSError):
        for line in job.paths.stdout.read_text(errors="replace").splitlines()[-200:]:
            if not line.startswith("submitit INFO"):
                _log(f"[{job.job_id}] {line}")


def _log_hint(job: submitit.Job[None]) -> str:
    if job.paths.stdout.exists():
        return f"Its log is {job.paths.stdout}"
    return f"It left no log. If it started, check that the nodes can write to {job.paths.folder}"


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
