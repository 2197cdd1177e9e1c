"""Views are built by the real recipe, and compared with their parents."""

import json
import tempfile

import pytest
import torch
import yaml

from shardyard_loaders import (
    Images,
    Join,
    Loader,
    Posteriors,
    Records,
    Samples,
    Scenes,
    SkipSample,
    Trajectories,
)
from shardyard_store.errors import UsageError
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.conformance import assert_same_batches, check_conformance, check_remote
from tests.loaders.records import build_records
from tests.posteriors import set_dump, write_dump
from tests.scenes import build_houses

KEPT = [n for n in range(4, 24) if n % 3]


def add_view(project, name, parent, **params):
    datasets = yaml.safe_load(project.catalog.read_text())["datasets"]
    project.write_catalog(**datasets | {name: {"recipe": "view", "from": parent, "params": params}})
    result = project.try_build(name)
    assert result.status == 0, result.err
    return project.store


def whole(dataset, **options):
    [batch] = Loader(dataset, len(dataset), shuffle=False, workers=0, **options)
    return batch


def sample(n):
    image = data.labelled(n, 12 + 12 * (n % 2))
    return image | {"txt": b"old %d" % n, "json": json.dumps({"n": n}).encode()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The view `clean` has no row of its parent's first shard."""
    project = Project(tmp_path_factory.mktemp("views"))
    data.write_tars(project.data, [4, 9, 11], sample)
    project.write_catalog(web={"recipe": "tars", "source": "data"})
    project.build()
    columns = {
        "text": "'new' || chr(10) || label",
        "score": "label / 2",
        "rare": "case when label = 5 then 1 end",
    }
    add_view(project, "clean", "web", where="label >= 4 and label % 3 > 0", columns=columns)
    return add_view(project, "late", "clean", where="score > 9", columns={"label": "label - 19"})


def test_images(store):
    view, parent = (Images(name, store=store, size=8) for name in ("clean", "web"))
    batch = whole(view)
    assert batch.keys() == {"key", "image", "label", "text", "texts"}
    assert batch["label"].tolist() == KEPT
    assert torch.equal(batch["image"], whole(parent)["image"][KEPT])
    assert batch["text"] == [f"new\n{n}" for n in KEPT] == view.table()["text"].to_pylist()
    assert view.by_key("0007")["texts"] == ["new\n7"]
    assert repr(view) == f"Images('clean@{view.version}', split='train')"
    assert view.version != parent.version
    assert len(Images("clean", store=store, limit=2).table()) == 2


def test_further_columns(store):
    batch = whole(Images("clean", store=store, size=8, columns=["score", "rare", "json"], limit=3))
    assert batch.keys() == {"key", "image", "score", "rare", "json"}
    assert (batch["score"].tolist(), batch["rare"]) == ([2, 2.5, 3.5], [None, 1, None])
    assert Images("clean", store=store, columns={"weight": "score"})[1]["weight"] == 2.5
    with pytest.raises(UsageError, match=r"'scor'. Did you mean 'score'"):
        Images("clean", store=store, columns=["scor"])
    with pytest.raises(UsageError, match=r"no view column 'scor'. Did you mean 'score'"):
        Samples("clean", store=store, columns=["scor"])


def test_a_view_of_a_view(store):
    batch = whole(Images("late", store=store, size=8))
    assert batch["label"].tolist() == [0, 1, 3, 4]
    assert batch["text"] == ["new\n19", "new\n20", "new\n22", "new\n23"]


def test_a_transform_of_samples_sees_the_view_s_columns(store):
    assert whole(Samples("late", store=store))["cls"] == [b"0", b"1", b"3", b"4"]

    def transform(item):
        return {"seen": f"{item['txt'].decode()} {item['score']}"}

    dataset = Samples("late", store=store, columns=["score"], transform=transform)
    assert whole(dataset)["seen"][0] == "new\n19 9.5"


def test_buckets_and_joins(store):
    view = Images("clean", store=store, buckets=[(4, 6), (4, 12)])
    dataset = Join({"new": view, "old": Samples("web", store=store)})
    seen = []
    for batch in Loader(dataset, 3, drop_last=False, workers=0):
        numbers = batch["new"]["label"].tolist()
        assert {6 + 6 * (n % 2) for n in numbers} == {batch["new"]["image"].shape[3]}
        assert batch["old"]["txt"] == [b"old %d" % n for n in numbers]
        seen += numbers
    assert sorted(seen) == KEPT


def test_a_substitute_brings_its_own_columns(store):
    def picky(image):
        if torch.rand(()) < 0.5:
            raise SkipSample
        return image

    view = Images("clean", store=store, size=8, transform=picky)
    for dataset in (view, view.map(dict)):
        batch = whole(dataset)
        assert batch["label"].tolist() != KEPT
        assert set(batch["label"].tolist()) <= set(KEPT)
        assert batch["text"] == [f"new\n{n}" for n in batch["label"].tolist()]


def test_exact_and_read_ahead(tmp_path, bucket, monkeypatch):
    project = Project(tmp_path / "project").with_pets(each=7)
    project.build()
    columns = {"text": "key", "label": "1 - label"}
    store = add_view(project, "some", "pets", where="key not like '%3'", columns=columns)
    options = {"size": 8, "crop": "random", "limit": 11}
    url = bucket.upload(store)

    def with_empty_cache():
        monkeypatch.setenv("SHARDYARD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        return Images("some", store=url, **options)

    check_conformance(local := Images("some", store=store, **options))
    check_remote(with_empty_cache, local)
    assert with_empty_cache().table() == local.table()


def test_records(tmp_path):
    columns = {"text": "'new ' || key", "number": "-key::int", "extra": "key::int * 2"}
    store = add_view(build_records(tmp_path), "v", "things", where="key > '6'", columns=columns)
    batch = whole(Records("v", store=store))
    assert (batch["text"], batch["number"].tolist()) == (["new 7", "new 8", "new 9"], [-7, -8, -9])
    assert batch["fixed"][:, 0, 0].tolist() == [7, 8, 9]
    assert "extra" not in batch

    def transform(item):
        return {"sum": item["number"] + item["extra"]}

    dataset = Records("v", store=store, columns=["number", "extra"], transform=transform)
    assert whole(dataset)["sum"].tolist() == [7, 8, 9]
    assert dataset.table(["number", "even"]).to_pylist()[1] == {"number": -8, "even": True}


def test_posteriors(tmp_path):
    project = Project(tmp_path)
    write_dump(project.data)
    set_dump(project, params={"max_count": 4, "logvar_range": [-30, 30]}).build()
    parent = Posteriors("latents", store=project.store)
    keys = parent.table(["key"])["key"].to_pylist()[2:]
    columns = {"text": "upper(key) || '!'", "steps_twice": "2 * length"}
    store = add_view(project, "v", "latents", where=f"key in {tuple(keys)}", columns=columns)
    batch = whole(Posteriors("v", store=store, columns=["steps_twice"]))
    assert batch.pop("steps_twice").tolist() == (2 * batch["lengths"]).tolist()
    expected = whole(parent.select(keys)) | {"text": [f"{key.upper()}!" for key in keys]}
    assert_same_batches([batch], [expected])


def test_scenes(tmp_path):
    project = build_houses(tmp_path)
    parent = Scenes("houses", store=project.store)
    key = parent[3]["key"]
    store = add_view(project, "v", "houses", where=f"key = '{key}'")
    view = Scenes("v", store=store, cache_version="sem_v10")
    assert_same_batches([whole(view)], [whole(parent.select([3]))])


def test_trajectories(tmp_path):
    def frame(n):
        pose = {"position_x": n, "position_y": 0, "yaw": 0}
        fields = {"traj_id": f"run{n % 2}", "frame_idx": n // 2} | pose
        return {"png": data.encoded(data.pixels(n)), "json": json.dumps(fields).encode()}

    project = Project(tmp_path)
    data.write_tars(project.data, [5, 3], frame)
    project.write_catalog(walks={"recipe": "tars", "source": "data"})
    project.build()
    store = add_view(project, "v", "walks", where="traj_id = 'run1'")
    view = Trajectories("v", store=store, context_size=2, action_stats=data.ACTION_STATS)
    assert view.table(["key", "position_x"]).to_pydict() == {
        "key": ["run1/1", "run1/2"],
        "position_x": [3, 5],
    }
    assert (data.as_array(view[1]["image"]) == data.pixels(7)).all()
