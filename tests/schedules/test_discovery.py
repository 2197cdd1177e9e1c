"""The sensor, evaluated in this process on a real instance, and the conditions that follow it."""

import shutil
from contextlib import closing

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest

from shardyard.definitions import load_definitions
from shardyard_assets.orchestration.internals import passed_partitions
from tests.assets.counting import set_words, tar_bytes
from tests.assets.inputs.downloads.server import Server
from tests.helpers import write_classes, write_image
from tests.schedules.family import PETS, set_family

SHARDS, RELEASE = (dg.AssetKey(["pets", name]) for name in ("shards", "release"))


@pytest.fixture
def tick(project, instance, plans_here):
    def run(name="pets"):
        found = load_definitions(project.catalog).get_repository_def()
        context = dg.build_sensor_context(instance=instance, repository_def=found)
        return found.get_sensor_def(f"discover_{name}").evaluate_tick(context).skip_message

    return run


def keys(instance):
    return set(instance.get_dynamic_partitions("pets_shards"))


def unsynced(project, instance):
    """The partitions that Dagster does not call fresh, and "release" if that is not either."""
    graph = load_definitions(project.catalog).resolve_asset_graph()
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    states = {key: resolver.get_status(SHARDS, key) for key in keys(instance)}
    states["release"] = resolver.get_status(RELEASE)
    return {key for key, state in states.items() if state.name != "FRESH"}


def build(project, *names):
    return project.run("build", "--json", "--engine", "inline", *names).status


def test_partitions_follow_the_source_and_the_catalog(project, instance, tick):
    project.set_pets()
    assert "does not exist" in tick()
    assert keys(instance) == {"pending"}

    write_classes(project.data / "train")
    many = set(project.stale())
    assert f"{len(many)} of {len(many)} shards must be built" in tick()
    assert keys(instance) == many

    project.set_pets(params={"max_count": 100})
    [one] = project.stale()
    tick()
    assert keys(instance) == {one}

    shutil.rmtree(project.data)
    tick()
    assert keys(instance) == {one}
    assert not project.store.exists()


def test_what_is_unsynced_is_what_the_plan_calls_stale(project, instance, tick):
    def check(*, is_stale):
        tick()
        assert unsynced(project, instance) == ({*project.stale(), "release"} if is_stale else set())
        events = instance.event_log_storage.get_maximum_record_id()
        tick()
        assert instance.event_log_storage.get_maximum_record_id() == events

    project.with_pets(each=4).build()  # without Dagster
    check(is_stale=False)
    image = project.data / "train/dog/002.jpg"
    original = image.read_bytes()
    write_image(image, seed=1)
    check(is_stale=True)
    image.write_bytes(original)
    check(is_stale=False)

    project.set_pets(revision=2)
    check(is_stale=True)
    project.build()
    check(is_stale=False)

    for _ in range(2):  # the same change again is a change
        project.shard_files()[0].unlink()
        check(is_stale=True)
        assert build(project) == 0
        assert unsynced(project, instance) == set()

    image.write_bytes(original[:700])
    assert build(project) == 1
    assert "dog/002.jpg" in tick()
    assert "release" in unsynced(project, instance)


def test_a_web_server_is_asked_about_its_files_only_with_auto(project, tick):
    with closing(Server()) as server:
        server.files = {f"/{n}.tar": tar_bytes(n) for n in range(2)}
        source = f"{server.url}/{{0..1}}.tar"
        set_words(project, source).build()
        server.files["/1.tar"] = tar_bytes(1, words=5)
        server.requests.clear()
        assert "is current" in tick("words")
        assert not server.requests
        set_words(project, source, auto=True)
        assert "1 of 2 shards" in tick("words")


def test_damage_that_a_command_finds_in_a_views_base_fails_the_bases_partition(project, instance):
    write_classes(project.data / "train", each=3)
    project.write_catalog(pets=PETS, all={"recipe": "view", "from": "pets"})
    assert build(project) == 0
    check, tar = dg.AssetCheckKey(SHARDS, "reads_back"), project.shard_files()[0]
    damaged, whole = project.release().split("train").shards[0].id, tar.read_bytes()
    for name in ("all", "pets"):
        tar.write_bytes(whole[::-1])
        assert project.run("verify", name).status == 1
        assert passed_partitions(instance, check) == keys(instance) - {damaged}
        tar.write_bytes(whole)
        assert project.run("verify", "pets").status == 0
        assert passed_partitions(instance, check) == keys(instance)


@pytest.mark.filterwarnings("ignore::dagster.BetaWarning")
def test_auto_requests_each_change_once_and_children_after_their_parents(project, instance, tick):
    write_classes(project.data / "train", each=2)
    set_family(project, {"keys": "pets"}, auto=True)
    text = project.catalog.read_text()
    project.catalog.write_text(text.replace("from: pets", "from: pets\n    auto: true"))
    cursor = None

    def requested():
        nonlocal cursor
        tick(), tick("keys")
        definitions = load_definitions(project.catalog)
        result = dg.evaluate_automation_conditions(definitions, instance, cursor=cursor)
        cursor = result.cursor
        releases = {name: dg.AssetKey([name, "release"]) for name in ("pets", "keys")}
        return [name for name, key in releases.items() if result.get_num_requested(key)]

    for seed in range(2):
        write_image(project.data / "train/cat/000.jpg", seed=seed)
        for name in ("pets", "keys"):
            assert requested() == [name]
            assert build(project, name) == 0
        assert requested() == []

    (project.data / "train/cat/000.jpg").write_bytes(b"no image")
    assert requested() == ["pets"]
    assert build(project, "pets") == 1
    assert requested() == []
    write_image(project.data / "train/cat/000.jpg", seed=5)
    assert requested() == ["pets"]
