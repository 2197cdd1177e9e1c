import json
import pickle

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader

from shardyard import hoho
from shardyard_loaders.compat import hoho as compat
from shardyard_store.errors import SampleError, ShardyardError, SourceError, UsageError
from tests.scenes import (
    assert_same_record,
    build_houses,
    legacy_record,
    raw,
    small_scene,
    write_house_tars,
    write_legacy,
)
from tests.tar_samples import write_samples


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_houses(tmp_path_factory.mktemp("houses"))


def test_one_import_has_every_name():
    assert set(hoho.__all__) == {*compat.__all__, "process_sample", "HoHoStreamingDataset"}


def test_cached_streamed_and_processed_records_are_the_same(built, monkeypatch):
    monkeypatch.chdir(built.root)
    tars = sorted(built.data.iterdir())
    cached = hoho.HoHoCachedDataset("houses", n_pts=1024, n_samples=6)
    streamed = list(hoho.HoHoStreamingDataset(n_pts=1024, tar_paths=tars, n_samples=6))
    assert len(cached) == len(streamed) == 6
    for ours, theirs in zip(cached, streamed, strict=True):
        assert ours.keys() == theirs.keys()
        assert_same_record(ours, theirs)
    assert "wf_vertex_kept_mask" not in cached[0]
    first = next(iter(webdataset.WebDataset(str(tars[0]), shardshuffle=False)))
    for sample in (first, hoho.decode_wds_sample(first)):
        assert_same_record(hoho.process_sample(sample, 1024, 64, True), cached[0])


def test_a_data_loader_over_legacy_shards(tmp_path, monkeypatch):
    write_legacy(tmp_path / "houses", [2, 2], "validation.sem_v7")
    monkeypatch.chdir(tmp_path)
    dataset = hoho.HoHoCachedDataset("houses", "val", 8, True, cache_version=" V7 ")
    [batch] = DataLoader(pickle.loads(pickle.dumps(dataset)), 4, collate_fn=hoho.collate_fn)
    assert (batch["scene_xyz"].shape, batch["bbox_scale"].shape) == ((4, 8, 3), (4,))
    assert (batch["n_gt_verts"], batch["wf_edge_kept_mask"]) == ([0, 1, 2, 3], [None] * 4)


@pytest.mark.parametrize("order", [1, -1])
def test_collation_decides_about_colours_for_each_record(order):
    plain = legacy_record(1)
    del plain["scene_rgb"]
    colours = hoho.collate_fn([plain, legacy_record(2)][::order])["scene_rgb"]
    expected = [torch.zeros(16, 3, dtype=torch.uint8), legacy_record(2)["scene_rgb"]]
    assert torch.equal(colours, torch.stack(expected[::order]))


@pytest.mark.parametrize("name", ["empty", "./nowhere", "nowhere"])
def test_a_folder_with_no_shards(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=name.lstrip("./")) as raised:
        hoho.HoHoCachedDataset(name)
    assert isinstance(raised.value, ShardyardError)


def test_shard_names():
    assert hoho.shard_filename("train", 7, 90, 11) == "train.sem_v11.shard007-of-090.pkl"
    assert hoho.shard_filename("dev", 1000, 1001, "v7") == "validation.sem_v7.shard1000-of-1001.pkl"
    for version in ("v8", "sem_10", "", None, True):
        with pytest.raises(UsageError, match="cache_version"):
            hoho.shard_filename("train", 0, 1, version)


def test_shards_are_discovered_in_order_beyond_a_thousand(tmp_path):
    names = [f"train.sem_v10.shard{n:03d}-of-1002.pkl" for n in range(1002)]
    for name in [*names, f"{names[0]}.count", "train.sem_v11.shard000-of-001.pkl"]:
        (tmp_path / name).touch()
    assert [path.name for path in hoho.discover_shards(tmp_path, "train", "10")] == names
    assert hoho.discover_shards(tmp_path, "val", "10") == []


@pytest.mark.parametrize(
    ("shards", "words"),
    [
        (["000-of-001", "000-of-002", "001-of-002"], "different builds"),
        (["000-of-001", "0000-of-001"], "have one number"),
        (["000-of-003", "002-of-003"], "lacks 1 of the 3 shards of train.sem_v10, starting with 1"),
        (["001-of-001"], "beyond its total"),
    ],
)
def test_shards_must_be_one_whole_set(tmp_path, shards, words):
    for each in shards:
        (tmp_path / f"train.sem_v10.shard{each}.pkl").touch()
    with pytest.raises(SourceError, match=words):
        hoho.discover_shards(tmp_path, "train", "sem_v10")


def download(cache, name, url):
    (cache / "downloads").mkdir(exist_ok=True)
    (cache / "downloads" / name).touch()
    (cache / f"downloads/{name}.json").write_text(json.dumps({"url": url, "etag": None}))


def test_tars_are_discovered_at_any_number_and_revision(tmp_path):
    hub = f"hf://datasets/{hoho.DATASET_ID}"
    urls = {
        "d": f"{hub}/data/train/dataset-0007.tar",
        "c": f"{hub}@0123abc/data/train/dataset-1000.tar",
        "b": f"{hub}@refs%2Fpr%2F1/data/train/dataset-9999.tar",
        "a": f"https://hub.example/datasets/{hoho.DATASET_ID}/resolve/main/data/train/dataset-10000.tar",
        "other-split": f"{hub}/data/validation/dataset-0000.tar",
        "other-dataset": f"{hub}_more/data/train/dataset-0001.tar",
    }
    for name, url in urls.items():
        download(tmp_path, name, url)
    assert [path.name for path in hoho.discover_tars(tmp_path, hoho.DATASET_ID, "train")] == [
        *"dcba"
    ]
    assert [path.name for path in hoho.discover_tars(tmp_path, split="val")] == ["other-split"]

    download(tmp_path, "e", f"{hub}@newer/data/train/dataset-0007.tar")
    with pytest.raises(SourceError, match="downloaded twice"):
        hoho.discover_tars(tmp_path)
    (tmp_path / "downloads/e").unlink()
    with pytest.raises(SourceError, match=r"dataset-0007\.tar, is gone"):
        hoho.discover_tars(tmp_path)


def test_views_are_paired_by_id_and_none_vanishes():
    scene = small_scene(0)
    names = sorted(camera.name for camera in scene.cameras)
    gone = [f"{part}_{names[0]}.npy" for part in ("K", "R", "t", "pose_only_in_colmap")]
    sample = raw(scene, **dict.fromkeys([*gone, f"ade_{names[1]}.png"]))
    decoded = hoho.decode_wds_sample({name.upper(): data for name, data in sample.items()})
    assert (decoded["order_id"], decoded["image_ids"]) == (scene.order_id, names)
    assert (decoded["K"][0].tolist(), decoded["pose_only_in_colmap"][0]) == ([[0] * 3] * 3, False)
    assert decoded["ade"][1:] == [None, {"bytes": scene.members[f"ade_{names[2]}.png"]}]
    assert decoded["colmap"] == scene.members["colmap.zip"]
    np.testing.assert_allclose(decoded["wf_vertices"], scene.house.vertices, rtol=1e-6)


def test_workers_share_a_stream(tmp_path):
    write_house_tars(tmp_path / "data/validation", [3, 2])
    stream = hoho.HoHoStreamingDataset(hoho.DATASET_ID, "val", tmp_path, 32, n_samples=4)
    found = [item["order_id"] for item in DataLoader(stream, None, num_workers=2)]
    assert found == [small_scene(seed).order_id for seed in range(4)]
    with pytest.raises(FileNotFoundError, match="no tars of the split 'train'"):
        hoho.HoHoStreamingDataset(cache_dir=tmp_path)


def test_a_stream_swallows_nothing(tmp_path):
    samples = {"order_bad": {"colmap.zip": b"no"}, "order_good": small_scene(0).members}
    tar = write_samples(tmp_path / "a.tar", samples)
    with pytest.warns(UserWarning, match="'order_bad' cannot be used: colmap.zip"):
        assert [item["order_id"] for item in hoho.HoHoStreamingDataset(tar_paths=tar)] == ["good"]
    with pytest.warns(UserWarning, match="order_bad"), pytest.raises(SourceError, match="No scene"):
        list(hoho.HoHoStreamingDataset(tar_paths=tar, n_samples=1))
    with pytest.raises(SampleError, match="no points"):
        hoho.process_sample({"__key__": "order_1"})
    with pytest.raises(UsageError, match="n_pts cannot be 0"):
        hoho.process_sample(raw(small_scene(0)), 0)
