"""Slurm's options and variables, as the manuals of `sbatch`, `squeue` and `scancel` give them."""

import os
import shutil

import pytest

from shardyard_assets.engines import EngineSettings, run_tasks
from shardyard_assets.engines.slurm_commands import JobArray, gpus_of_job, sbatch_options
from tests.assets.engines.tasks import Variable
from tests.helpers import REPOSITORY, wait_for

# Several clusters need an accounting database. In these stand-ins the tests' Slurm is the cluster
# `far`, which `sbatch` picks from any list. No other cluster knows the job.
SBATCH = """#!/bin/bash
grep -q '^#SBATCH --clusters=.*far' "$1" || exit 1
sed -i '/^#SBATCH --clusters/d' "$1"
echo "$({real} "$1") on cluster far"
"""
OTHER = """#!/bin/bash
echo "$0 $1" >>"$(dirname "$0")/calls"
[ "$1" = --clusters=far ] || {{ echo 'error: Invalid job id specified' >&2; exit 1; }}
shift
[[ $0 = *squeue ]] && echo 'CLUSTER: far'
exec {real} "$@"
"""


@pytest.fixture
def run(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)

    def run(tasks, **settings):
        settings = EngineSettings(folder=str(tmp_path), **slurm | settings)
        return [outcome for _, outcome in sorted(run_tasks(settings, tasks, lambda _: None))]

    return run


def test_the_cluster_that_sbatch_chose_is_watched(run, tmp_path, monkeypatch, capsys):
    for name, text in {"sbatch": SBATCH, "squeue": OTHER, "scancel": OTHER}.items():
        (tmp_path / name).write_text(text.format(real=shutil.which(name)))
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    [failure] = run([Variable("A")], extra={"clusters": "near,far"}, setup=["exit 3"])
    assert "failed or was killed" in failure.message
    assert " on far, of 1 tasks" in capsys.readouterr().err
    calls = set((tmp_path / "calls").read_text().splitlines())
    assert calls == {f"{tmp_path}/{name} --clusters=far" for name in ("squeue", "scancel")}


def test_the_users_filters_hide_no_job(slurm, tmp_path, monkeypatch):
    for name in ("SQUEUE_PARTITION", "SQUEUE_NAMES", "SCANCEL_PARTITION", "SCANCEL_NAME"):
        monkeypatch.setenv(name, "other")
    array = JobArray.submit(tmp_path / "job.sh", {"array": "0-1", "hold": True}, ["true"])
    assert array.states() == {f"{array.id}_{n}": ("PENDING", "JobHeldUser") for n in (0, 1)}
    array.cancel()
    wait_for(lambda: {state for state, _ in array.states().values()} == {"CANCELLED"}, 30)


def test_the_catalog_overrules_the_users_variables_and_those_fill_in_the_rest(run, monkeypatch):
    variables = {"PARTITION": "nowhere", "ARRAY_INX": "7", "OUTPUT": "/no/where", "ACCOUNT": "lab"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    monkeypatch.setenv("SLURM_NTASKS", "8")
    tasks = [Variable(f"SLURM_{name}") for name in ("JOB_PARTITION", "JOB_ACCOUNT", "NTASKS")]
    assert run(tasks, workers=1) == ["debug", "lab", None]


def test_extra_may_move_the_logs_and_setup_may_set_a_trap(run, tmp_path):
    log = tmp_path / "own.log"
    settings = {"extra": {"output": str(log)}, "setup": ["trap 'echo cleaned up' EXIT"]}
    assert run([Variable("SLURM_JOB_NAME")], **settings) == ["shardyard"]
    wait_for(lambda: "cleaned up" in log.read_text(), 30)


def test_options_that_a_test_cluster_cannot_grant():
    extra = {"--mail_type": "END", "exclusive": False}
    settings = EngineSettings(
        gpus="a100:2", account="lab", memory="16 GiB", time="90s", extra=extra
    )
    assert sbatch_options(settings) == {
        "job-name": "shardyard",
        "nodes": 1,
        "account": "lab",
        "time": 2,
        "mem": "16G",
        "gres": "gpu:a100:2",
        "mail-type": "END",
    }


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 0),
        ({"gres": "nic:4,gpumem:8"}, 0),
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:a100"}, 1),
        ({"gres": "nic:4,gpu:a100:2,gpu:1"}, 3),
        ({"gres": "gres/gpu:2"}, 2),
        ({"gpus": "volta:3,kepler:1"}, 4),
        ({"gpus-per-task": 2, "gres": "gpu:2"}, 2),
    ],
)
def test_counting_the_gpus_of_a_job(options, count):
    assert gpus_of_job(options) == count
