"""Builds that the UI's buttons start and terminate, on clusters and with the store in S3."""

import subprocess

import psutil
import pytest

from tests.assets.counting import on_sample, set_words, write_tars
from tests.assets.engines.conftest import dask_cluster, slurm  # noqa: F401
from tests.assets.engines.test_engines import STALL, dask  # noqa: F401
from tests.helpers import Project, is_running, wait_for
from tests.servers.bucket import own_bucket
from tests.servers.dagster_ui import running_ui, until

pytestmark = pytest.mark.waits

TERMINATE = """mutation($ids: [String!]!) {
  terminateRuns(runIds: $ids, terminatePolicy: SAFE_TERMINATE) {
    ... on TerminateRunsResult {terminateRunResults {__typename}}
  }
}"""


@pytest.fixture(scope="module")
def store(s3_endpoint):
    with own_bucket(s3_endpoint) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def ui(store, tmp_path_factory):
    """One server for all: each run reads the catalog again, and so takes the test's engine."""
    project = set_words(Project(tmp_path_factory.mktemp("ui"), store=store.url), pool="cluster")
    write_tars(project.data, 2)
    with running_ui(project, tmp_path_factory) as running:
        yield running


@pytest.mark.parametrize("kind", ["slurm", "dask"])
def test_terminate_ends_the_work_on_the_cluster(ui, store, kind, request):
    project = set_words(ui.project, engine=request.getfixturevalue(kind), revision=kind)
    order = on_sample(project, "0a", STALL)
    run, second = ui.launch("build_words"), ui.launch("build_words")
    [started] = until(lambda: list(project.root.glob("started-*")))
    worker = psutil.Process(int(started.name.removeprefix("started-")))
    job = worker.environ().get("SLURM_ARRAY_JOB_ID")
    assert bool(job) == (kind == "slurm")
    assert any("dask_worker" in " ".join(each.cmdline()) for each in worker.parents()) != bool(job)
    assert ui.status(second) == "QUEUED"  # the pool admits one
    order.unlink()
    started.unlink()

    for each in (second, run):
        answer = ui.graphql(TERMINATE, ids=[each])["terminateRuns"]["terminateRunResults"]
        assert answer == [{"__typename": "TerminateRunSuccess"}]
        assert ui.outcome(each) == "CANCELED"
    wait_for(lambda: not is_running(worker), 60)
    if job:
        queue = ["squeue", "--noheader", "--format=%F"]
        until(lambda: job not in subprocess.check_output(queue, text=True).split())
    assert not any("/releases/" in name for name in store.names())


def test_a_build_publishes_to_s3_and_the_release_page_shows_it(ui, store):
    project = set_words(ui.project, engine={"kind": "inline"})
    assert ui.outcome(ui.launch("build_words")) == "SUCCESS"
    version = project.release("words").manifest.version
    assert f"datasets/words/releases/{version}.json" in store.names()
    assert project.run("verify", "words").status == 0
    assert not (project.root / "store").exists()

    entries = (
        "metadataEntries {label ... on TextMetadataEntry {text} ... on IntMetadataEntry {intValue}}"
    )
    asset = ui.asset("words/release", f"kinds assetMaterializations(limit: 1) {{{entries}}}")
    shown = {each["label"]: each for each in asset["assetMaterializations"][0]["metadataEntries"]}
    assert set(asset["kinds"]) == {"records", "s3"}
    assert (shown["ref"]["text"], shown["dagster/row_count"]["intValue"]) == (f"words@{version}", 4)
    assert {"preview", "dagster/column_schema"} <= shown.keys()
    assert "not shown" not in shown
