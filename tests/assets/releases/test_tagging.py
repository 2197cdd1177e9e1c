"""`tag` and `rollback`, and what builds and schedules make of them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardyard_assets.progress import Progress
from shardyard_assets.releases.tagging import rolling_back, tag_release
from shardyard_store.errors import UsageError
from tests.assets.building.test_derived import PETS, RECIPE, keys
from tests.assets.counting import tar_bytes
from tests.assets.releases.history import (
    ahead,
    change,
    collect_all,
    done,
    edit,
    flip,
    latest,
    own_file,
    refused,
    set_web,
    start,
    with_releases,
)
from tests.helpers import write_image


def test_a_tag_pins_a_release_until_it_is_removed(project):
    first, second = with_releases(project, 2)
    moves = [done(project, "tag", f"web@{first[:7]}", "v1.0")["datasets"]["web"] for _ in range(2)]
    assert [(move["version"], move["changed"]) for move in moves] == [(first, True), (first, False)]
    assert (latest(project, "web@v1.0"), latest(project)) == (first, second)
    assert f"taken by web@{first}" in refused(project, "tag", "web", "v1.0", status=2)
    assert "is on" in refused(project, "tag", f"web@{second}", "v1.0", "--remove", status=2)
    for _ in range(2):
        done(project, "tag", "web", "v1.0", "--remove")
    done(project, "tag", "web", "v1.0")
    assert latest(project, "web@v1.0") == second


def test_wrong_calls_change_nothing(project):
    [version] = with_releases(project, 1)
    releases = project.store / "datasets/web/releases"
    shutil.copy(releases / f"{version}.json", releases / f"{version[:4]}00000000.json")
    calls = {
        ("tag", "web", "2024"): "looks like a version",
        ("tag", "web", version): "looks like a version",
        ("tag", "web", "a/b"): "is no tag",
        ("tag", "web", ""): "is no tag",
        ("tag", "web", "Latest"): "too much like",
        ("tag", "web", "latest", "--remove"): "cannot be removed",
        ("tag", "web", "v9", "--remove"): "has no tag 'v9'",
        ("tag", "wed", "v1"): "Did you mean 'web'",
        ("tag", "web@v0", "v1"): "no version or tag 'v0'",
        ("tag", f"web@{version[:4]}", "v1"): "ambiguous",
        ("verify", f"web@{version[:4]}"): "ambiguous",
        ("diff", "web", "web@nope"): "no version or tag",
        ("rollback", "web"): "no earlier release",
        ("gc", "--grace", "7"): "a number with a unit",
    }
    for call, message in calls.items():
        assert message in refused(project, *call, status=2)


@pytest.mark.parametrize("file", ["pointers/recent.json", "releases/{}.json"])
def test_a_damaged_pointer_or_manifest_is_named_and_nothing_changes(project, file):
    first, second = with_releases(project, 2)
    path = project.store / "datasets/web" / file.format(second)
    path.write_text(path.read_text().replace(second, first))
    for call in (["verify", "web"], ["diff", "web", "web"], ["tag", "web", "v1"], ["gc"]):
        assert f"{path} is damaged" in refused(project, *call, status=1)
    if "releases" in file:  # which is a good reason to leave that release
        assert done(project, "rollback", "web")["datasets"]["web"]["version"] == first


def test_rollbacks_walk_back_and_builds_do_not_undo_them(project):
    first, second, third = with_releases(project, 3)
    done(project, "rollback", "web")
    result = project.try_build()
    assert (result.status, result.json["web"]["published"], latest(project)) == (0, False, second)
    assert f"shardyard tag web@{third} latest" in result.err
    assert (ahead(project).state, ahead(project).needs_build) == ("rolled_back", False)
    done(project, "rollback", "web")
    assert (change(project, 1), latest(project)) == (second, first)
    assert "no earlier release" in refused(project, "rollback", "web", status=2)

    assert change(project, 3) == latest(project) != first
    done(project, "rollback", "web")
    assert latest(project) == first
    done(project, "tag", f"web@{third}", "latest")
    assert change(project, 2) == latest(project) == third
    status = project.run("status", "--json").json["web"]
    assert second in status["rolled_back"]
    assert third not in status["rolled_back"]
    moves = [(move["action"], move["version"]) for move in status["history"]]
    assert moves[:2] == [("tag", third), ("rollback", first)]
    assert moves[-1] == ("publish", first)
    lines = project.run("status").out.splitlines()
    assert any(second in line and line.endswith("rolled back") for line in lines)


def test_a_damaged_or_collected_release_is_no_way_back(project):
    first, second, third, fourth = with_releases(project, 4)
    flip(own_file(project, third))
    assert "index.arrow: its checksum" in refused(project, "rollback", "web", status=1)
    assert "is damaged" in refused(project, "tag", f"web@{third}", "latest", status=1)
    done(project, "tag", f"web@{first}", "good")
    collect_all(project)
    assert "collected" in refused(project, "rollback", "web", status=1)
    for _ in range(2):
        done(project, "rollback", "web@good")
    status = project.run("status", "--json").json["web"]
    assert (status["version"], status["rolled_back"]) == (first, [fourth, third, second])


def test_a_rollback_that_was_killed_is_not_made_twice(project):
    first, second, third = with_releases(project, 3)
    stored = project.release("web").dataset
    with pytest.raises(KeyboardInterrupt), rolling_back(stored, None, Progress()):
        raise KeyboardInterrupt
    done(project, "tag", "web", "meanwhile")
    again = done(project, "rollback", "web")["datasets"]["web"]
    assert again == {"version": second, "previous": third, "changed": False}
    assert done(project, "rollback", "web")["datasets"]["web"]["version"] == first


def test_a_build_that_planned_before_a_rollback_leaves_latest(project):
    first, _ = with_releases(project, 2)
    edit(project, 2)
    with start(project) as build:
        list(build.shards())
        done(project, "rollback", "web")
        assert not build.release(build.check()).published
    assert (latest(project), ahead(project).state) == (first, "unpublished")


def test_one_of_several_racing_for_a_tag_gets_it(project):
    versions = with_releases(project, 3)
    stored = project.release("web").dataset
    with ThreadPoolExecutor(3) as pool:
        tries = [pool.submit(tag_release, stored, each, "v1", Progress()) for each in versions]
    [won] = [each.result() for each in tries if not isinstance(each.exception(), UsageError)]
    assert latest(project, "web@v1") == won.version


def test_a_derived_dataset_follows_a_rollback_and_its_pin_is_kept(project):
    (project.with_pets(each=3, splits=["train", "val"]).root / "copier.py").write_text(RECIPE)
    project.write_catalog(keys=keys(), pets=PETS)
    first = project.try_build().json
    write_image(project.data / "train/cat/new.jpg")
    second = project.try_build().json
    assert second["keys"]["version"] != first["keys"]["version"]
    done(project, "rollback", "pets")
    assert project.run("plan", "keys", "--json").json["keys"]["state"] == "changed"
    assert project.try_build().status == 0
    assert latest(project, "keys") == first["keys"]["version"]

    done(project, "tag", f"pets@{second['pets']['version']}", "latest")
    project.write_catalog(keys=keys(f"pets@{first['pets']['version'][:8]}"), pets=PETS)
    kept = collect_all(project)["datasets"]["pets"]["kept"]
    assert kept[first["pets"]["version"]] == "pinned by a `from:`"
    project.write_catalog(keys=keys(typo=1), pets=PETS)
    assert "removed nothing" in refused(project, "gc", status=2)


def test_the_outlook_tells_whether_a_build_would_change_anything(project):
    with_releases(project, 0)

    def build_and_see(before, after):
        assert ahead(project).state == before
        project.try_build()
        assert ahead(project).state == after

    assert project.try_build("--task", "0/2").status == 0
    assert ahead(project).state == "stale"
    assert project.try_build("--task", "1/2").status == 0
    build_and_see("unpublished", "current")
    (project.data / "002.tar").unlink()
    build_and_see("changed", "current")
    set_web(project, params={"members": ["txt"], "classes": ["a"]})
    build_and_see("changed", "current")
    (project.data / "copy.tar").write_bytes(tar_bytes(1))
    build_and_see("stale", "failed")
    assert "keys_unique" in project.run("plan").out
    set_web(project, params={"members": ["txt"], "classes": ["a"]}, checks={"leakage": "off"})
    build_and_see("changed", "failed")
    (project.data / "copy.tar").unlink()
    build_and_see("changed", "current")
    (project.store / f"datasets/web/releases/{latest(project)}.json").unlink()
    build_and_see("stale", "current")
