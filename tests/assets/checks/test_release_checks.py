"""Leakage, duplicates, a shrunken release and the user's own checks."""

import io
import json
import shutil
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardyard.demo.houses import write_tar
from shardyard_assets.catalog.schema import CheckSettings
from shardyard_assets.checks import release_checks
from tests import grids, posteriors, scenes
from tests.helpers import Project, write_image
from tests.tar_samples import write_samples

# Each writer gets {split: {name: seed}}. Equal seeds mean equal content under another name.


def images(project, splits):
    for split, samples in splits.items():
        for name, seed in samples.items():
            write_image(project.data / f"{split}/class{name % 2}/{name}.png", seed=seed)
    return {"recipe": "images"}


def tars(project, splits):
    """As img2dataset writes them, with each sample's key in its JSON."""
    for split, samples in splits.items():
        members = {}
        for name, seed in samples.items():
            Image.new("RGB", (8, 8), (seed, 0, 0)).save(image := io.BytesIO(), "png")
            members[name] = {"png": image.getvalue(), "json": json.dumps({"key": name}).encode()}
        write_samples(project.data / f"{split}/0.tar", members)
    return {"recipe": "tars"}


def records(project, splits):
    (project.root / "sizes.py").write_text("def size(sample, rng): return {'n': len(sample)}")
    return tars(project, splits) | {"recipe": "records", "params": {"function": "sizes:size"}}


def texts(project, splits):
    entry = records(project, splits)
    for split, samples in splits.items():
        members = {name: {"txt": b"text %d" % seed} for name, seed in samples.items()}
        write_samples(project.data / f"{split}/0.tar", members)
    return entry


def houses(project, splits):
    for split, samples in splits.items():
        made = [scenes.small_scene(seed) for seed in samples.values()]
        renamed = [
            type(each)(f"{name:011x}", each.house, each.cameras, each.members)
            for name, each in zip(samples, made, strict=True)
        ]
        write_tar(project.data / f"{split}/dataset-0000.tar", renamed)
    return {"recipe": "scenes", "params": {"n_pts": 64}}


def legacy_houses(project, splits):
    for split, samples in splits.items():
        made = [scenes.legacy_record(seed) | {"order_id": str(n)} for n, seed in samples.items()]
        scenes.write_shard(project.data / f"{split}/{split}.sem_v10.shard000-of-001.pkl", made)
    return {"recipe": "scenes"}


def motion(project, splits):
    posteriors.write_encoder(project)
    for split, samples in splits.items():
        folder = project.data / split
        posteriors.write_motion(folder, dict.fromkeys(map(str, samples), 48))
        (folder / "train.txt").rename(folder / f"{split}.txt")
        for name, seed in samples.items():
            clip = np.random.default_rng(seed).normal(size=(48, 263))
            np.save(folder / f"new_joint_vecs/{name}.npy", clip)
    return {"recipe": "posteriors", "params": {"encoder": "my_vae:load", "weights": "vae.pt"}}


def dump(project, splits):
    """Each file has a draw of its own, as when one clip is encoded twice."""
    for split, samples in splits.items():
        for name, seed in samples.items():
            mean = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))
            posteriors.save_sample(project.data / f"{split}/{name}.pt", mean=mean)
    return {"recipe": "posteriors"}


def grid(project, splits):
    states = grids.ocean(30)
    for split, samples in splits.items():
        data = states.isel(time=list(samples.values()))
        data = data.assign_coords(time=states.time[list(samples)])
        grids.write(data, project.data / f"{split}.nc")
    return grids.grid_entry("data/{split}.nc")


def outcomes(project):
    status = project.run("status", "--json").json["pets"]
    return {each["name"]: each for each in (status["failed_build"] or status)["checks"]}


@pytest.mark.parametrize(
    "write", [images, tars, records, texts, houses, legacy_houses, motion, dump, grid]
)
def test_equal_content_under_other_names_is_found_for_every_recipe(project, write):
    splits = {"train": {10: 1, 11: 2, 12: 3, 13: 2}, "test": {20: 4, 21: 3, 22: 5}}
    entry = {"source": "data/{split}", "splits": list(splits)} | write(project, splits)
    project.write_catalog(pets=entry | {"checks": {"leakage": "error", "duplicates": "error"}})
    assert project.try_build().json["pets"]["published"] is False
    found = outcomes(project)
    assert [n for n in found if found[n]["outcome"] == "failed"] == ["leakage", "duplicates"]
    assert "in 1 of their samples" in found["leakage"]["message"]
    assert found["duplicates"]["message"].startswith("1 sample repeats")

    project.write_catalog(pets=entry)
    assert project.build()["built"] == 0
    assert {outcomes(project)[name]["outcome"] for name in ("leakage", "duplicates")} == {"warned"}


def test_latents_repeat_where_the_images_of_their_tars_do(project):
    splits = {"train": {10: 1, 11: 2, 12: 2}, "test": {20: 1, 21: 3}}
    (project.root / "pixels.py").write_text("def load(): return lambda x: (x, x * 0)")
    latents = {"recipe": "posteriors", "from": "images", "params": {"encoder": "pixels:load"}}
    images = tars(project, splits) | {"source": "data/{split}", "splits": list(splits)}
    project.write_catalog(images=images, pets=latents)
    assert project.try_build().status == 0
    found = outcomes(project)
    assert "'20' in test equals '10' in train" in found["leakage"]["message"]
    assert "train: '11' equals '12'" in found["duplicates"]["message"]


@pytest.mark.parametrize(
    ("answer", "outcome", "message"),
    [(None, "passed", "nothing"), ("Odd.", "warned", "Odd."), (False, "failed", "returned False")],
)
def test_a_recipes_check_may_answer_loosely(answer, outcome, message):
    check = release_checks.recipe_checks(lambda tables: answer, {})
    assert (check.outcome, message in check.message) == (outcome, True)


def test_duplicates_are_counted_and_named_across_shards(project):
    project.with_pets()
    for copy in ("cat/009", "dog/003", "dog/008"):
        shutil.copy(project.data / "train/cat/000.jpg", project.data / f"train/{copy}.jpg")
    shutil.copy(project.data / "train/cat/001.jpg", project.data / "train/dog/009.jpg")
    err = project.try_build().err
    assert "4 samples repeat" in err
    assert (
        "train: 'cat/000' equals 'cat/009' and 2 more\n  train: 'cat/001' equals 'dog/009'" in err
    )
    project.set_pets(checks={"duplicates": "off"})
    assert project.try_build().err == ""


def test_a_split_that_shrinks_is_published_only_on_request(project):
    first = project.with_pets(splits=["train", "val"]).build()["version"]
    files = sorted((project.data / "val").glob("*/*"), key=lambda path: path.name)
    for path in files[9:]:
        path.unlink()
    for _ in range(2):
        result = project.try_build()
        assert (result.status, project.release().manifest.version) == (1, first)
    assert "val: from 20 samples to 9" in result.err
    assert "shardyard build pets --allow-shrink" in result.err

    assert project.build("--allow-shrink")["samples"] == 29
    assert project.build()["published"]
    project.set_pets(["train"])
    assert project.build()["samples"] == 20


@given(st.integers(0, 1000), st.integers(1, 10**15), st.booleans())
def test_limits_hold_to_the_sample(thousandths, scale, as_percent):
    typed = f"{Decimal(thousandths) / 10}%" if as_percent else thousandths / 1000
    limit = CheckSettings(max_shrink=typed).max_shrink
    total, allowed = 1000 * scale, thousandths * scale
    for lost, too_many in ((allowed, False), (allowed + 1, True)):
        check = release_checks.not_shrunk("pets", {"a": total}, {"a": total - lost}, limit)
        assert (check.outcome == "failed") == too_many
        assert release_checks.over_budget(lost, total - lost, limit) == too_many


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("checked")).with_pets(2, ["train", "val"])
    project.build()
    write_image(project.data / "val/dog/wide.jpg", size=(99, 16))
    project.build()
    project.set_pets(["train", "val"], checks={"custom": "own_checks:check"})
    return project


def build_with_check(project, body):
    head = "import sys\nimport pyarrow as pa, pyarrow.compute as pc\n"
    (project.root / "own_checks.py").write_text(f"{head}def check(table):\n    {body}\n")
    result = project.try_build()
    assert result.json["pets"]["built"] == 0
    return result


@pytest.mark.parametrize(
    "body",
    [
        "assert table['split'].to_pylist() == ['train'] * 4 + ['val'] * 5",
        "print('noise'); return True",
        "return pc.all(pc.equal(table['height'], 16))",
        "return table['width'].to_numpy().max() == 99",
        "return table['width'].to_numpy() < 100",
    ],
)
def test_a_check_that_agrees_lets_the_release_through(checked, body):
    assert build_with_check(checked, body).json["pets"]["published"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return False", "returned False"),
        ("return 'too few cats'", "own_checks:check failed: too few cats"),
        ("return pc.less(table['width'], 50)", "1 of 9 samples.\n  val: 'dog/wide'"),
        ("return [None] + [True] * 8", "fails for 1 of 9 samples"),
        ("return pc.all(pa.array([], pa.bool_()))", "returned null"),
        ("assert len(table) > 9, 'small'", "raised AssertionError: small ("),
        ("return table['wdith']", "own_checks.py, line 4"),
        ("sys.exit(0)", "raised SystemExit"),
        ("return 1", "returned 1. It should"),
        ("return ''", "It should"),
        ("return []", "It should"),
        ("return [True]", "for each of the 9 samples"),
        ("return table['width']", "It should"),
        ("return table", "It should"),
        ("yield False", "returned <generator"),
        ("return (", "cannot be loaded"),
        ("pass\nimport no_such_module", "No module named 'no_such_module'"),
        ("pass\ndel check", "has no 'check'"),
        ("pass\ncheck = True", "not callable"),
    ],
)
def test_anything_else_blocks_it(checked, body, message):
    result = build_with_check(checked, body)
    assert (result.status, result.json["pets"]["published"]) == (1, False)
    assert message in result.err
    assert "Traceback" not in result.err
