import json
import shutil
from contextlib import closing

import pytest
import torch

from shardyard_loaders import Scenes
from tests.assets.inputs.downloads.server import Server
from tests.scenes import (
    Touches,
    assert_same_record,
    legacy_record,
    set_houses,
    small_scene,
    write_house_tars,
    write_legacy,
    write_shard,
)
from tests.servers.hub import running_hub
from tests.tar_samples import write_samples


def order_ids(project, split=None):
    return [item["order_id"] for item in Scenes("houses", split, store=project.store)]


def complaint(project, status=1):
    result = project.try_build()
    assert result.status == status, result.err
    return " ".join(result.err.split())


@pytest.mark.parametrize(
    "params",
    [
        {"n_pts": 100},
        {"k_verts": 12},
        {"use_depth": False},
        {"voxel_size_m": 0.5},
        {"cache_version": "V11"},
        {"footprint_plane": "xy"},
    ],
    ids=str,
)
def test_every_parameter_makes_new_shards(project, params):
    write_house_tars(project.data, [1])
    set_houses(project)
    first = project.build()
    set_houses(project, params)
    second = project.build()
    assert (second["built"], second["version"] == first["version"]) == (1, False)


def test_a_version_may_be_spelled_otherwise(project):
    write_house_tars(project.data, [1])
    set_houses(project, {"cache_version": "sem_v11"})
    project.build()
    set_houses(project, {"cache_version": 11})
    assert not project.stale()
    set_houses(project, {"cache_version": 9})
    assert "cache_version must be sem_v7, sem_v10 or sem_v11" in complaint(project, 2)


def test_one_more_tar_builds_one_shard_and_doubles_nothing(project):
    write_house_tars(project.data, [2, 1])
    set_houses(project)
    project.build()
    write_house_tars(project.data, [2, 1, 1])
    assert project.build()["built"] == 1
    assert order_ids(project) == [small_scene(seed).order_id for seed in range(4)]


def test_a_shard_that_was_cut_short_is_built_again(project):
    write_house_tars(project.data, [1, 1])
    set_houses(project)
    version = project.build()["version"]
    path = project.shard_files("houses", name="records.arrow")[1]
    path.write_bytes(path.read_bytes()[:1000])
    report = project.build("--engine", "local", "--workers", "1")
    assert (report["built"], report["version"], len(order_ids(project))) == (1, version, 2)


def test_bad_scenes_are_listed_and_total_failure_publishes_nothing(project):
    bad = small_scene(0).members | {"colmap.zip": b"no"}
    write_samples(project.data / "a.tar", {"order_bad": bad})
    set_houses(project, checks={"max_rejected": 1})
    assert "Every sample of the split 'train' is rejected" in complaint(project)
    write_house_tars(project.data, [1])
    assert project.build()["rejected"] == 1
    assert project.rejects("houses")["a.tar"].startswith("'order_bad': colmap.zip cannot be read")


def test_overflow_and_missing_tars_are_reported(project):
    write_house_tars(project.data, [1, 1, 1])
    (project.data / "dataset-0001.tar").unlink()
    set_houses(project, {"k_verts": 8})
    warnings = complaint(project, 0)
    assert "only the first k_verts vertices in 2 of 2 scenes" in warnings
    assert "none come from dataset-0001.tar" in warnings
    assert Scenes("houses", store=project.store)[0]["n_gt_verts"] == 10


def test_every_layout_of_the_same_tars_gives_one_version(project):
    write_house_tars(project.data / "train", [1, 1])
    write_house_tars(project.data / "validation", [1], first_seed=2)
    (downloads := project.root / "cache/downloads").mkdir(parents=True)
    for number, tar in enumerate(project.data.rglob("*.tar")):
        shutil.copy(tar, downloads / str(number))
        url = f"hf://datasets/some/fork@abc/{tar.relative_to(project.root)}"
        (downloads / f"{number}.json").write_text(json.dumps({"url": url}))
    versions = set()
    for source in ("data/{split}", "data/{split}/*.tar", "data", ".", "cache"):
        set_houses(project, source=source, splits=["train", "validation"])
        versions.add(project.build()["version"])
    assert len(versions) == 1
    assert order_ids(project, "val") == [small_scene(2).order_id]

    set_houses(project, splits=["test"])
    assert "no folder for the split 'test'" in complaint(project)


def test_tars_at_urls_give_the_version_of_local_ones(project):
    write_house_tars(project.data, [1, 1])
    set_houses(project)
    local = project.build()["version"]
    shutil.rmtree(project.store)
    with closing(Server()) as server:
        server.files = {f"/{path.name}": path.read_bytes() for path in project.data.iterdir()}
        urls = [server.url + name for name in sorted(server.files)]
        (project.root / "tars.txt").write_text("\n".join(urls))
        for source in ("tars.txt", urls[0].replace("0000.tar", "{0000..0001}.tar")):
            set_houses(project, source=source)
            assert project.build()["version"] == local


@pytest.fixture
def hub(project):
    """A copy of the dataset in data/, and the same files on a stand-in for the Hub."""
    write_house_tars(project.data / "train", [1, 1])
    write_house_tars(project.data / "validation", [1], first_seed=2)
    files = {str(p.relative_to(project.root)): p.read_bytes() for p in project.data.rglob("*.tar")}
    with running_hub("a/b") as hub:
        hub.commit(files | {"README.md": b"Hello"})
        yield {"storage_options": {"endpoint": hub.url}}


@pytest.mark.parametrize("path", ["", "/data", "/data/{split}", "/data/{split}/*.tar"])
def test_each_split_gets_only_its_own_tars_from_the_hub(project, hub, path):
    set_houses(project, splits=["train", "val"])
    local = project.build()["version"]
    shutil.rmtree(project.store)
    set_houses(project, source=f"hf://datasets/a/b{path}", splits=["train", "val"], **hub)
    assert project.run("fetch").status == 0
    assert project.build("--offline")["version"] == local
    assert order_ids(project, "train") == [small_scene(seed).order_id for seed in (0, 1)]
    assert order_ids(project, "val") == [small_scene(2).order_id]


def test_a_split_that_the_hub_lacks(project, hub):
    set_houses(project, source="hf://datasets/a/b", splits=["test"], **hub)
    assert "no folder for the split 'test'" in complaint(project)


@pytest.mark.parametrize("source", ["data/{split}", "data/{split}/*.tar"])
def test_val_finds_validation_unless_it_has_a_folder_itself(project, source):
    set_houses(project, source=source, splits=["val"])
    for seed, name in enumerate(["validation", "val"]):
        write_house_tars(project.data / name, [1], first_seed=seed)
        project.build()
        assert order_ids(project) == [small_scene(seed).order_id]


def test_a_copy_that_lies_deeper_is_found_if_it_is_the_only_one(project):
    write_house_tars(project.data / "snapshots/a/data/train", [1])
    write_house_tars(project.data / "snapshots/a/data/dev", [1], first_seed=1)
    set_houses(project)
    project.build()
    assert order_ids(project) == [small_scene(0).order_id]
    write_house_tars(project.data, [1], first_seed=2)
    assert "but also dataset-0000.tar" in complaint(project)
    write_house_tars(project.data / "snapshots/b/data/train", [1])
    assert "both snapshots/a/data/train/ and snapshots/b/data/train/" in complaint(project)


def test_legacy_shards_are_imported_as_they_are(project):
    write_legacy(project.data, [2, 0, 1])
    write_legacy(project.data, [1], "train.sem_v11")
    set_houses(project)
    assert project.build()["built"] == 3
    scenes = Scenes("houses", store=project.store)
    assert len(scenes) == 3
    for number in range(3):
        assert_same_record(scenes[number], legacy_record(number))


def test_tars_win_over_legacy_shards_unless_those_are_asked_for(project):
    write_house_tars(write_legacy(project.data, [2]), [1])
    set_houses(project)
    assert project.build()["samples"] == 1
    set_houses(project, {"legacy": True})
    assert project.build()["samples"] == 2


def test_imported_records_never_mix_with_ours(project):
    write_legacy(project.data / "train", [1])
    write_house_tars(project.data / "val", [1])
    set_houses(project, source="data/{split}", splits=["train", "val"])
    assert "'train' has legacy shards, and 'val' has tars" in complaint(project)


def test_a_gap_must_be_asked_for(project):
    write_legacy(project.data, [1, 1, 1])
    (project.data / "train.sem_v10.shard001-of-003.pkl").unlink()
    set_houses(project)
    assert "lacks 1 of the 3 shards" in complaint(project)
    set_houses(project, source="data/*.pkl")
    assert project.build()["samples"] == 2


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"n_pts": 32}, "has the length 16, and `n_pts` is 32"),
        ({"n_pts": 8192}, "has the length 16, and `n_pts` is 8192"),
        ({"use_depth": False}, "`use_depth` would have no effect"),
        ({"cache_version": 7}, "only those of train.sem_v10"),
    ],
)
def test_parameters_that_an_import_cannot_honour(project, params, words):
    write_legacy(project.data, [1])
    set_houses(project, params)
    assert words in complaint(project)


def test_bad_legacy_shards(project):
    write_legacy(project.data, [1, 1])
    path = project.data / "train.sem_v10.shard001-of-002.pkl"
    set_houses(project, checks={"max_rejected": 0.5})

    path.with_suffix(".pkl.count").write_text("2\n")
    assert "holds 1 records, and its .count file says 2" in complaint(project)
    path.write_bytes(path.read_bytes()[:-20])
    assert f"{path.name} is refused: it is truncated" in complaint(project)
    write_shard(path, [legacy_record(1) | {"extra": Touches(project.root / "ran")}])
    assert "not plain data, and was not run" in complaint(project)
    assert not (project.root / "ran").exists()
    write_shard(path, [legacy_record(1, n_pts=8)])
    assert "'scene_xyz' of 'order_00000000001'" in complaint(project)

    write_shard(path, [legacy_record(1) | {"scene_ade_ids": torch.full((16,), 1 << 20)}])
    assert project.build()["rejected"] == 1
    assert "'scene_ade_ids' cannot be used" in project.rejects("houses")[path.name]


def test_scenes_of_a_view_of_tars_equal_those_of_the_tars(project):
    write_house_tars(project.data, [2])
    set_houses(project)
    project.build()
    expected = Scenes("houses", store=project.store)[1]
    raw = {"recipe": "tars", "source": "data", "params": {"decode": False}}
    last = {"recipe": "view", "from": "raw", "params": {"where": f"key = '{expected['key']}'"}}
    project.write_catalog(raw=raw, last=last, houses={"recipe": "scenes", "from": "last"})
    assert (result := project.try_build()).status == 0, result.err
    [found] = Scenes("houses", store=project.store)
    assert found["key"] == expected["key"]
    assert torch.equal(found["scene_xyz"], expected["scene_xyz"])
