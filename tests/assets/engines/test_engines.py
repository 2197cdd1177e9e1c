"""What every engine promises, on real processes, a real Slurm and a real Dask cluster."""

import os
import re
import signal
import subprocess
import sys

import dagster as dg
import psutil
import pytest

from shardyard.definitions import load_definitions
from tests.assets.counting import on_sample, set_words, write_tars
from tests.helpers import Project, free_port, is_running, wait_for
from tests.instances import new_instance
from tests.servers.minio import find_minio

# Its child keeps the worker's pipe open, as a pool of the user's would.
DIE = "print('last words', flush=True); os.fork() or time.sleep(300); os.kill(os.getpid(), 9)"
STALL = "time.sleep(300)"


@pytest.fixture
def dask(dask_cluster):
    dask_cluster.add_worker("--nthreads", "2")
    return {"kind": "dask", "address": dask_cluster.address}


@pytest.fixture
def local():
    return {"kind": "local", "workers": 2}


@pytest.fixture
def dask_local():
    return {"kind": "dask", "workers": 2}


@pytest.fixture(params=["local", "slurm", "dask", "dask_local"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    project = set_words(Project(tmp_path_factory.mktemp("inline")))
    write_tars(project.data, 4)
    return project.build()["version"]


def words(project, engine):
    write_tars(project.data, 4)
    return set_words(project, engine=engine)


def build(project, *options):
    result = project.run("build", "--json", "--no-dagster", *options)
    return result.status, result.json.get("words"), result.err


@pytest.fixture
def far_project(request, tmp_path):
    """With its store in S3 if there is a server. The engine must start later, to get the keys."""
    store = request.getfixturevalue("bucket").url if find_minio() else None
    return Project(tmp_path / "project", store=store)


def test_a_killed_task_is_named_and_only_its_shard_is_redone(far_project, engine, version, capfd):
    project = far_project
    ids = list(words(project, engine).stale())
    order = on_sample(project, "1a", DIE)
    status, report, err = build(project)
    err += capfd.readouterr().err
    assert (status, report["built"], report["failed"], report["published"]) == (1, 3, 1, False), err
    assert re.search(rf"{ids[1]}: Its worker was killed", err)
    assert "last words" in err
    assert "Traceback" not in err
    order.unlink()
    status, report, err = build(project)
    assert (status, report["built"], report["reused"], report["version"]) == (0, 1, 3, version), err
    assert project.run("verify", "words").status == 0


def test_cancelling_a_build_ends_its_work(project, engine):
    on_sample(words(project, engine), "0a", STALL)
    process = project.spawn("build", "--no-dagster")
    [started] = wait_for(lambda: list(project.root.glob("started-*")))
    worker = psutil.Process(int(started.name.removeprefix("started-")))
    listening = [c for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
    process.send_signal(signal.SIGTERM)
    _, err = process.communicate(timeout=100)
    wait_for(lambda: not is_running(worker), 30)
    assert process.returncode == 130
    assert "Traceback" not in err
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1"}


def test_an_interrupt_while_dagster_stores_an_event_still_ends_the_work(project):
    on_sample(words(project, {"workers": 2}), "1a", STALL)
    script = (
        "import os, signal, dagster\n"
        "store = dagster.DagsterInstance.handle_new_event\n"
        "def interrupted(instance, event, **options):\n"
        "    if event.dagster_event_type == dagster.DagsterEventType.ASSET_MATERIALIZATION:\n"
        "        os.kill(os.getpid(), signal.SIGINT)\n"
        "    store(instance, event, **options)\n"
        "dagster.DagsterInstance.handle_new_event = interrupted\n"
        "from shardyard.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "build"]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.waits
def test_a_stalled_worker_is_ended_and_the_others_finish(project):
    on_sample(words(project, {"workers": 2, "time": "15s"}), "1a", STALL)
    status, report, err = build(project)
    assert (status, report["built"], report["failed"]) == (1, 3, 1)
    assert "ran past the engine's `time` of 15 s" in err


def test_slurm_gets_the_catalogs_options_and_a_traceback_comes_back(project, slurm):
    setup = [f"scontrol show job $SLURM_JOB_ID > {project.root}/job-${{SLURM_ARRAY_TASK_ID}}"]
    options = {
        "cpus": 2,
        "memory": "1G",
        "max_parallel": 1,
        "setup": setup,
        "extra": {"comment": "a b"},
    }
    on_sample(words(project, slurm | options), "2a", "raise SystemExit('no luck')")
    status, _, err = build(project)
    assert status == 1
    assert "no luck" in err
    assert "counter.py" in err
    job = (project.root / "job-0").read_text()
    for wanted in ("Partition=debug", "TimeLimit=00:10:00", "CPUs/Task=2", "MinMemoryNode=1G"):
        assert wanted in job
    assert "ArrayTaskThrottle=1" in job
    assert "Comment=a b" in job


def test_a_killed_slurm_task_is_named_with_its_log(project, slurm):
    on_sample(words(project, slurm), "3a", "os.kill(os.getppid(), 9); time.sleep(300)")
    status, report, err = build(project)
    assert (status, report["built"], report["failed"]) == (1, 3, 1)
    log = re.search(r"Its Slurm task \d+_1 failed or was killed. Its log is (.*)", err)[1]
    assert os.path.exists(log)
    assert project.run("plan").out.startswith("words: 1 of 4 shards")


def test_what_a_task_prints_stays_out_of_the_json(project):
    on_sample(words(project, {}), "0a", "print('hello')")
    result = project.try_build()
    assert (result.json["words"]["built"], result.err) == (4, "hello\n")


@pytest.mark.waits
def test_slurm_refusals_and_a_failed_setup_are_explained(project, slurm):
    status, _, err = build(words(project, slurm | {"partition": "nowhere"}))
    assert (status, err.count("\n")) == (2, 1)
    assert "nowhere" in err
    status, report, err = build(words(project, slurm | {"setup": "no_such_command"}))
    assert (status, report["failed"]) == (1, 4)
    assert "no_such_command: command not found" in err


def test_an_absent_dask_scheduler_is_named(project, monkeypatch):
    monkeypatch.setattr("shardyard_assets.engines.dask._CONNECT_SECONDS", 1)
    address = f"tcp://127.0.0.1:{free_port()}"
    result = words(project, {"kind": "dask", "address": address}).run("build", "--no-dagster")
    assert result.status == 1
    assert f"No Dask scheduler answers at {address}" in result.err


def test_tasks_share_the_shards_and_a_plain_build_publishes(project, version):
    words(project, {"kind": "slurm"})
    assert [project.build("--task", f"{task}/3")["built"] for task in (2, 0, 0)] == [1, 2, 0]
    assert build(project, "--task", "1/3")[1]["built"] == 1
    assert project.run("status", "--json").json["words"]["version"] is None
    status, report, _ = build(project)
    assert (status, report["built"], report["version"]) == (0, 0, version)
    for wrong in ("3/3", "1", "0/0"):
        assert project.try_build("--task", wrong).status == 2


def test_materialising_in_dagster_uses_the_catalogs_engine(
    project, slurm, version, tmp_path_factory
):
    setup = f"touch {project.root}/job-$SLURM_ARRAY_TASK_ID"
    words(project, slurm | {"setup": setup})
    with new_instance(project, tmp_path_factory) as instance:
        instance.add_dynamic_partitions("words_shards", ["pending"])
        assets = load_definitions(project.catalog).assets
        assert dg.materialize(assets, instance=instance, partition_key="pending").success
    assert sorted(path.name for path in project.root.glob("job-*")) == ["job-0", "job-1"]
    assert project.release("words").manifest.version == version
