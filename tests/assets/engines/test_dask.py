"""A Dask cluster that changes during a build."""

from concurrent.futures import ThreadPoolExecutor

import dask
import distributed
import pytest

from shardyard_assets.engines import EngineSettings, run_tasks
from shardyard_store.errors import ShardyardError
from tests.assets.engines.tasks import Meeting, Variable
from tests.helpers import wait_for


def run(cluster, tasks):
    return run_tasks(EngineSettings(kind="dask", address=cluster.address), tasks, lambda _: None)


def test_the_task_of_a_retired_worker_moves_to_another(tmp_path, dask_cluster):
    dask_cluster.add_worker("--nthreads", "1", "--name", "first", CUDA_VISIBLE_DEVICES="0")
    with (
        ThreadPoolExecutor(1) as pool,
        distributed.Client(dask_cluster.address, timeout=100, set_as_default=False) as client,
    ):
        outcomes = pool.submit(list, run(dask_cluster, [Meeting(tmp_path)]))
        wait_for(lambda: list(tmp_path.glob("*.here")))
        [first] = client.nthreads()
        dask_cluster.add_worker("--nthreads", "1", CUDA_VISIBLE_DEVICES="1")
        client.wait_for_workers(2)
        # A worker stays in this state for as long as it takes to hand over its data.
        message = {"op": "worker-status-change", "status": "closing_gracefully", "stimulus_id": "x"}
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.worker_send(first, message))
        assert outcomes.result(100) == [(0, ("1", 0))]


def test_the_scheduler_holds_few_tasks_and_its_loss_is_explained(dask_cluster, monkeypatch):
    dask_cluster.add_worker("--nthreads", "1")
    tasks, pickled = [Variable("HOME")] * 1000, []
    monkeypatch.setattr(Variable, "__reduce__", lambda _: pickled.append(1) or (Variable, ("A",)))
    outcomes = run(dask_cluster, tasks)
    assert next(outcomes)[1] is None
    assert len(pickled) == 32
    dask_cluster.processes[0].kill()
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        pytest.raises(ShardyardError, match=f"{dask_cluster.address} stopped answering"),
    ):
        list(outcomes)
