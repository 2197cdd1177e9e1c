"""A shard is deleted or damaged: `plan` sees the first, `verify` the second, `build` repairs."""

import shutil
from unittest import mock

import pytest

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.progress import Progress
from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_file
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases.tar_location import download_name
from tests import grids
from tests.assets.counting import tar_bytes
from tests.assets.releases.history import (
    ahead,
    contents,
    done,
    flip,
    own_file,
    refused,
    set_web,
    with_releases,
)


def problems(project, name="web"):
    result = project.run("verify", name, "--json")
    assert result.status == 1
    found = {each["file"]: each["cause"] for each in result.json[name]["problems"]}
    assert all(file in result.err for file in found)
    return found


def test_exactly_the_deleted_and_the_damaged_shard_are_repaired(project):
    version = project.with_pets().build()["version"]
    intact = contents(project.store / "datasets/pets/shards")
    report = done(project, "verify", "pets")["datasets"]["pets"]
    sizes = [path.stat().st_size for path in project.store.glob("datasets/pets/shards/*/*")]
    assert (report["files"], report["bytes"]) == (len(sizes), sum(sizes))

    first, second, *_ = project.shard_files()
    ids = [path.parent.name.partition(".")[0] for path in (first, second)]
    first.unlink()
    flip(second)
    assert list(project.stale()) == ids[:1]
    assert problems(project, "pets") == {
        str(first): "it is missing",
        str(second): "its checksum does not match",
    }
    assert second.exists()
    assert list(project.stale()) == ids
    assert "found damage in 2" in project.run("status").out
    repair = project.build()
    assert (repair["built"], repair["version"]) == (2, version)
    assert contents(project.store / "datasets/pets/shards") == intact
    assert project.build()["built"] == 0


def test_a_file_restored_from_a_backup_is_not_rebuilt(project):
    [version] = with_releases(project, 1)
    flip(own_file(project, version))
    problems(project)
    flip(own_file(project, version))
    done(project, "verify", "web")
    assert project.stale() == {}


def test_a_changed_tar_is_an_error_and_is_left_as_it_is(project):
    with_releases(project, 1)
    flip(project.data / "001.tar")
    (project.data / "002.tar").unlink()
    before = contents(project.root)
    assert problems(project) == {
        str(project.data / "001.tar"): "its checksum does not match",
        str(project.data / "002.tar"): "it is missing",
    }
    assert "Put them back as they were" in project.run("verify", "web").err
    assert contents(project.root) == before


def test_a_download_that_rotted_unseen_is_fetched_again(project, server):
    server.files |= {f"/{number}.tar": tar_bytes(number) for number in range(2)}
    version = set_web(project, server.url + "/{0..1}.tar").build()["version"]
    path = next(project.store.glob("downloads/files/*/*"))
    flip(path)
    # Rot leaves a file's times as they were, so that its remembered hash still counts.
    cache = SourceCache(project.release("web").dataset, Progress())
    cache.learn(file := SourceFile.at(path), path.name)
    assert cache.known(file)
    cache.save()
    assert ahead(project).state == "current"

    assert list(problems(project)) == [str(path)]
    assert str(path) in ahead(project).reason
    assert project.build()["version"] == version
    assert (hash_file(path), len(server.gets())) == (path.name, 3)
    assert ahead(project).state == "current"
    path.unlink()
    assert ahead(project).state == "stale"


def test_the_stores_copy_of_a_local_tar_is_repaired_from_it(project):
    with_releases(project, 1)
    copy = project.store / download_name(hash_file(project.data / "001.tar"))
    copy.parent.mkdir(parents=True)
    flip(shutil.copy(project.data / "001.tar", copy))
    assert list(problems(project)) == [str(copy)]
    assert ahead(project).needs_build
    project.build()
    assert copy.read_bytes() == (project.data / "001.tar").read_bytes() == tar_bytes(1)


def test_arrays_and_rejects_are_verified_and_repaired(project):
    grids.write(grids.ocean(8), project.data / "ocean.zarr")
    project.write_catalog(ocean=grids.grid_entry() | {"engine": {"kind": "inline"}})
    version = project.build()["version"]
    array = max(project.store.glob("datasets/ocean/arrays/*"), key=lambda p: p.stat().st_size)
    rejects = project.store / f"datasets/ocean/rejects/{version}.json"
    for path in (array, rejects):
        intact = path.read_bytes()
        path.write_bytes(intact[:20] + bytes(len(intact) - 20))
        assert list(problems(project, "ocean")) == [str(path)]
        assert ahead(project).state == "stale"
        assert project.build()["built"] == 0
        assert (path.read_bytes(), ahead(project).state) == (intact, "current")


@pytest.mark.parametrize("method", ["write", "chunks"])
def test_without_the_right_to_write_or_read_it_reports_and_marks_nothing(project, method):
    [version] = with_releases(project, 1)
    flip(path := own_file(project, version))
    with mock.patch.object(LocalFolder, method, side_effect=StoreError("Permission denied.")):
        message = refused(project, "verify", "web", status=1)
    assert str(path) in message
    assert ("With write access" if method == "write" else "once every file can be read") in message
