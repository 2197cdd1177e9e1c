"""Lists of shards that are stored beside their manifest. The limit for inline ones is lowered."""

import hashlib
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_store.io.local import LocalFolder
from shardyard_store.releases import shard_list, store
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import open_release
from shardyard_store.releases.shard_list import ShardList
from shardyard_store.releases.shards import Shard
from tests.helpers import Project, write_image


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).with_pets(params={"max_count": 3})


@pytest.fixture
def listed(project, monkeypatch):
    monkeypatch.setattr(store, "MAX_INLINE_SHARDS", 2)
    project.build()
    return project


def manifest_path(project):
    return project.store / f"datasets/pets/releases/{project.release().manifest.version}.json"


def list_files(root):
    return sorted(root.glob("datasets/pets/lists/*"), key=lambda path: path.suffix)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(counts=st.lists(st.integers(0, 5), min_size=1, max_size=12), data=st.data())
def test_a_stored_list_behaves_as_a_list(tmp_path_factory, counts, data):
    shards = [
        Shard(id="é" * n, fingerprint="", checksum="", samples=count, rejected=n, files={})
        for n, count in enumerate(counts)
    ]
    written = ShardList.write(shards, LocalFolder(tmp_path_factory.mktemp("list")), "x")
    at = data.draw(st.integers(-len(shards), len(shards) - 1) | st.slices(len(shards)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_list, "_SHARDS_PER_READ", 5)
        assert (list(written), written[at]) == (shards, shards[at])
    assert list(written.starts.own) == [sum(counts[:n]) for n in range(len(counts) + 1)]
    assert pickle.loads(pickle.dumps(written)) == shards != written[1:]
    with pytest.raises(IndexError):
        written[len(shards)]


def test_the_version_and_the_shards_do_not_depend_on_how_they_are_stored(listed, tmp_path):
    inline = Project(tmp_path / "inline").with_pets(params={"max_count": 3})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "MAX_INLINE_SHARDS", 1024)
        inline.build()
    short, long = (json.loads(manifest_path(each).read_text()) for each in (listed, inline))
    assert (short["format"], long["format"], short["version"]) == (2, 1, long["version"])
    _, lines = list_files(listed.store)
    assert lines.stem == hashlib.sha256(lines.read_bytes()).hexdigest()
    shards = list(map(json.loads, lines.read_text().splitlines()))
    assert shards == long["splits"]["train"]["shards"]
    split = listed.release().split("train")
    size = sum(file["size"] for shard in shards for file in shard["files"].values())
    assert (len(split.shards), split.samples, split.size) == (len(shards), 20, size)
    assert len(listed.samples()) == 20


def test_a_long_list_of_format_1_stays_in_its_manifest(project, monkeypatch):
    project.build()
    before = (path := manifest_path(project)).read_bytes()
    monkeypatch.setattr(store, "MAX_INLINE_SHARDS", 2)
    assert not project.stale()
    project.build()
    assert path.read_bytes() == before
    project.data.rename(project.root / "moved")
    project.set_pets(source="moved/{split}", params={"max_count": 3})
    project.build()
    rewritten = json.loads(path.read_text())
    assert (rewritten["format"], list_files(project.store)) == (1, [])
    assert "moved" in rewritten["splits"]["train"]["source"]


def test_an_unchanged_release_is_not_written_again(listed):
    files = [manifest_path(listed), *list_files(listed.store)]
    before = [path.stat().st_ino for path in files]
    listed.build()
    assert [path.stat().st_ino for path in files] == before


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damage_is_named_and_a_build_repairs_it(listed, number, harm):
    path = list_files(listed.store)[number]
    data = path.read_bytes()
    path.write_bytes(data[:-9] if harm == "cut" else data.replace(b"samples", b"sAmples", 1))
    if harm == "remove":
        path.unlink()
    result = listed.run("verify", "pets")
    assert result.status
    assert path.name in "".join(result.err.split())
    assert "must be written again" in listed.run("plan").out
    shards = {each: each.stat().st_ino for each in listed.store.rglob("data.tar")}
    assert listed.run("gc", "--grace", "0").status
    listed.build()
    assert path.read_bytes() == data
    assert shards == {each: each.stat().st_ino for each in listed.store.rglob("data.tar")}
    assert listed.run("verify", "pets").status == 0


def test_a_changed_total_is_noticed_without_reading_the_list(listed):
    path = manifest_path(listed)
    path.write_text(path.read_text().replace('"samples": 20', '"samples": 21'))
    with pytest.raises(DamagedError, match="checksum does not match"):
        listed.release()


def test_gc_keeps_the_lists_of_kept_releases_and_copy_sends_them(listed, tmp_path):
    old = list_files(listed.store)
    write_image(listed.data / "train/cat/new.jpg", seed=99)
    listed.build()
    new = [path.name for path in list_files(listed.store) if path not in old]
    assert listed.run("gc", "--keep", "2", "--grace", "0").status == 0
    assert len(list_files(listed.store)) == 4
    assert listed.run("gc", "--keep", "1", "--grace", "0").status == 0
    assert [path.name for path in list_files(listed.store)] == new
    assert listed.run("verify", "pets").status == 0
    for _ in range(2):  # the second copy repairs the first
        assert listed.run("copy", "pets", tmp_path / "copy").status == 0
        assert open_release("pets", tmp_path / "copy").manifest == listed.release().manifest
        list_files(tmp_path / "copy")[1].unlink()
