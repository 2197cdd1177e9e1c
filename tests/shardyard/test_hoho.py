import json
import pickle
import subprocess
import sys
from pathlib import Path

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
    renamed_images,
    small_scene,
    write_house_tars,
    write_legacy,
)
from tests.tar_samples import write_samples


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_houses(tmp_path_factory.mktemp("houses"))


def test_one_import_has_every_name():
    assert set(hoho.__all__) == {
        *compat.__all__,
        "process_sample",
        "HoHoStreamingDataset",
        "build_shards",
    }
    assert hoho.SUPPORTED_CACHE_VERSIONS == ("sem_v7", "sem_v10", "sem_v11")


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
    found = pickle.loads(pickle.dumps(hoho.discover_tars(tmp_path)))
    paths = [tmp_path / "downloads" / name for name in "dcba"]
    pairs = list(zip([7, 1000, 9999, 10000], paths, strict=True))
    assert [(index, path) for index, path in found] == pairs
    assert (found, found, set(found), dict(found)) == (pairs, paths, set(paths), dict(pairs))
    assert (found[-1][0], isinstance(found[0], Path)) == (10000, True)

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


def test_the_original_types_are_a_column_and_lists():
    scene = small_scene(0)
    ours, theirs = (hoho.decode_wds_sample(raw(scene), original_types=on) for on in (False, True))
    assert {t.shape for t in theirs["t"]} == {(3, 1)}
    assert {t.shape for t in ours["t"]} == {(3,)}
    assert theirs["wf_vertices"] == scene.house.vertices.astype(np.float32).tolist()
    assert json.dumps([theirs["wf_edges"], theirs["wf_classifications"]]).startswith("[[[")
    assert_same_record(hoho.process_sample(theirs, 64), hoho.process_sample(ours, 64))


def test_a_bad_scene_may_give_none_and_unmatched_views_warn():
    with pytest.warns(UserWarning, match="no points"):
        assert hoho.process_sample({"__key__": "order_1"}, on_error="skip") is None
    scene = small_scene(0)
    with pytest.warns(UserWarning, match="No view .* matches .* 'IMG_0.jpg'"):
        hoho.process_sample(raw(scene, **renamed_images(scene, "IMG_{number}.jpg")), 64)


def test_options_can_be_set_later_and_samples_are_the_stored_records(tmp_path, monkeypatch):
    write_legacy(tmp_path / "houses", [2, 2])
    monkeypatch.chdir(tmp_path)
    dataset = hoho.HoHoCachedDataset("houses", n_pts=8, augment=True, n_samples=3)
    monkeypatch.chdir("/")
    stored = legacy_record(2)["scene_xyz"]
    assert (dataset.split, dataset.n_pts, dataset.augment) == ("train", 8, True)
    assert (len(dataset.samples), len(dataset.samples[1:])) == (3, 2)
    assert_same_record(dataset.samples[-1], legacy_record(2))
    assert not dataset[2]["scene_xyz"].equal(stored[:8])
    dataset.augment = False
    assert dataset[2]["scene_xyz"].equal(stored[:8])
    dataset.n_pts = 16
    assert pickle.loads(pickle.dumps(dataset))[2]["scene_xyz"].equal(stored)
    dataset.augment, dataset.flip, dataset.yaw, dataset.jitter_sigma = True, False, False, 0
    drawn = dataset[2]["scene_xyz"].tolist()
    assert (drawn != stored.tolist(), sorted(drawn)) == (True, sorted(stored.tolist()))
    for name, value in (("n_pts", 17), ("augment", "no"), ("samples", [])):
        with pytest.raises(UsageError, match=name):
            setattr(dataset, name, value)
    assert (dataset.n_pts, len(dataset), len(dataset[0]["scene_xyz"])) == (16, 3, 16)


def cache_tars(cache, counts):
    write_house_tars(tars := cache.parent / "tars", counts)
    for tar in tars.iterdir():
        download(cache, tar.stem, f"hf://datasets/{hoho.DATASET_ID}/data/validation/{tar.name}")
        tar.replace(cache / "downloads" / tar.stem)


def test_task_i_of_n_builds_every_nth_tar_and_the_last_task_publishes(tmp_path):
    (cache := tmp_path / "cache [1]").mkdir()
    cache_tars(cache, [2, 1, 1])
    hoho.build_shards(cache, "val", 0, 2, n_pts=64)
    assert len(list(cache.rglob("records.arrow"))) == 2
    assert hoho.discover_shards(cache, "val") == []
    with pytest.raises(FileNotFoundError, match="for every shard_index"):
        hoho.HoHoCachedDataset(cache, "val", 64)
    flags = ["--split", "dev", "--shard_index", "1", "--total-shards", "2", "--n-pts", "64"]
    command = [sys.executable, "-m", "shardyard.hoho", "--cache-dir", cache, *flags]
    subprocess.run(command, check=True)
    dataset = hoho.HoHoCachedDataset(cache, "val", 64)
    assert (len(dataset), len(hoho.discover_shards(cache, "validation"))) == (4, 3)
    for seed, item in enumerate(dataset.samples):
        assert_same_record(item, hoho.process_sample(raw(small_scene(seed)), 64))

    cache_tars(cache, [2, 1, 1, 1])
    hoho.build_shards(cache, "val", n_pts=64)
    assert len(hoho.HoHoCachedDataset(cache, "val", 64)) == 5
    hoho.build_shards(cache, "val", n_pts=80)
    assert len(hoho.HoHoCachedDataset(cache, "val", 80)[0]["scene_xyz"]) == 80


def test_building_a_cache_swallows_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="no tars"):
        hoho.build_shards(tmp_path)
    write_samples(tmp_path / "train/a.tar", {"order_bad": {"colmap.zip": b"no"}})
    with pytest.raises(SourceError, match="Every sample"):
        hoho.build_shards(tmp_path)
    write_house_tars(tmp_path / "train", [1])
    with pytest.warns(UserWarning, match="1 of 2 scenes are left out"):
        hoho.build_shards(tmp_path, n_pts=64)
    with pytest.raises(UsageError, match="shard_index must be from 0 to 1"):
        hoho.build_shards(tmp_path, "train", 2, 2)
    write_legacy(tmp_path, [1])
    with pytest.raises(UsageError, match="shards of the original loader"):
        hoho.build_shards(tmp_path)
