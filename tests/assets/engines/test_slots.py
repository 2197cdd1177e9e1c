"""Every engine numbers a machine's workers, so that each picks another GPU."""

import pytest

from shardyard_assets.engines import EngineSettings, run_tasks
from tests.assets.engines.tasks import Meeting
from tests.helpers import REPOSITORY


def places(room, count, **settings):
    tasks = [Meeting(room, count)] * count
    return sorted(
        place for _, place in run_tasks(EngineSettings(**settings), tasks, lambda _: None)
    )


@pytest.mark.parametrize("kind", ["local", "dask"])
def test_workers_of_one_machine(tmp_path, kind):
    assert [slot for _, slot in places(tmp_path, 2, kind=kind, workers=2)] == [0, 1]


@pytest.mark.parametrize("request_", [{"gpus": "2"}, {"extra": {"gpus_per_node": 2}}])
def test_workers_of_one_slurm_job(tmp_path, slurm, monkeypatch, request_):
    monkeypatch.chdir(REPOSITORY)
    found = places(tmp_path, 2, folder=str(tmp_path / "50%a"), **slurm, **request_)
    assert found == [("0,1", 0), ("0,1", 1)]


def test_dask_worker_processes_that_see_the_same_gpus(tmp_path, dask_cluster):
    import distributed

    for gpus in ("0,1", "0,1", "2,3"):
        dask_cluster.add_worker("--nthreads", "1", CUDA_VISIBLE_DEVICES=gpus, TMPDIR=str(tmp_path))
    with distributed.Client(dask_cluster.address, timeout=100, set_as_default=False) as client:
        client.wait_for_workers(3)
    found = places(tmp_path, 3, kind="dask", address=dask_cluster.address)
    assert found == [("0,1", 0), ("0,1", 1), ("2,3", 0)]
    assert not list(tmp_path.glob("shardyard-*"))
