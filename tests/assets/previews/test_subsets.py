"""Previews of views, and of the samples that `show --key` and `--where` find."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from shardyard_assets.orchestration.release_metadata import release_metadata
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.releases.querying import find_where
from shardyard_store.formats.records import arrow_file
from tests.assets.previews.test_previews import PAINTS, look, paint, where
from tests.assets.recipes.view.viewing import build, view, write_records
from tests.every_recipe import DATASETS, with_every_recipe
from tests.helpers import Project


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("painted"))
    for split in ("train", "test"):
        paint(project, {"blue": 5, "green": 5, "red": 5}, split)
    base = {"recipe": "images", "source": "data/{split}", "splits": ["train", "test"]}
    columns = {"text": "'this is ' || key", "tenth": "label / 10"}
    project.write_catalog(
        base=base | {"params": {"max_count": 4}}, it=view(where="label > 0", columns=columns)
    )
    build(project)
    return project


def colours(picture):
    return {name for name, colour in PAINTS.items() if len(where(picture, colour)[0])}


def test_a_view_shows_its_own_samples_and_columns(painted):
    preview = look(painted)
    assert colours(preview.drawing.picture) == {"green", "red"}
    assert len(preview.drawing.table.rows) == 10
    assert preview.drawing.table.rows[-1] == ["red/4", "red: this is red/4", "8x8", "0.2"]
    assert 'Images("it@' in "".join(preview.code.split())
    shown = release_metadata(painted.release("it"), None)
    assert shown["preview"].value.startswith("![samples]")
    assert "not shown" not in shown


@pytest.mark.parametrize(
    ("ref", "flags", "expected", "count"),
    [
        ("base", ["--key", "blue/3", "--key", "red/0"], {"blue", "red"}, 4),
        ("it", ["--key", "green/4"], {"green"}, 2),
        ("it", ["--where", "tenth > 0.15 and split = 'test'"], {"red"}, 5),
    ],
)
def test_a_search_draws_what_matches_in_any_split(painted, tmp_path, ref, flags, expected, count):
    result = painted.run("show", ref, *flags, "--output", tmp_path / "a.png")
    assert result.status == 0, result.err
    assert colours(Image.open(tmp_path / "a.png").convert("RGB")) == expected
    assert result.out.count("8x8") == count


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--key", "red/0", "--key", "blue/1"], "leaves out 'blue/1' (cause: where)"),
        (["--key", "pink/1"], "no sample with the key 'pink/1'"),
        (["--where", "label = 0"], "No sample of it@"),
        (["--where", "tent > 0"], "Did you mean 'tenth'?"),
        (["--key", "red/0", "--where", "true"], "not both"),
    ],
)
def test_a_search_that_finds_nothing_says_why(painted, tmp_path, flags, said):
    result = painted.run("show", "it", *flags, "--output", tmp_path / "a.png")
    assert (result.status, (tmp_path / "a.png").exists()) == (2, False)
    assert said in result.err


def test_records_are_found_in_batches_of_any_sizes(project, monkeypatch):
    monkeypatch.setattr(arrow_file, "_BATCH_BYTES", 2000)
    lengths = np.random.default_rng(0).integers(1, 20, 200) ** 2
    rows = {f"k{n:03d}": {"n": n, "run": [n] * int(size)} for n, size in enumerate(lengths)}
    base = write_records(project, "base", rows, per_tar=120)
    project.write_catalog(base=base, it=view(where="n % 3 = 0", columns={"next": "n + 1"}))
    build(project)
    release = project.release("it")
    for matches, step in ((None, 3), (find_where(release, "n % 2 = 0"), 6)):
        found = Sampler(release, "train", matches).records(["n", "run"], 1000)
        assert [(r["n"], r["run"][0], len(r["run"]), r["next"]) for r in found] == [
            (n, n, lengths[n], n + 1) for n in range(0, 200, step)
        ]
    assert look(project).drawing.table.rows[-1][::2] == ["next", "1 to 199, mean 100"]


def test_a_search_of_features_shows_their_images(painted, tmp_path):
    (painted.root / "redness.py").write_text(
        "def load():\n    return lambda batch: {'red': batch['image'][:, 0, 0, 0]}\n"
    )
    params = "{model: 'redness:load', size: 8}"
    with open(painted.catalog, "a") as file:
        file.write(f"  scores: {{recipe: features, from: it, params: {params}}}\n")
    build(painted, "scores")
    result = painted.run("show", "scores", "--where", "red > 9", "--output", tmp_path / "a.png")
    assert colours(Image.open(tmp_path / "a.png").convert("RGB")) == {"red"}
    assert len(re.findall(r"this is red/\d +8x8 +250 +0.2", result.out)) == 10
    assert "Records(" in result.out


def test_one_sample_of_any_recipe_is_drawn_by_its_key(project, tmp_path):
    build(with_every_recipe(project))
    for name in DATASETS:
        sql = "select key from samples order by key desc limit 1"
        [row] = json.loads(project.run("query", name, sql, "--json").out)
        result = project.run("show", name, "--key", row["key"], "--output", tmp_path / "a.png")
        assert result.status == 0, result.err
        assert re.search(rf"Matches:\n.*\n  \w+ +{re.escape(row['key'])} +1\n", result.out), name
