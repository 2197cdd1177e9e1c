"""The default number of workers, under launchers that set no LOCAL_WORLD_SIZE."""

import os
import subprocess

import pytest
import torch

from shardyard_loaders import Loader, ranks


@pytest.fixture(autouse=True)
def node(monkeypatch):
    monkeypatch.setattr(ranks, "available_cpus", lambda: 32)


@pytest.mark.parametrize(
    ("world_size", "gpus", "workers"), [(8, 8, 3), (64, 8, 3), (4, 8, 7), (16, 0, 2), (16, 1, 16)]
)
def test_a_node_has_at_most_a_rank_for_each_gpu(monkeypatch, world_size, gpus, workers):
    monkeypatch.setattr(ranks, "_group_ranks", lambda: ranks.Ranks(0, world_size))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert ranks.default_workers() == workers


def test_a_loader_that_is_older_than_the_ranks_takes_its_share(images, monkeypatch):
    with Loader(images, 1, backend="threads") as loader:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "8")
        next(iter(loader))
        assert loader._settings.workers == 3


@pytest.mark.parametrize("in_sight", [32, 2])
def test_ranks_that_srun_started_share_the_jobs_cpus(monkeypatch, in_sight):
    if not os.environ.get("SHARDYARD_TEST_SLURM"):
        pytest.skip("there is no Slurm for tests; .ci/with-slurm starts one")
    lines = subprocess.check_output(["srun", "-n2", "-c2", "env"], text=True).splitlines()
    for line in filter(lambda line: line.startswith("SLURM_"), lines):
        monkeypatch.setenv(*line.split("=", 1))
    monkeypatch.setattr(ranks, "_group_ranks", lambda: ranks.Ranks(0, 2))
    monkeypatch.setattr(ranks, "available_cpus", lambda: in_sight)
    assert ranks.default_workers() == 2
