"""A schedule under the real daemon, on the workspace that `shardyard init` writes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import dagster as dg
import pytest

from shardyard_assets.orchestration.instance import dagster_home
from shardyard_assets.orchestration.server import end_session
from tests.helpers import write_classes, write_image
from tests.schedules.family import fingerprints, set_family


def shard_of(project, key):
    import pyarrow as pa

    ids, tables = fingerprints(project, "pets"), project.shard_files(name="samples.arrow")
    [found] = [
        name
        for name, path in zip(ids, tables, strict=True)
        if key in pa.ipc.open_file(path).read_all()["key"].to_pylist()
    ]
    return found


def file_stamps(project, name):
    files = (project.store / "datasets" / name / "shards").glob("*/*")
    return {(p.parent.name.rpartition(".")[0], p, p.stat().st_mtime_ns) for p in files}


def ticks(instance):
    """Those that have ended, the oldest first."""
    states = [s for s in instance.all_instigator_state() if s.instigator_name == "refresh_pets"]
    found = [t for s in states for t in instance.get_ticks(s.instigator_origin_id, s.selector_id)]
    return [tick for tick in reversed(found) if tick.status.name != "STARTED"]


@pytest.mark.waits
@pytest.mark.timeout(700)
def test_a_tick_rebuilds_what_is_affected_and_the_next_is_skipped(project, instance):
    write_classes(project.data / "train")
    assert set_family(project, {"keys": "pets"}).try_build().status == 0
    before, old = fingerprints(project, "pets"), project.release().ref
    write_image(project.data / "train/cat/000.jpg", seed=1)
    write_image(project.data / "train/dog/010.jpg")
    deleted = shard_of(project, "dog/000")
    project.shard_files()[list(before).index(deleted)].unlink()
    stamps = {name: file_stamps(project, name) for name in ("pets", "keys")}

    assert project.run("init").status == 0
    # Or a busy machine would leave a plan to a second run.
    patient = os.environ | {"DAGSTER_SCHEDULE_GRPC_TIMEOUT_SECONDS": "400"}
    daemon = subprocess.Popen(
        [Path(sys.executable).with_name("dagster-daemon"), "run", "-w", "workspace.yaml"],
        cwd=project.root,
        env=patient | {"DAGSTER_HOME": str(dagster_home(project.catalog))},
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 600
        # On a busy machine a tick may first find the run still going.
        while not any("Nothing is stale" in (tick.skip_reason or "") for tick in ticks(instance)):
            assert daemon.poll() is None
            assert time.monotonic() < deadline, ticks(instance)
            time.sleep(2)
    finally:
        end_session(daemon)

    first, *later = ticks(instance)
    assert (first.status.name, {tick.status.name for tick in later}) == ("SUCCESS", {"SKIPPED"})
    [run] = instance.get_runs()
    assert (run.job_name, run.is_success) == ("refresh_pets", True)
    assert first.run_keys == [run.tags["dagster/run_key"]]
    changed = {shard_of(project, key) for key in ("cat/000", "dog/010")}
    assert len(changed | {deleted}) == 3 < len(before)
    written = {name: {s[0] for s in file_stamps(project, name) - stamps[name]} for name in stamps}
    assert written["pets"] == changed | {deleted}
    assert len(written["keys"]) == len(changed)
    assert len(project.samples()) == 21
    assert old != project.release().ref == project.release("keys").split("train").source
    assert project.release("keys").ref in later[-1].skip_reason
    shown = instance.get_latest_materialization_event(dg.AssetKey(["keys", "release"]))
    assert shown.run_id == run.run_id
