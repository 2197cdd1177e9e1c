"""Exports of every kind of release, read by `datasets` and `webdataset` themselves."""

import io
import json

import datasets
import numpy as np
import pytest
import torch
import webdataset
import xarray as xr

from shardyard_loaders import Records
from tests.assets.previews.test_previews import look, write_walks
from tests.assets.recipes.images.sources.building import snapshot
from tests.assets.recipes.view.viewing import build, view, write_records
from tests.every_recipe import with_every_recipe
from tests.helpers import Project, write_image
from tests.loaders.data import write_tar


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    project = with_every_recipe(Project(tmp_path_factory.mktemp("everything")))
    build(project)
    return project


def export(project, name, out):
    result = project.run("export", name, out)
    assert result.status == 0, result.err
    return datasets.load_dataset(str(out), cache_dir=str(out.parent / "cache"))


def keys_of(project, name, split):
    sql = f"select key from samples where split = '{split}'"
    return [row["key"] for row in json.loads(project.run("query", name, sql, "--json").out)]


@pytest.mark.parametrize("name", ["pets", "web", "kept", "words", "houses", "moves", "latents"])
def test_datasets_reads_every_sample(everything, tmp_path, name):
    loaded = export(everything, name, tmp_path / "out")
    assert set(loaded) == set(everything.release(name).manifest.splits)
    for split, rows in loaded.items():
        column = "key" if "key" in rows.features else "__key__"
        assert [row[column] for row in rows] == keys_of(everything, name, split) != []


def test_datasets_says_where_the_times_of_a_grid_lie(everything, tmp_path):
    rows = export(everything, "ocean", tmp_path / "out")["train"]
    assert list(rows["key"]) == keys_of(everything, "ocean", "train") != []
    for row in rows:
        time = xr.open_zarr(tmp_path / "out" / row["store"]).time[row["index"]]
        assert time.dt.strftime("%Y-%m-%dT%H:%M:%S") == row["key"]


def test_a_view_is_exported_with_its_rows_and_columns(everything, tmp_path):
    loaded = export(everything, "kept", tmp_path / "out")
    assert list(loaded["val"]["__key__"]) == ["cat/004", "dog/004"]
    assert loaded["train"].features["cls"].names == ["cat", "dog"]
    assert loaded["train"][0]["jpg"].size == (24, 16)
    tars = sorted(map(str, (tmp_path / "out/train").glob("*.tar")))
    found = {each["__key__"]: each for each in webdataset.WebDataset(tars, shardshuffle=False)}
    assert len(found) == 7
    assert "cat/000" not in found
    assert [found[key]["txt"] for key in ("cat/001", "cat/002")] == [b"Tom", b"cat/002"]
    assert found["dog/002"]["jpg"] == (everything.data / "pets/dog/002.jpg").read_bytes()
    refused = everything.run("export", "kept", tmp_path / "linked", "--link")
    assert (refused.status, "cannot be links" in refused.err) == (2, True)


def test_arrays_keep_their_values_and_shapes(everything, tmp_path):
    rows = export(everything, "houses", tmp_path / "out")["train"]
    for row, item in zip(rows, Records("houses", store=everything.store), strict=True):
        for name in ("scene_xyz", "wf_edges_raw", "wf_edge_kept_mask", "bbox_R"):
            assert row[name] == item[name].tolist()


@pytest.mark.parametrize("task", [{}, {"task": "multilabel"}, {"image_format": "raw"}])
def test_members_that_only_later_samples_have_are_read(project, tmp_path, task):
    for number in range(8):
        write_image(project.data / "cat" / f"{number}.{'jpg' if number < 7 else 'png'}")
    write_image(project.data / "dog/0.jpg")
    entry = {"recipe": "images", "source": "data", "splits": ["held-out"], "params": task}
    project.write_catalog(pets=entry)
    build(project)
    last = export(project, "pets", tmp_path / "out")["held_out"][7]
    [image] = [
        v
        for k, v in last.items()
        if v is not None and k not in ("cls", "npy", "json") and k[0] != "_"
    ]
    assert np.shape(image) == (16, 24, 3)
    assert last["npy"] == [1, 0] if "task" in task else last["cls"] == 0


def test_a_views_other_columns_join_the_json_member(project, tmp_path):
    project.data.mkdir()
    np.save(array := io.BytesIO(), np.eye(2, dtype="f4"))
    members = {
        f"{n}.json": json.dumps({"n": n} | {"late": [n]} if n > 5 else {"n": n}).encode()
        for n in range(8)
    }
    members |= {"7.emb.npy": array.getvalue(), "7.bin": b"\xff"}
    write_tar(project.data / "0.tar", members)
    project.write_catalog(
        base={"recipe": "tars", "source": "data"},
        view=view(where="n <> 1", columns={"twice": "2 * n"}),
    )
    build(project)
    rows = export(project, "view", tmp_path / "out")["train"]
    assert [row["json"]["twice"] for row in rows] == [0, 4, 6, 8, 10, 12, 14]
    assert rows[6]["json"] == {"n": 7, "late": [7], "twice": 14}
    assert (rows[6]["emb.npy"], rows[6]["bin"]) == ([[1, 0], [0, 1]], b"\xff")


def test_a_view_of_records_replaces_an_earlier_export_and_no_other_file(project, tmp_path):
    rows = {f"k{n:02d}": {"n": n, "grid": [[n] * (n % 3)] * 2} for n in range(25)}
    project.write_catalog(
        base=write_records(project, "base", rows),
        view=view(where="n in (3, 22, 23)", columns={"n": "-n"}),
    )
    build(project)
    out = tmp_path / "out"
    assert len(export(project, "base", out)["train"]) == 25
    found = export(project, "view", out)["train"]
    assert list(found["n"]) == [-3, -22, -23]
    assert list(found["grid"]) == [[[], []], [[22], [22]], [[23, 23], [23, 23]]]
    assert len(list(out.glob("parquet/*"))) == 2
    (out / "parquet/mine.txt").write_text("mine")
    before = snapshot(out)
    assert "no export wrote it" in project.run("export", "base", out).err
    assert snapshot(out) == before


def test_a_view_of_posteriors_is_a_dump_with_its_text(everything, tmp_path):
    original = everything.catalog.read_text()
    everything.catalog.write_text(
        f"{original}  some: {{recipe: view, from: latents, params: "
        "{where: label = 1, columns: {text: upper(key)}}}\n"
    )
    build(everything, "some")
    everything.catalog.write_text(original)
    [first, *_] = rows = export(everything, "some", tmp_path / "out")["train"]
    files = sorted(path for path in (tmp_path / "out").glob("*.pt") if path.name != "meta_info.pt")
    assert len(files) == len(rows) == 5
    saved = torch.load(files[0], weights_only=True)
    assert saved["text"] == first["text"] == "DOG/000"
    assert first["latent"] in [v.tolist() for v in saved.values() if torch.is_tensor(v)]


MODELS = """
import torch

def halves():
    return lambda batch: {"halves": torch.tensor([[0.5, -1.5]] * len(batch["key"]))}

def pooling():
    return lambda pixels: (pixels[:, :, ::4, ::4], pixels[:, :, ::4, ::4] * 0)
"""


def test_bfloat16_buckets_and_a_split_without_labels(project, tmp_path):
    write_image(project.data / "train/cat/wide.jpg", (24, 16))
    write_image(project.data / "train/dog/tall.jpg", (16, 24))
    write_image(project.data / "test/unknown.jpg")
    (project.root / "small_models.py").write_text(MODELS)
    halves = {"model": "small_models:halves", "dtype": "bfloat16"}
    buckets = {"encoder": "small_models:pooling", "buckets": [[8, 16], [16, 8]]}
    project.write_catalog(
        pets={"recipe": "images", "source": "data/{split}", "splits": ["test", "train"]},
        halves={"recipe": "features", "from": "pets", "params": halves},
        latents={"recipe": "posteriors", "from": "pets", "params": buckets},
    )
    build(project)
    assert export(project, "halves", tmp_path / "a")["train"][0]["halves"] == [0.5, -1.5]
    assert look(project, "halves").drawing.table.rows[0][2] == "-1.5 to 0.5, mean -0.5"
    loaded = export(project, "latents", tmp_path / "b")
    assert (list(loaded["test"]["label"]), list(loaded["train"]["label"])) == ([None], [0, 1])
    assert [np.shape(each) for each in loaded["train"]["latent"]] == [(3, 2, 4), (3, 4, 2)]
    [tall] = (tmp_path / "b/train").glob("*tall.pt")
    assert torch.load(tall, weights_only=True)["original_size"].tolist() == [24, 16]
    assert ["shape", "(3, 2, 4), (3, 4, 2)"] in look(project, "latents").drawing.table.rows
    for name, sql, expected in [
        ("halves", "select distinct halves from samples", [{"halves": [0.5, -1.5]}]),
        ("latents", "select count(label) as n from samples", [{"n": 2}]),
    ]:
        assert json.loads(project.run("query", name, sql, "--json").out) == expected


def test_a_recipes_own_files_are_copied_beside_its_sample_table(project, tmp_path):
    write_walks(project)
    project.write_catalog(it={"recipe": "own_walks:Lines", "source": "data"})
    build(project)
    for _ in range(2):  # the second export replaces the first
        rows = export(project, "it", tmp_path / "out")["train"]
    assert max(rows["position_y"]) == 16
    [shard, *_] = project.release("it").split("train").shards
    assert (
        snapshot(tmp_path / "out/parquet/train-00000")
        == {
            name: project.shard_files("it", name=name)[0].read_bytes()
            for name in shard.files.keys() - {"samples.arrow"}
        }
        != {}
    )


def test_keys_too_long_for_a_file_name_keep_their_own_pt_files(project, tmp_path):
    keys = [f"cat/{'猫' * 40}{n}" for n in range(2)]
    for n, key in enumerate(keys):
        write_image(project.data / f"{key}.jpg", (16, 16 + n))
    (project.root / "small_models.py").write_text(MODELS)
    params = {"encoder": "small_models:pooling", "size": 8}
    project.write_catalog(
        pets={"recipe": "images", "source": "data"},
        latents={"recipe": "posteriors", "from": "pets", "params": params},
    )
    build(project)
    assert list(export(project, "latents", tmp_path / "out")["train"]["key"]) == keys
    assert len(list((tmp_path / "out").glob("cat*.pt"))) == 2
