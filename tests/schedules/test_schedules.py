"""Schedules, evaluated in this process on a real instance."""

import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import count
from math import inf

import dagster as dg
import psutil
import pytest

from shardyard.definitions import load_definitions
from shardyard_assets.orchestration import runs
from shardyard_schedules.surveys import Surveyor
from shardyard_store.io.processes import this_process
from tests.assets.counting import set_words, tar_bytes
from tests.assets.inputs.downloads.server import Server
from tests.helpers import wait_for, write_classes, write_image
from tests.posteriors import write_dump
from tests.schedules.family import PETS, set_family

Status = dg.DagsterRunStatus
SLOW_RECIPE = """
import time
from shardyard_assets.recipes.images.recipe import ImagesRecipe

class Slow(ImagesRecipe):
    def list_inputs(self, source, access):
        while (self.base / "wait").exists():
            time.sleep(0.05)
        return super().list_inputs(source, access)
"""


class Clock:
    """Does the daemon's part."""

    def __init__(self, project, instance):
        self.project, self.instance = project, instance
        self.minutes = count()

    def tick(self, name="refresh_pets"):
        self.definitions = load_definitions(self.project.catalog)
        at = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(minutes=next(self.minutes))
        context = dg.build_schedule_context(self.instance, at)
        return self.definitions.resolve_schedule_def(name).evaluate_tick(context)

    def skipped(self, name="refresh_pets"):
        result = self.tick(name)
        assert not result.run_requests
        return result.skip_message

    def run(self, name="refresh_pets"):
        [self.request] = self.tick(name).run_requests
        return self.definitions.resolve_job_def(name).execute_in_process(
            instance=self.instance, tags=self.request.tags, raise_on_error=False
        )

    def add_run(self, job, status, **tags):
        job = load_definitions(self.project.catalog).resolve_job_def(job)
        return self.instance.create_run_for_job(job, status=status, tags=job.run_tags | tags)


@pytest.fixture
def clock(project, instance, plans_here):
    write_classes(project.data / "train", each=3)
    return Clock(project, instance)


def parent_of(project, name):
    return project.release(name).split("train").source


def test_all_descendants_follow_and_one_that_failed_catches_up(project, clock):
    set_family(project, {"grandchild": "first", "first": "pets", "second": "pets"})
    (broken := project.root / "break-first").touch()
    result = clock.run()
    assert result.get_failed_step_keys() == {"first__build"}
    assert parent_of(project, "second") == project.release().ref
    assert project.run("status", "--json").json["grandchild"]["version"] is None
    first_key = clock.request.run_key

    broken.unlink()
    assert clock.run().success
    assert clock.request.tags["shardyard/reason"].startswith("first: ")
    assert clock.request.run_key != first_key
    assert parent_of(project, "grandchild") == project.release("first").ref
    message = clock.skipped()
    assert message.startswith("Nothing is stale.")
    assert all(project.release(name).ref in message for name in ("pets", "second", "grandchild"))


def test_a_rollback_stands_until_the_inputs_change(project, clock):
    set_family(project, {"keys": "pets"}).try_build()
    good = project.release().ref
    write_image(project.data / "train/cat/000.jpg", seed=1)
    project.try_build()
    assert project.run("rollback", "pets").status == 0
    assert clock.run().success  # for the child, which follows its parent back
    assert project.release().ref == parent_of(project, "keys") == good
    assert "rolled back" in clock.skipped()

    write_image(project.data / "train/cat/000.jpg", seed=2)
    assert clock.run().success
    assert good != project.release().ref == parent_of(project, "keys")


def test_a_failed_check_is_run_again_when_it_might_pass(project, clock):
    shutil.copy(project.data / "train/cat/000.jpg", project.data / "train/dog/000.jpg")
    set_family(project, {"keys": "pets"}, checks={"duplicates": "error"})
    assert not clock.run().success
    message = clock.skipped()
    assert message.startswith("pets is blocked.")
    assert "failed duplicates" in message
    assert "Nothing is stale" not in message
    assert "keys waits for pets" in message

    set_family(project, checks={"custom": ["own.checks:gate"]})
    (project.root / "own").mkdir()
    code = "import os\ndef gate(table): return os.path.exists(__file__ + '.open')"
    (project.root / "own/checks.py").write_text(code)
    found = {each.check_name: each.passed for each in clock.run().get_asset_check_evaluations()}
    assert (found["own_checks__gate"], found["not_empty"]) == (False, True)
    key = dg.AssetCheckKey(dg.AssetKey(["pets", "release"]), "own_checks__gate")
    assert key in clock.definitions.resolve_asset_graph().asset_check_keys
    (project.root / "own/checks.py.open").touch()
    assert clock.run().success
    assert "is current" in clock.skipped()
    (project.root / "own/checks.py").write_text("def gate(table): return False")
    assert not clock.run().success


def test_a_threshold_that_is_widened_is_tried(project, plans_here):
    def is_stale():
        return Surveyor(project.catalog, "latents", probe=True).survey(inf).state == "stale"

    write_dump(project.data)
    entry = {"recipe": "posteriors", "source": "data", "params": {"logvar_range": [-99, 99]}}
    project.write_catalog(latents=entry)
    project.build()
    for limits, passes in (([98, 99], False), ([-98, 99], True)):
        project.write_catalog(latents=entry | {"params": {"logvar_range": limits}})
        assert is_stale()
        assert project.try_build().json["latents"]["published"] == passes
        assert not is_stale()


def test_loading_the_definitions_runs_no_check(project):
    (project.root / "loud.py").write_text("open(__file__ + '.ran', 'w')")
    load_definitions(set_family(project, checks={"custom": "loud:check"}).catalog)
    assert not (project.root / "loud.py.ran").exists()


def test_a_file_that_changes_on_a_server_is_noticed(project, clock):
    server = Server()
    try:
        server.files = {f"/{n}.tar": tar_bytes(n) for n in range(2)}
        source = f"{server.url}/{{0..1}}.tar"
        set_words(project, source, schedule="@daily", engine={"kind": "inline"}).build()
        server.requests.clear()
        assert "is current" in clock.skipped("refresh_words")
        assert sum(each.sent for each in server.gets()) <= 2
        before = project.release("words").ref
        server.files["/1.tar"] = tar_bytes(1, words=5)
        assert clock.run("refresh_words").success
        assert "1 of 2 shards" in clock.request.tags["shardyard/reason"]
        assert project.release("words").ref != before
    finally:
        server.close()


def test_a_source_that_has_gone_fails_a_run(project, clock):
    shutil.rmtree(set_family(project).data)
    assert not clock.run().success
    assert "does not exist" in clock.request.tags["shardyard/reason"]


def test_verify_finds_damage_and_the_next_tick_repairs_it(project, clock):
    set_family(project, verify="@weekly")
    assert "no release yet" in clock.skipped("verify_pets")
    project.build()
    assert clock.run("verify_pets").success
    tar = project.shard_files()[0]
    whole = tar.read_bytes()
    tar.write_bytes(whole[:600] + bytes([whole[600] ^ 1]) + whole[601:])
    assert "is current" in clock.skipped()
    failure = clock.run("verify_pets").failure_data_for_node("pets__verify")
    assert tar.parent.name in failure.user_failure_data.description
    assert clock.run().success
    assert tar.read_bytes() == whole

    clock.add_run("verify_pets", Status.STARTED)
    assert "has not ended" in clock.skipped("verify_pets")
    assert "is current" in clock.skipped()


def test_no_tick_piles_up_behind_a_run_that_lives(project, instance, clock):
    set_family(project, {"keys": "pets"})
    for job, status in [("refresh_pets", Status.STARTING), ("build_keys", Status.STARTED)]:
        run = clock.add_run(job, status)
        assert f"The run {run.run_id[:8]}" in clock.skipped()
        instance.report_run_canceled(run)
    assert clock.tick().run_requests


def test_a_killed_run_blocks_no_tick_for_ever(project, instance, clock, monkeypatch):
    set_family(project)
    script = (
        "from shardyard_store.io.processes import this_process as p;print(p(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    reused = clock.add_run("refresh_pets", Status.STARTED)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        name = process.stdout.readline().strip()
        here = clock.add_run("refresh_pets", Status.STARTED, **{runs.PROCESS_TAG: name})
        assert "has not ended" in clock.skipped()
        process.kill()
    unclaimed = clock.add_run("refresh_pets", Status.STARTING)
    instance.add_run_tags(reused.run_id, {runs.PROCESS_TAG: "another-host.1"})
    assert "has not ended" in clock.skipped()
    assert instance.get_run_by_id(here.run_id).is_failure

    monkeypatch.setattr(runs, "_HEARTBEAT_TIMEOUT_SECONDS", -1)
    assert clock.tick().run_requests
    assert all(instance.get_run_by_id(each.run_id).is_failure for each in (reused, unclaimed))


def test_a_long_run_gives_signs_of_life(project, instance, clock, monkeypatch):
    set_family(project)
    run = clock.add_run("build_pets", Status.STARTED)
    monkeypatch.setattr(runs, "_HEARTBEAT_SECONDS", 0.05)

    def heard():
        return instance.get_run_record_by_id(run.run_id).update_timestamp

    with runs.claimed(instance, run.run_id, "pets"):
        first = heard()
        wait_for(lambda: heard() > first)
    monkeypatch.setattr(runs, "_HEARTBEAT_TIMEOUT_SECONDS", -1)
    assert "has not ended" in clock.skipped()  # silent, but its process is this one
    assert not runs._runs_here_since(this_process(), psutil.Process().create_time() - 5)


def test_a_slow_plan_outlives_its_tick_and_starts_a_run_only_if_it_finds_work(
    project, instance, monkeypatch
):
    """The recipe's listing waits while a file exists. Each tick loads the definitions afresh."""
    (project.root / "slow.py").write_text(SLOW_RECIPE)
    write_classes(project.data / "train", each=2)
    project.write_catalog(pets=PETS | {"recipe": "slow:Slow", "schedule": "@daily"})
    project.build()
    monkeypatch.setenv("DAGSTER_GRPC_TIMEOUT_SECONDS", "1")
    clock, gate = Clock(project, instance), project.root / "wait"

    def sensor(name):
        found = load_definitions(project.catalog).get_repository_def()
        context = dg.build_sensor_context(instance=instance, repository_def=found)
        return found.get_sensor_def(name).evaluate_tick(context)

    def decided():
        result = sensor("finish_refresh_pets")
        return None if "in progress" in (result.skip_message or "") else result

    assert "No tick is waiting" in decided().skip_message
    gate.touch()
    for _ in range(2):
        assert "Planning is in progress" in clock.skipped()
    assert not decided()
    gate.unlink()
    assert "is current" in wait_for(decided).skip_message
    assert "No tick is waiting" in decided().skip_message

    write_image(project.data / "train/cat/new.jpg")
    gate.touch()
    assert "Planning is in progress" in clock.skipped()
    gate.unlink()
    [request] = wait_for(decided).run_requests
    assert request.run_key == "refresh_pets@2027-01-01T00:02:00+00:00"
    assert "must be built" in request.tags["shardyard/reason"]

    gate.touch()
    before = set(psutil.Process().children())
    assert "Planning is in progress" in sensor("discover_pets").skip_message
    [planner] = set(psutil.Process().children()) - before
    planner.kill()
    wait_for(lambda: "Planning was killed" in sensor("discover_pets").skip_message)
    gate.unlink()
