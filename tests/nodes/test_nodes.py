"""Training and building on three hosts that share an S3 server, of which one is cut off."""

import json
import re
import sys
from itertools import islice

import pytest

from tests.assets.counting import on_sample, set_words, write_tars
from tests.helpers import SHARDYARD, Project
from tests.nodes import train
from tests.nodes.network import ADDRESSES, NODES, running_network
from tests.servers.minio import BUCKET, client_environment, find_minio

pytestmark = pytest.mark.waits

STORE = f"s3://{BUCKET}/store"
SERVE_S3 = f"""
import pathlib, signal
from tests.servers.minio import running_minio
with running_minio(pathlib.Path("minio").absolute(), "{ADDRESSES["head"]}") as endpoint:
    print("S3 at", endpoint, flush=True)
    signal.pause()
"""


@pytest.fixture
def network(tmp_path):
    if not find_minio():
        pytest.skip("it needs an S3 server: put `minio` on the PATH")
    with running_network(tmp_path) as network:
        network.start("head", sys.executable, "-c", SERVE_S3)
        endpoint = network.wait_for(lambda: re.search(r"S3 at (\S+)\n", network.log("head")))[1]
        network.variables |= client_environment(endpoint)
        yield network


def test_training_goes_on_without_a_node_with_the_batches_of_one_rank(network, project, tmp_path):
    project.with_pets(each=24).build()
    with train.make_loader(project.store, world_size=1) as loader:
        unbroken = list(islice(train.batches(loader), train.STEPS))
    network.run("head", SHARDYARD, "copy", "pets", STORE, "--catalog", project.catalog)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=test"]
    torchrun += ["--rdzv-conf=last_call_timeout=15,keep_alive_interval=1,keep_alive_max_attempt=15"]
    agents = [network.start(node, *torchrun, train.__file__, STORE, tmp_path) for node in NODES]
    network.wait_for(lambda: len(list(tmp_path.glob("*.paused"))) == 3)
    network.cut_off("node3")
    (tmp_path / "cut").touch()
    assert [agent.wait() for agent in agents[:2]] == [0, 0], network.log("node1")

    def global_batch(ranks, step):
        files = (tmp_path / f"{ranks}-{step}-{rank}.batch" for rank in range(ranks))
        return [sample for file in files for sample in json.loads(file.read_text())]

    assert [global_batch(3, step) for step in range(train.CUT_AT)] == unbroken[: train.CUT_AT]
    resumed = range(train.SAVE_EVERY, train.STEPS)
    assert [global_batch(2, step) for step in resumed] == unbroken[train.SAVE_EVERY :]
    compared = [
        re.search(r"restart (\d): The ranks' loaders differ", network.log(n)) for n in NODES
    ]
    assert compared[0][1] != compared[1][1]
    assert all(list((tmp_path / node / "cache").rglob("*.ranges")) for node in NODES)


def test_a_build_on_dask_survives_the_loss_of_a_node(network, project, tmp_path):
    write_tars(project.data, 6)
    version = set_words(project).build()["version"]
    far = set_words(Project(project.root, STORE), engine={"kind": "dask", "address": "head:8786"})
    for number in range(6):
        pause = f"""
with open({str(tmp_path / f"{number}.hosts")!r}, "a") as hosts:
    print(os.uname().nodename, file=hosts)
while not os.path.exists({str(tmp_path / "cut")!r}):
    time.sleep(0.05)
"""
        on_sample(far, f"{number}a", pause)

    def hosts_by_shard():
        return [path.read_text().split() for path in tmp_path.glob("*.hosts")]

    network.variables["DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP"] = "12s"
    for host in ("head", *NODES):
        role = ["scheduler"] if host == "head" else ["worker", "head:8786", "--no-nanny"]
        role += ["--nthreads=1"] * (host != "head")
        role += ["--host", ADDRESSES[host], "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        network.start(host, sys.executable, "-m", f"distributed.cli.dask_{role[0]}", *role[1:])
    network.wait_for(lambda: all("Registered to" in network.log(node) for node in NODES))
    build = network.start("head", SHARDYARD, "build", "--no-dagster", "--catalog", far.catalog)
    network.wait_for(lambda: {host for hosts in hosts_by_shard() for host in hosts} == set(NODES))
    network.cut_off("node3")
    (tmp_path / "cut").touch()
    assert build.wait() == 0, network.log("head")

    [redone] = [hosts for hosts in hosts_by_shard() if "node3" in hosts]
    assert redone[-1] != "node3"
    network.run("node1", SHARDYARD, "verify", f"words@{version}", "--catalog", far.catalog)
