import shutil

import numpy as np
import pytest
import torch

from shardyard_loaders import Loader, Scenes
from shardyard_loaders.storage.records import scenes as scenes_storage
from shardyard_loaders.trace import next_step
from shardyard_store.errors import ShardyardError, UsageError
from tests.scenes import (
    Touches,
    assert_same_record,
    build_houses,
    in_world,
    legacy_record,
    write_legacy,
    write_shard,
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return build_houses(tmp_path_factory.mktemp("houses"), cache_version=11).store


def draws(dataset, count):
    torch.manual_seed(0)
    return [dataset[0] for _ in range(count)]


def test_a_batch(store):
    batch = next(iter(Loader(Scenes("houses", store=store, n_pts=100), 2, workers=0)))
    stacked = {n: (v.dtype, v.shape[1:]) for n, v in batch.items() if torch.is_tensor(v)}
    assert stacked == {
        "scene_xyz": (torch.float32, (100, 3)),
        **{
            f"scene_{n}": (torch.int64, (100,))
            for n in ("type_ids", "gestalt_ids", "gestalt_id2", "ade_ids")
        },
        **{f"scene_{n}": (torch.float32, (100,)) for n in ("gestalt_w1", "sem_conf", "geom_conf")},
        "scene_rgb": (torch.uint8, (100, 3)),
        "verts_gt": (torch.float32, (64, 4)),
        "bbox_center": (torch.float32, (3,)),
        "bbox_scale": (torch.float32, ()),
        "bbox_R": (torch.float32, (3, 3)),
    }
    assert batch["key"] == [f"order_{each}" for each in batch["order_id"]]
    assert batch["n_gt_verts"] == [6, 6]
    assert {n: (v[0].dtype.name, v[0].shape) for n, v in batch.items() if n[:3] == "wf_"} == {
        "wf_vertices_raw": ("float32", (10, 3)),
        "wf_edges_raw": ("int64", (11, 2)),
        "wf_classifications": ("int64", (11,)),
        "wf_vertex_kept_mask": ("bool", (10,)),
        "wf_edge_kept_mask": ("bool", (11,)),
    }


def test_evaluation_takes_the_first_points(store):
    whole, first = Scenes("houses", store=store)[4], Scenes("houses", store=store, n_pts=50)[4]
    assert_same_record(first, {n: v[:50] if n[:6] == "scene_" else v for n, v in whole.items()})


def test_augmented_points_map_back_to_the_same_world_positions(store):
    stored = Scenes("houses", store=store)[0]
    world = in_world(stored["scene_xyz"], stored)
    augmented = Scenes("houses", store=store, n_pts=200, augment=True, jitter_sigma=0)
    for item in draws(augmented, 8):
        apart = np.linalg.norm(in_world(item["scene_xyz"], item)[:, None] - world, axis=2)
        rows = apart.argmin(axis=1)
        assert apart.min(axis=1).max() < 1e-5
        assert (rows[:3].tolist(), len(set(rows))) == ([0, 1, 2], 200), "cameras; no repeats"
        assert rows.max() > 900
        others = [name for name in stored if name[:6] == "scene_" and name != "scene_xyz"]
        assert_same_record(item, {name: stored[name][rows] for name in others})
        corners = in_world(item["verts_gt"][:6], item)
        np.testing.assert_allclose(corners, stored["wf_vertices_raw"][:6], atol=1e-5)
        assert item["verts_gt"][:6, 3].eq(1).all()
        assert not item["verts_gt"][6:].any()
        assert_same_record(item, {n: v for n, v in stored.items() if n[:3] == "wf_"})
    assert_same_record(Scenes("houses", store=store)[0], stored)


def test_flip_and_yaw_are_uniform_and_keep_y_up(store):
    def rotations(**options):
        dataset = Scenes("houses", store=store, n_pts=4, augment=True, **options)
        return torch.stack([item["bbox_R"] for item in draws(dataset, 400)])

    flipped = rotations(yaw=False)
    assert (flipped.abs() == torch.eye(3)).all()
    assert 160 < (flipped[:, 0, 0] < 0).sum() < 240
    assert (flipped[:, 1:] >= 0).all()
    turned = rotations(flip=False)
    torch.testing.assert_close(turned.det(), torch.ones(400))
    assert (turned[:, 1] == torch.tensor([0, 1, 0])).all()
    quarters = torch.atan2(turned[:, 0, 2], turned[:, 0, 0]).histc(4, -torch.pi, torch.pi)
    assert quarters.min() > 70


def test_jitter_moves_only_the_points(store):
    [still], [shaken] = (
        draws(Scenes("houses", store=store, augment=True, jitter_sigma=sigma), 1)
        for sigma in (0, 0.05)
    )
    assert (shaken["scene_xyz"] - still.pop("scene_xyz")).std() == pytest.approx(0.05, rel=0.05)
    assert_same_record(shaken, still)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n_pts": 1025}, "stores 1024 points"),
        ({"n_pts": 0}, "n_pts"),
        ({"jitter_sigma": float("nan")}, "jitter_sigma"),
        ({"augment": "no"}, "augment"),
        ({"cache_version": "v10"}, "was built as sem_v11"),
    ],
)
def test_wrong_options(store, options, words):
    with pytest.raises(UsageError, match=words):
        Scenes("houses", store=store, **options)


def test_legacy_shards_are_unpickled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    folder = write_legacy(tmp_path / "old", [2, 3])
    before = sorted(folder.iterdir())
    state = Loader(Scenes(folder), 3, shuffle=False).state_dict()
    with monkeypatch.context() as patch:
        patch.delattr(scenes_storage, "read_legacy_shard")
        scenes = Scenes(folder)
        for number in range(5):
            assert_same_record(scenes[number], legacy_record(number))
    assert next_step(state).samples[2].source.endswith("shard001-of-002.pkl")
    assert sorted(folder.iterdir()) == before

    scenes = Scenes(folder)
    shutil.rmtree(tmp_path / "cache")
    assert_same_record(scenes[4], legacy_record(4))


def test_a_path_may_hold_the_split(store, tmp_path):
    write_legacy(tmp_path / "old/test", [2], "test.sem_v10")
    assert_same_record(Scenes(tmp_path / "old/{split}", "test")[1], legacy_record(1))
    (tmp_path / "new/test").mkdir(parents=True)
    for number, path in enumerate(store.rglob("records.arrow")):
        shutil.copy(path, tmp_path / f"new/test/{number}.arrow")
    assert (
        len(Scenes(tmp_path / "new/{split}", "test")) == len(Scenes(tmp_path / "new", "test")) == 9
    )


def test_changed_legacy_shards_are_packed_again(tmp_path):
    first = Scenes(write_legacy(tmp_path, [2]))
    write_legacy(tmp_path, [2], make=lambda n: legacy_record(n) | {"bbox_scale": torch.tensor(9.0)})
    assert Scenes(tmp_path)[0]["bbox_scale"] == 9
    assert Scenes(tmp_path).version != first.version


def test_what_a_legacy_record_lacks_is_decided_for_each(tmp_path):
    masked = legacy_record(1) | {"wf_vertex_kept_mask": np.array([True]), "scene_rgb": None}
    write_shard(tmp_path / "train.sem_v11.shard000-of-001.pkl", [masked, legacy_record(2)])
    [batch] = Loader(Scenes(tmp_path, cache_version=11), 2, shuffle=False, workers=0)
    assert batch["wf_vertex_kept_mask"] == [np.array([True]), None]
    assert batch["scene_rgb"].flatten(1).any(dim=1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda path: [legacy_record(0)], "'order_00000000000' is in"),
        (lambda path: [legacy_record(1, n_pts=8)], "'scene_xyz' varies"),
        (lambda path: [legacy_record(1) | {"bbox_R": None}], "no 'bbox_R'"),
        (lambda path: [{"x": Touches(path)}], "open, which is not plain data"),
    ],
)
def test_bad_legacy_shards(tmp_path, second, words):
    write_legacy(tmp_path, [1, 1])
    write_shard(tmp_path / "train.sem_v10.shard001-of-002.pkl", second(tmp_path / "ran"))
    with pytest.raises(ShardyardError, match=words):
        Scenes(tmp_path)
    assert not (tmp_path / "ran").exists()
