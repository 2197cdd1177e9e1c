"""What could lose a release or publish a bad one, in the moments between two steps."""

import json
import time
from unittest import mock

import pytest

from shardyard_assets.building.build import Build
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_assets.releases import tagging as moves
from shardyard_store import ShardyardError
from shardyard_store.io.opening import open_folder
from shardyard_store.io.processes import this_process
from shardyard_store.releases.checked_files import CheckedFile
from tests import grids
from tests.assets.counting import tar_bytes, write_tars
from tests.assets.releases.history import (
    age,
    collect_all,
    done,
    edit,
    flip,
    latest,
    set_web,
    start,
    with_releases,
)
from tests.helpers import Project


def sleep_for_an_hour(monkeypatch):
    monkeypatch.setattr("time.time", lambda real=time.time: real() + 3600)


def test_a_build_on_another_machine_of_the_same_name_is_not_taken_for_dead(project):
    with_releases(project, 2)
    process = f"{this_process().partition('.')[0]}.{2**30}"
    (project.store / f"leases/use.web.{process}.{'a' * 20}").touch()
    assert collect_all(project)["busy"] == {"web": [process]}


@pytest.mark.parametrize("command", ["tag web@{} v1", "tag web@{} latest", "rollback web"])
def test_a_move_that_outslept_its_lease_points_at_nothing_collected(project, monkeypatch, command):
    first, second = with_releases(project, 2)
    require_usable = moves._require_usable

    def then_sleep(*given, **named):
        require_usable(*given, **named)
        age(project.store / "leases", 3600)
        assert collect_all(project)["datasets"]["web"]["removed"] == [first]
        sleep_for_an_hour(monkeypatch)

    monkeypatch.setattr(moves, "_require_usable", then_sleep)
    result = project.run(*command.format(first).split())
    assert (result.status, "collected" in result.err) == (1, True), result.err
    assert project.release("web").dataset.pointers.read().versions == {second}


def test_gc_repeats_no_removal_after_an_outage_that_outlasted_its_lease(
    bucket, tmp_path, monkeypatch
):
    project = Project(tmp_path, store=bucket.url)
    with_releases(project, 2)
    before, refused = bucket.names(), []

    def outage(seen):
        if seen.method == "DELETE" and "/releases/" in seen.path and not refused:
            refused.append(seen)
            monkeypatch.setattr("time.time", lambda real=time.time: real() + 100)
            return "503"
        return None

    bucket.proxy.fault = outage
    result = project.run("gc", "--keep", 0, "--grace", 0)
    assert (result.status, "stood still" in result.err) == (1, True), result.err
    assert bucket.names() == before


def test_a_shard_that_verify_faults_during_a_build_is_not_published_again(project):
    [first] = with_releases(project, 1)
    edit(project, 1)
    with start(project) as build:
        list(build.shards())
        flip(project.shard_files("web", name="index.arrow")[1])
        assert project.run("verify", "web").status == 1
        report = build.release(build.check())
    assert "`verify` found it damaged" in report.errors[0]
    assert latest(project) == first
    assert project.build()["built"] == 1
    done(project, "verify", "web")


def test_a_release_step_publishes_no_release_whose_arrays_have_gone(project):
    grids.write(grids.ocean(8), project.data / "ocean.zarr")
    project.write_catalog(ocean=grids.grid_entry() | {"engine": {"kind": "inline"}})
    project.build("--task", "0/1")
    for path in project.store.glob("datasets/ocean/arrays/*"):
        path.unlink()
    [dataset] = load_catalog(project.catalog).select()
    with Build(dataset, Progress(), may_fetch=False) as build:
        candidate = build.check()
        with pytest.raises(ShardyardError, match="is missing or damaged, so nothing was published"):
            build.release(candidate)
    project.build()
    done(project, "verify", "ocean")


def test_a_flipped_digit_in_a_record_is_not_published(project):
    [version] = with_releases(project, 1)
    record = next(project.store.glob("datasets/web/records/*/*"))
    record.write_text(record.read_text().replace('"samples": 2', '"samples": 3'))
    report = project.build()
    assert (report["version"], report["samples"], report["built"]) == (version, 6, 1)


@pytest.mark.parametrize(
    ("pattern", "change", "command"),
    [
        ("builds/last.json", {"fingerprints": {"train-0": "0"}}, ["gc"]),
        ("rejects/*", {"splits": {"other": []}}, ["verify", "web"]),
    ],
)
def test_nor_is_other_wrong_content_believed(project, pattern, change, command):
    with_releases(project, 1)
    [path] = project.store.glob(f"datasets/web/{pattern}")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    result = project.run(*command)
    assert (result.status, "checksum does not match" in result.err) == (1, True), result.err


def test_a_tar_that_changes_while_it_is_copied_does_not_go_under_its_old_hash(project, bucket):
    write_tars(project.data, 1)
    set_web(project).build()
    read = CheckedFile._read

    def then_change(file, target):
        read(file, target)
        if file.name == "000.tar":
            (project.data / "000.tar").write_bytes(tar_bytes(7))

    with mock.patch.object(CheckedFile, "_read", then_change):
        done(project, "copy", "web", bucket.url)
    [copy] = (name for name in bucket.names() if name.startswith("downloads/"))
    assert bucket.get(copy) == tar_bytes(0)


def test_a_folder_that_cannot_be_listed_is_not_an_empty_one(tmp_path, monkeypatch):
    from fsspec import AbstractFileSystem
    from fsspec.implementations.memory import MemoryFileSystem

    monkeypatch.setattr(MemoryFileSystem, "find", AbstractFileSystem.find)
    folder = open_folder(f"memory:/{tmp_path}")
    for name in ("a/b/c", "a/d"):
        folder.write(name, b"x")
    assert sorted(entry.name for entry in folder.walk("a")) == ["a/b/c", "a/d"]
    assert list(folder.walk("absent")) == []
    monkeypatch.setattr(MemoryFileSystem, "ls", mock.Mock(side_effect=PermissionError))
    with pytest.raises(ShardyardError, match="refuses"):
        list(folder.walk("a"))


def test_a_lost_token_file_is_no_absent_object(bucket, tmp_path, monkeypatch):
    bucket.put("a/b", b"x")
    monkeypatch.setattr("s3fs.S3FileSystem._lsdir", lambda *_, **__: (tmp_path / "token").open())
    with pytest.raises(ShardyardError, match=f"needs {tmp_path}/token, which does not exist"):
        list(open_folder(bucket.url).walk("a"))


def test_a_listing_that_comes_back_empty_is_no_smaller_release(project):
    for split in ("train", "val"):
        write_tars(project.data / split, 1)
    keys = {"splits": ["train", "val"], "checks": {"leakage": "off", "max_shrink": 1}}
    version = set_web(project, f"file://{project.data}/{{split}}/*.tar", **keys).build()["version"]
    (project.data / "val/000.tar").unlink()
    result = project.try_build()
    assert (result.status, "data/val" in result.err) == (1, True), result.err
    assert latest(project) == version
