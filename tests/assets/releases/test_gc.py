"""`gc` frees what nothing needs, and nothing else, whatever runs beside it."""

import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from shardyard_assets.building.build import build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_assets.releases.gc import collect
from shardyard_assets.releases.retention import Policy
from shardyard_assets.releases.verify import verify_release
from shardyard_loaders import Samples, Windows
from shardyard_store import ShardyardError
from shardyard_store.io.local import LocalFolder
from shardyard_store.io.processes import this_process
from shardyard_store.releases import leases
from shardyard_store.releases.leases import Lease, gc_lease, this_machine
from shardyard_store.releases.store import Store
from tests import grids
from tests.assets.counting import set_words, tar_bytes
from tests.assets.releases.history import (
    DAY,
    age,
    ahead,
    change,
    collect_all,
    contents,
    done,
    edit,
    latest,
    refused,
    set_web,
    start,
    with_releases,
)
from tests.helpers import Project, wait_for, write_classes, write_image

EVERYTHING = Policy(keep=0, grace=0)


def data_files(store):
    """All but the history and the notes that hold times or paths."""
    parts = {"shards", "records", "releases", "rejects", "arrays", "summaries"}
    return {name for name in contents(store) if parts & set(name.split("/"))}


def fresh_files(project, tmp_path):
    """What a first build of the same catalog makes."""
    aside = project.store.rename(tmp_path / "aside")
    project.build()
    names = data_files(project.store)
    shutil.rmtree(project.store)
    aside.rename(project.store)
    return names


def test_what_is_kept(project, tmp_path):
    versions = with_releases(project, 6)
    done(project, "tag", f"web@{versions[0]}", "v0")
    before = contents(project.store)
    dry = done(project, "gc", "--keep", 2, "--grace", 0, "--dry-run")
    assert done(project, "gc", "--keep", 0)["freed"] == {}
    assert contents(project.store) == before

    sizes = {path: path.stat().st_size for path in project.store.rglob("*") if path.is_file()}
    real = done(project, "gc", "--keep", 2, "--grace", 0)
    assert real == dry | {"dry_run": False}
    assert real["datasets"]["web"]["removed"] == sorted(versions[1:4])
    gone = [size for path, size in sizes.items() if not path.exists()]
    assert sum(each["bytes"] for each in real["freed"].values()) == sum(gone)
    for version in (versions[0], *versions[4:]):
        done(project, "verify", f"web@{version}")
    done(project, "tag", "web", "v0", "--remove")
    collect_all(project)
    assert data_files(project.store) == fresh_files(project, tmp_path)
    assert project.build()["built"] == 0


def test_grace_counts_from_when_a_release_was_superseded(project):
    first, second = with_releases(project, 2)
    age(project.store, 30 * DAY)
    change(project, 2)
    age(project.store, DAY)
    with mock.patch("time.time", lambda real=time.time: real() + 100 * DAY):  # a wrong clock
        assert done(project, "gc", "--keep", 0)["datasets"]["web"]["removed"] == [first]
    done(project, "verify", f"web@{second}")
    assert done(project, "gc", "--keep", 0, "--grace", "23h")["datasets"]["web"]["removed"] == [
        second
    ]


def test_unpublished_shards_are_kept(project):
    with_releases(project, 2)
    edit(project, 0)  # whose shard is old, and in no kept release
    (project.data / "003.tar").write_bytes(tar_bytes(3))
    assert sum(project.build("--task", f"{task}/2")["built"] for task in range(2)) == 1
    collect_all(project)
    (project.data / "twin.tar").write_bytes(tar_bytes(3))
    assert project.try_build().json["web"]["built"] == 1
    collect_all(project)
    away = project.data.rename(project.root / "away")
    assert project.try_build().status == 1
    collect_all(project)
    away.rename(project.data)
    assert project.stale() == {}


def test_nothing_goes_if_a_kept_manifest_or_the_history_cannot_be_read(project):
    with_releases(project, 3)
    shutil.copytree(project.store / "datasets/web", other := project.store / "datasets/zoo")
    manifest = other / f"releases/{latest(project)}.json"
    intact = manifest.read_bytes()
    everything = ("gc", "--keep", 0, "--grace", 0)
    manifest.write_bytes(intact[:-50])
    assert f"{manifest} is damaged" in refused(project, *everything, status=1)
    manifest.unlink()
    assert "removed nothing" in refused(project, *everything, status=1)
    manifest.write_bytes(intact)
    (other / "pointers/recent.json").unlink()
    (other / "pointers/00000002.json").unlink()
    assert "00000002.json is damaged: it is gone" in refused(project, *everything, status=1)


def test_files_of_others_stay_and_so_do_live_drafts(project):
    with_releases(project, 2)
    parts = ["shards", "records", "releases", "arrays", "unpacked/mine", "summaries", "pointers"]
    folders = [f"datasets/web/{part}" for part in parts]
    folders += ["", "datasets", "downloads/files/ab", "downloads/partial", "scratch/mine", "leases"]
    staying = [project.store / folder / "notes.json" for folder in folders]
    staying.append(project.store / f"scratch/elsewhere-1.7.{'a' * 12}/file")
    going = [project.store / f"scratch/elsewhere-1.8.{'a' * 12}/file"]
    going.append(project.store / f"scratch/{this_process().partition('.')[0]}.{2**30}.{'a' * 12}/f")
    for path in staying + going:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    age(going[0].parent, 2 * DAY)
    assert len(collect_all(project)["datasets"]["web"]["removed"]) == 1
    assert all(path.exists() for path in staying)
    assert not any(path.parent.exists() for path in going)


def test_downloads_that_a_source_or_a_kept_release_needs_stay(project, server):
    def downloads():
        return {path.read_bytes() for path in project.store.glob("downloads/files/*/*")}

    old, new, other = tar_bytes(0), tar_bytes(0, words=9), tar_bytes(1)
    server.files |= {"/0.tar": old, "/1.tar": other}
    set_web(project, server.url + "/0.tar").build()
    done(project, "tag", "web", "v1")
    server.files["/0.tar"] = new
    project.build()
    set_words(project, server.url + "/1.tar")
    assert project.run("fetch").status == 0
    collect_all(project)
    assert downloads() == {old, new, other}
    done(project, "tag", "web", "v1", "--remove")
    collect_all(project)
    assert downloads() == {new, other}
    assert project.build("--offline")["samples"] == 2
    set_words(project, server.url + "/0.tar").build()
    collect_all(project)
    assert downloads() == {new}


def test_superseded_unpacked_folders_go(project):
    write_classes(pictures := project.root / "pictures", each=2)
    project.write_catalog(pets={"recipe": "images", "source": "pets.zip"})
    for name in ("one", "two"):
        write_image(pictures / f"cat/{name}.jpg")
        shutil.make_archive(project.root / "pets", "zip", pictures)
        project.build()
    unpacked = project.store / "datasets/pets/unpacked"
    assert len(list(unpacked.rglob("one.jpg"))) == 2
    collect_all(project)
    assert (len(list(unpacked.rglob("one.jpg"))), len(list(unpacked.iterdir()))) == (1, 3)
    assert ahead(project).state == "current"


def test_old_arrays_and_summaries_go_and_an_open_dataset_is_told(project, tmp_path):
    entry = grids.grid_entry(max_count=4) | {"engine": {"kind": "inline"}}
    project.write_catalog(ocean=entry)
    for seed in range(2):
        shutil.rmtree(project.data, ignore_errors=True)
        grids.write(grids.ocean(8, (4, 6 + seed), seed=seed), project.data / "ocean.zarr")
        project.build()
        if not seed:
            opened = Windows("ocean", steps=1, store=project.store)
    project.build()  # which reads only the merged summary
    assert {"arrays", "summaries"} <= collect_all(project)["freed"].keys()
    assert data_files(project.store) == fresh_files(project, tmp_path)
    with pytest.raises(ShardyardError, match=r"collected|removed"):
        opened[0]


def test_a_loader_is_told_that_its_release_was_collected(project):
    [first] = with_releases(project, 1)
    opened = Samples("web", store=project.store)
    change(project, 1)
    collect_all(project)
    with pytest.raises(ShardyardError, match="collected"):
        opened[0]
    with pytest.raises(ShardyardError, match=f"web@{first} is gone .* collected by `shardyard gc`"):
        Samples(f"web@{first[:6]}", store=project.store)


def test_stopped_after_any_file_it_leaves_only_whole_releases(project, tmp_path):
    with_releases(project, 3)
    wanted = fresh_files(project, tmp_path)
    remove = LocalFolder.remove

    def one_file_only(folder, names):
        for name in names:
            remove(folder, [name])
            if not name.startswith("leases/"):
                raise KeyboardInterrupt

    for stops in itertools.count():  # noqa: B007
        try:
            with mock.patch.object(LocalFolder, "remove", one_file_only):
                collect(Store(project.store), EVERYTHING)
            break
        except KeyboardInterrupt:
            for version in Store(project.store).dataset("web").versions():
                assert verify_release(project.release(f"web@{version}"), Progress()).ok
    assert stops == 12
    assert data_files(project.store) == wanted


def test_a_running_build_keeps_the_old_shards_that_it_reuses(project):
    first, _ = with_releases(project, 2)
    edit(project, 0)
    with start(project) as build:
        assert not build.plan.stale
        assert collect_all(project)["busy"] == {"web": [this_process()]}
        list(build.shards())
        assert build.release(build.check()).version == first
    assert collect_all(project)["busy"] == {}
    done(project, "verify", "web")


def test_a_build_that_outslept_its_lease_publishes_no_holes(project):
    _, second = with_releases(project, 2)
    edit(project, 0)
    with start(project) as build:
        list(build.shards())
        candidate = build.check()
        age(project.store / "leases", 3600)
        assert "leases" in collect_all(project)["freed"]
        with (
            mock.patch("time.time", lambda real=time.time: real() + 3600),
            pytest.raises(ShardyardError, match="lease against `gc` ran out"),
        ):
            build.release(candidate)
    assert latest(project) == second


def test_a_writer_waits_for_a_live_gc_only(tmp_path):
    folder, entered = LocalFolder(tmp_path), threading.Event()

    def write():
        with Lease(folder, "web"):
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        with gc_lease(folder, "web") as lease, Lease(folder, "other"):
            waiting = pool.submit(write)
            wait_for(lambda: list(tmp_path.glob("leases/use.web.*")))
            assert not lease.users
            assert not entered.wait(0.2)
        waiting.result(60)
    (tmp_path / f"leases/gc.web.elsewhere-1.7.{'a' * 12}").touch()
    age(tmp_path, 121)
    ended = f"{this_process().partition('.')[0]}.{2**30}.{this_machine()}"
    (tmp_path / f"leases/gc.web.{ended}{'a' * 12}").touch()
    write()


def test_a_lease_is_renewed_and_a_gc_that_stood_still_stops(tmp_path, monkeypatch):
    monkeypatch.setitem(leases.LIFETIMES, "use", 0.5)
    with Lease(LocalFolder(tmp_path), "web"):
        [path] = (tmp_path / "leases").iterdir()
        os.utime(path, (0, 0))
        wait_for(lambda: path.stat().st_mtime)
    assert not path.exists()
    with gc_lease(LocalFolder(tmp_path), "web") as lease:
        lease.require_held()
        monkeypatch.setattr("time.time", lambda real=time.time: real() + 100)
        with pytest.raises(ShardyardError, match="stood still"):
            lease.require_held()


@pytest.mark.parametrize(("in_s3", "edits"), [(False, (1, 0, 2, 1, 0, 1, 2, 0)), (True, (1, 0))])
def test_two_builds_at_once_with_gc_running(request, tmp_path, in_s3, edits):
    project = Project(tmp_path, store=request.getfixturevalue("bucket").url if in_s3 else None)
    with_releases(project, 1)
    [dataset] = load_catalog(project.catalog).select()
    stop, removed = threading.Event(), []

    def keep_collecting():
        while not stop.is_set():
            removed.extend(collect(Store(project.store), EVERYTHING).removed.get("web", ()))

    with ThreadPoolExecutor(3) as pool:
        collecting = pool.submit(keep_collecting)
        try:
            for number in edits:  # each time, to shards that may be going
                edit(project, number)
                builds = [pool.submit(build_dataset, dataset, Progress()) for _ in range(2)]
                assert [(b.result().errors, b.result().published) for b in builds] == [
                    ((), True)
                ] * 2
                assert verify_release(project.release("web"), Progress()).ok
            wait_for(lambda: removed or collecting.done())
        finally:
            stop.set()
        collecting.result()
