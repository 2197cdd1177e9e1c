"""Submitting, watching and cancelling one job array with `sbatch`, `squeue` and `scancel`."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shardyard_assets.engines.tasks import EngineSettings
from shardyard_store.errors import UsageError

_COMMAND_TIMEOUT = 60
_SUBMITTED = re.compile(r"Submitted batch job (\d+)(?: on cluster (\S+))?")
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_HIDDEN_VARIABLES = re.compile(
    r"(SLURMD?|SRUN)_.*"  # an enclosing job's
    r"|MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)"  # an enclosing torchrun's
    r"|(SQUEUE|SCANCEL)_.*"  # filters, which could hide the array
    r"|SBATCH_(WAIT|ERROR)"
)
# The variable of any other option is SBATCH_ and the option's name.
_VARIABLE_NAMES = {"array": "array-inx", "mem": "mem-per-node", "time": "timelimit"}


@dataclass(frozen=True)
class JobArray:
    id: str
    cluster: str | None
    """The cluster that `sbatch` chose, if it was given any. Others may use the same id."""

    @classmethod
    def submit(cls, script: Path, options: Mapping[str, Any], lines: Sequence[str]) -> Self:
        """Write a batch script with these options and shell lines, and submit it."""
        directives = [
            f"#SBATCH --{name}" + ("" if value is True else f"={shlex.quote(str(value))}")
            for name, value in options.items()
        ]
        script.write_text("\n".join(["#!/bin/bash", *directives, "set -e", *lines, ""]))
        done = _run(["sbatch", str(script)], _environment(options), timeout=None)
        if done.returncode or not (submitted := _SUBMITTED.search(done.stdout)):
            cause = " ".join((done.stderr or done.stdout).split())
            raise UsageError(f"Slurm refused the job. Check the `engine`. {cause}")
        return cls(submitted[1], submitted[2])

    def states(self) -> dict[str, tuple[str, str]] | None:
        """The state and reason of each job, by its id. None if Slurm did not answer."""
        options = ["--noheader", "--array", "--states=all", "--format=%i|%T|%r", "--jobs"]
        done = self._command("squeue", *options)
        if done is None or done.returncode:
            return {} if done and "Invalid job id" in done.stderr else None
        rows = (line.strip().split("|", 2) for line in done.stdout.splitlines())
        return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}

    def cancel(self) -> None:
        self._command("scancel")

    def _command(self, name: str, *options: str) -> subprocess.CompletedProcess[str] | None:
        cluster = [f"--clusters={self.cluster}"] if self.cluster else []
        with suppress(subprocess.TimeoutExpired):
            return _run([name, *cluster, *options, self.id], _environment(), _COMMAND_TIMEOUT)
        return None


def sbatch_options(settings: EngineSettings) -> dict[str, Any]:
    """Translate the engine's settings to the long options of `sbatch`."""
    options = {
        "job-name": "shardyard",
        "nodes": 1,
        "partition": settings.partition,
        "account": settings.account,
        "time": settings.time and math.ceil(settings.time / 60),
        "cpus-per-task": settings.cpus,
        "mem": settings.memory and re.sub(r"[ IB]", "", settings.memory.upper()),
        "gres": f"gpu:{settings.gpus}" if settings.gpus not in (None, "0") else None,
    }
    options |= {name.lstrip("-").replace("_", "-"): each for name, each in settings.extra.items()}
    return {name: each for name, each in options.items() if each is not None and each is not False}


def gpus_of_job(options: Mapping[str, Any]) -> int:
    """Count the GPUs that these options ask for, as in `gpu:a100:2` or `volta:3,kepler:1`."""
    gres = re.findall(r"(?:^|[,/])(gpu\b[^,]*)", str(options.get("gres", "")))
    others = (str(options.get(name, 0)) for name in ("gpus", "gpus-per-node", "gpus-per-task"))
    counts = (
        [each.rpartition(":")[2] for each in request]
        for request in (gres, *(text.split(",") for text in others))
    )
    return max(sum(int(count) if count.isdigit() else 1 for count in each) for each in counts)


def _environment(options: Collection[str] = ()) -> dict[str, str]:
    """The user's environment, without the variables that would overrule `options` or the job."""
    names = (_VARIABLE_NAMES.get(option, option).upper().replace("-", "_") for option in options)
    overruling = {f"SBATCH_{name}" for name in names}
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CONNECTION_VARIABLES
        or not (name in overruling or _HIDDEN_VARIABLES.fullmatch(name))
    }


def _run(
    command: Sequence[str], environment: Mapping[str, str], timeout: int | None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", timeout=timeout
    )
