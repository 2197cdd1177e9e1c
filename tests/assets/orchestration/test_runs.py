"""Telling live runs from dead ones."""

import subprocess
import sys
import time
from types import SimpleNamespace

import dagster as dg
import pytest
import yaml

from shardyard.definitions import load_definitions
from shardyard_assets.orchestration import runs
from shardyard_assets.orchestration.instance import dagster_home, open_instance
from tests.instances import new_instance
from tests.servers.postgres import find_postgres, running_postgres

Status = dg.DagsterRunStatus


@pytest.fixture
def instance(project, tmp_path_factory):
    with new_instance(project, tmp_path_factory) as opened:
        yield opened


def add_run(project, instance, status=Status.STARTED, **options):
    job = load_definitions(project.catalog).resolve_job_def("build_pets")
    tags = job.run_tags | options.pop("tags", {})
    return instance.create_run_for_job(job, status=status, tags=tags, **options).run_id


def ended_process():
    script = "from shardyard_store.io.processes import this_process; print(this_process())"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_postgresql_in_another_time_zone(project, monkeypatch):
    """West of UTC, Dagster's own times of a run lie hours in the past, and east in the future."""
    if not find_postgres():
        pytest.skip("PostgreSQL is not installed")
    project.with_pets(each=2, engine={"kind": "inline"})
    (home := dagster_home(project.catalog)).mkdir(parents=True)
    monkeypatch.setattr(runs, "this_process", lambda: "another-host.1")
    monkeypatch.setattr(runs, "_runs_here_since", lambda *given: False)
    with running_postgres("America/Los_Angeles") as url:
        for zone, hours in [("", -7), ("?options=-c%20timezone%3DAsia/Tokyo", 8)]:
            storage = {"postgres": {"postgres_url": url + zone}}
            settings = {"storage": storage, "telemetry": {"enabled": False}}
            (home / "dagster.yaml").write_text(yaml.safe_dump(settings))
            with open_instance(project.catalog) as instance:
                created, starting, working = (
                    add_run(project, instance, status)
                    for status in (Status.NOT_STARTED, Status.STARTING, Status.STARTED)
                )
                instance.report_engine_event("Launching.", instance.get_run_by_id(starting))
                with runs.claimed(instance, working, "pets"):
                    stored = instance.get_run_record_by_id(working).update_timestamp.timestamp()
                    assert (stored - time.time()) / 3600 / hours > 0.99
                    assert len(runs.unfinished_runs(instance)) == 3
                    assert len(runs.unfinished_runs(instance)) == 3
                with monkeypatch.context() as later:
                    later.setattr(runs, "time", SimpleNamespace(time=lambda: time.time() + 16 * 60))
                    assert runs.unfinished_runs(instance) == []
                assert all(
                    instance.get_run_by_id(x).is_failure for x in (created, starting, working)
                )

        assert project.run("build", "--json").json["pets"]["published"]
        with open_instance(project.catalog) as instance:
            assert instance.get_runs()[0].is_success
            assert instance.get_latest_materialization_event(dg.AssetKey(["pets", "release"]))
    assert not list(home.rglob("*.db"))


def test_a_re_execution_does_not_inherit_the_death_of_its_parent(project, instance, monkeypatch):
    parent = add_run(project.with_pets(each=1), instance)
    monkeypatch.setattr(runs, "this_process", ended_process)
    with runs.claimed(instance, parent, "pets"):
        tags = instance.get_run_by_id(parent).tags
    again = add_run(project, instance, tags=tags, parent_run_id=parent, root_run_id=parent)
    assert [run.run_id for run in runs.unfinished_runs(instance)] == [again]
    assert [run.run_id for run in runs.unfinished_runs(instance)] == [again]
    with runs.claimed(instance, again, "pets"):
        assert runs.unfinished_runs(instance) == []


def test_a_killed_run_gives_up_its_slot_in_a_pool(project, instance):
    run = add_run(project.with_pets(each=1), instance, tags={runs.PROCESS_TAG: ended_process()})
    storage = instance.event_log_storage
    storage.set_concurrency_slots("gpu", 1)
    storage.claim_concurrency_slot("gpu", run, "pets__build")
    assert storage.get_concurrency_info("gpu").active_slot_count == 1
    runs.fail_killed_runs(instance)
    assert storage.get_concurrency_info("gpu").active_slot_count == 0
