"""Results are carried over by sample. Each release is compared with one built from nothing."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from shardyard_loaders import Posteriors
from tests import posteriors
from tests.features import PETS, build, seen, write_captioned, write_catalog, write_model
from tests.helpers import REPOSITORY, Project, write_classes, write_image
from tests.posteriors import records

PIXELS = "def load():\n    return lambda pixels: (pixels, pixels * 0)\n"
CAPTIONS = {f"{n:02d}": f"caption {n}" for n in range(12)}
SUMS = """{"sum": [each.sum((1, 2)) / 7 for each in batch["image"]]}"""
LATENTS = {"recipe": "posteriors", "from": "pets", "params": {"encoder": "pixels:load"}}


def computed(project, name):
    """Build the parents, then `name`. Return what its model saw, which the plan must foretell."""
    for parent in ("pets", "view"):
        if f"\n  {parent}:" in project.catalog.read_text():
            project.build(parent)
    planned = project.run("plan", name, "--json").json[name]["computed"]
    assert project.build(name)["computed"] == planned
    return planned


def assert_as_if_fresh(project, name):
    version = project.release(name).manifest.version
    shutil.rmtree(project.store / "datasets" / name)
    assert project.build(name)["version"] == version


@pytest.fixture
def captioned(project):
    write_captioned(project.data, CAPTIONS)
    (project.root / "pixels.py").write_text(PIXELS)
    return project


def test_a_new_caption_encodes_one_text_and_no_image(captioned):
    write_model(captioned, """{"said": [text.upper() for text in batch["text"]]}""")
    write_catalog(captioned, inputs=["text"], more={"latents": LATENTS})
    assert (computed(captioned, "features"), computed(captioned, "latents")) == (12, 12)
    seen(captioned)
    write_captioned(captioned.data, {"05": "another"})
    assert (computed(captioned, "features"), computed(captioned, "latents")) == (1, 0)
    assert seen(captioned) == ["05"]
    assert records(captioned, "features")["05"]["said"] == "ANOTHER"
    assert records(captioned)["05"]["captions"] == ["another"]
    for name in ("features", "latents"):
        assert_as_if_fresh(captioned, name)

    write_captioned(captioned.data, {"06": "changed"})
    captioned.build("pets")
    assert "The model would see 1 sample." in captioned.run("plan", "features").out
    assert "the model saw 1 sample" in captioned.run("build", "features", "--no-dagster").out


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_samples_are_found_in_whatever_shard_they_lay(captioned, dtype):
    write_model(captioned, SUMS)
    more = {"latents": LATENTS | {"params": LATENTS["params"] | {"dtype": "float16"}}}
    assert build(captioned, dtype=dtype, more=more).status == 0
    seen(captioned)
    write_captioned(captioned.data, {"new": "a new one"})
    write_image(captioned.data / "03.png", seed=1)
    write_catalog(captioned, PETS | {"params": {"max_count": 7}}, dtype=dtype, more=more)
    assert (computed(captioned, "features"), computed(captioned, "latents")) == (2, 2)
    assert seen(captioned) == ["03", "new"]
    for name in ("features", "latents"):
        assert_as_if_fresh(captioned, name)


def test_a_view_that_moves_samples_and_replaces_their_text(captioned):
    write_model(captioned, """{"said": batch["text"]}""")

    def set_view(share, text):
        view = {"recipe": "view", "from": "pets", "params": {"columns": {"text": text}}}
        view["splits"] = {"train": {}, "val": {"from": "train", "share": share}}
        keys = {"from": "view", "splits": ["train", "val"], "checks": {"max_shrink": 1}}
        more = {"view": view | {"checks": keys["checks"]}, "latents": LATENTS | keys}
        write_catalog(captioned, keys=keys, inputs=["text"], more=more)

    set_view(0.3, "text")
    assert (computed(captioned, "features"), computed(captioned, "latents")) == (12, 12)
    before = len(records(captioned, split="val"))
    set_view(0.7, "if(key = '02', 'two' || chr(10) || 'lines', text)")
    assert (computed(captioned, "features"), computed(captioned, "latents")) == (1, 0)
    assert len(records(captioned, split="val")) > before
    for name, field in {"features": "said", "latents": "captions"}.items():
        found = records(captioned, name) | records(captioned, name, "val")
        assert found["02"][field] in ("two\nlines", ["two\nlines"])
        assert_as_if_fresh(captioned, name)


@pytest.mark.parametrize(
    "change",
    [
        {"parent": PETS | {"params": {"size": 8}}},
        {"parent": PETS | {"params": {"image_format": "jpg"}}},
        {"keys": {"revision": 2}},
        {"args": {"scale": 2}},
        {"size": 8},
        {"body": SUMS.replace("7", "9")},
    ],
)
def test_nothing_is_carried_from_other_pixels_or_another_model(captioned, change):
    write_model(captioned, SUMS)
    assert build(captioned, more={"latents": LATENTS}).status == 0
    change = dict(change)
    write_model(captioned, change.pop("body", SUMS))
    write_catalog(captioned, more={"latents": LATENTS}, **change)
    assert computed(captioned, "features") == 12
    assert computed(captioned, "latents") == (12 if "parent" in change else 0)


def test_a_damaged_result_is_computed_again(captioned):
    write_model(captioned, SUMS)
    assert build(captioned, PETS | {"params": {}}).status == 0
    [path] = captioned.shard_files("features", name="records.arrow")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    write_captioned(captioned.data, {"new": "a new one"})
    assert captioned.try_build().json["features"]["computed"] == 13
    assert_as_if_fresh(captioned, "features")


def test_a_release_of_format_1_is_carried_over(tmp_path):
    project = Project(shutil.copytree(REPOSITORY / "tests/frozen/format-1", tmp_path / "project"))
    before = records(project)
    assert project.run("gc", "--keep", "0", "--grace", "0").status == 0
    some = next((project.data / "pets/cat").glob("00*"))
    write_image(project.data / "pets/cat/zz.png", size=Image.open(some).size)
    project.catalog.write_text(project.catalog.read_text().replace("max_count: 4", "max_count: 9"))
    count = computed(project, "latents")
    after = records(project)
    assert count == len(after.keys() - before.keys()) < 3
    for key in before:
        assert torch.equal(before[key]["latent"], after[key]["latent"])


def test_a_motion_clip_keeps_its_latents_when_its_captions_change(project):
    model = posteriors.write_encoder(project)
    posteriors.write_motion(project.data, {"a": 80, "b": 120})
    posteriors.set_motion(project)
    assert computed(project, "latents") == 2
    segment = "it turns.#it/PRON turn/VERB#1.0#4.0\n"
    (project.data / "texts/b.txt").write_text(posteriors.WHOLE.replace("walks", "runs") + segment)
    assert computed(project, "latents") == 1
    found = records(project)
    assert (found["b"]["captions"], found["b"]["frames"]) == (["a person runs."], 120)
    posteriors.assert_moments(found["b"], posteriors.encoded_alone(model, project.data, "b"))
    assert len(Posteriors("latents", store=project.store)) == 3


def test_equal_keys_of_two_splits_are_not_confused(project):
    for split in ("train", "val"):
        write_classes(project.data / split, each=2, suffix="png")
    write_model(project, SUMS)
    splits = {"splits": ["train", "val"]}
    assert build(project, PETS | {"source": "data/{split}"} | splits, splits).status == 0
    (project.data / "train").rename(project.data / "swap")
    (project.data / "val").rename(project.data / "train")
    (project.data / "swap").rename(project.data / "val")
    assert computed(project, "features") == 0
    assert_as_if_fresh(project, "features")


def test_results_are_carried_over_in_a_bucket(bucket, tmp_path):
    project = Project(tmp_path / "project", store=f"{bucket.url}/store")
    write_captioned(project.data, CAPTIONS)
    (project.root / "pixels.py").write_text(PIXELS)
    write_model(project, """{"all": [each / 2 for each in batch["image"]]}""")
    assert build(project, dtype="bfloat16", more={"latents": LATENTS}).status == 0
    write_image(project.data / "03.png", seed=1)
    assert (computed(project, "features"), computed(project, "latents")) == (1, 1)
    for key, record in records(project, "features").items():
        pixels = torch.tensor(np.array(Image.open(project.data / f"{key}.png"))).permute(2, 0, 1)
        torch.testing.assert_close(record["all"], (pixels / 2).bfloat16(), rtol=0, atol=0)
