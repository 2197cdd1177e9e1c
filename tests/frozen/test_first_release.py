"""Shardyard 0.1.0, run from its wheel on a store that today's code has built."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from shardyard_loaders import Images, Join, Records
from tests.frozen import freeze, sample
from tests.frozen.loaders import assert_resumes
from tests.helpers import REPOSITORY, Project, write_image

WHEEL = Path(__file__).with_name("shardyard-0.1.0-py3-none-any.whl")
VIEWS = {"clean", "odd_notes", "listed_view"}
REFUSED = VIEWS | {"listed", "latents", "pet_latents", "letters", "poems", "half", "gappy"}
REFUSED_STATES = {"buckets", "join", "balanced", "weights", "repeats", "group-by", "per-sample"}
RESUMED_STATES = ["features", "images", "pages", "record-pages", "static"]


def probe(project):
    path = os.pathsep.join(map(str, [WHEEL, REPOSITORY, os.environ["PYTHONPATH"]]))
    command = [sys.executable, "-m", "tests.frozen.probe"]
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=project.root, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    outcomes = json.loads(done.stdout)
    assert outcomes["version"] == "0.1.0"
    return outcomes


def change_a_photo(project):
    """Leave the earlier release of `photos` to its children, and hide those from the catalog."""
    write_image(project.data / "photos/01.png", seed=99)
    assert project.build("photos")["built"] == 1
    project.write_catalog(photos=sample.DATASETS["photos"])


def test_it_refuses_what_it_would_misread_and_its_gc_then_frees_nothing(project):
    sample.write_sources(project)
    sample.build(project)
    freeze.freeze_states(project.root)
    earlier = project.release("photos").ref
    change_a_photo(project)
    state = project.root / "states/images.json"
    state.write_text(state.read_text().replace('"Images", "photos"', f'"Images", "{earlier}"'))
    before = sorted(project.store.glob("datasets/**/*"))

    outcomes = probe(project)
    errors = {name: error for name, error in outcomes["verify"].items() if error}
    assert errors.keys() == REFUSED
    assert all("Upgrade Shardyard" in error for error in [*errors.values(), outcomes["gc"]])
    assert sorted(project.store.glob("datasets/**/*")) == before
    states = outcomes["states"]
    assert {name for name in states if "has format 2" in str(states[name])} == REFUSED_STATES
    assert outcomes["resumed"] == RESUMED_STATES


def test_its_gc_spares_the_features_pages_and_static_fields_that_it_does_not_know(tmp_path):
    frozen = WHEEL.with_name("format-2")
    project = Project(shutil.copytree(frozen, tmp_path / "project"))
    for name in REFUSED:
        shutil.rmtree(project.store / "datasets" / name)
    change_a_photo(project)
    pages = sorted(project.store.rglob("*.pages"))
    assert len(pages) == 2

    assert probe(project)["gc"] is None
    assert len(project.release("photos").dataset.versions()) == 1  # the parent of `hashes` is gone
    assert sorted(project.store.rglob("*.pages")) == pages
    for name in sample.DATASETS.keys() - REFUSED:
        assert project.run("verify", name).status == 0
    for name in ("features", "pages", "record-pages", "levels"):
        assert_resumes(project.root / f"states/{name}.json")
    assert project.run("show", "hashes", "--output", tmp_path / "hashes.png").status == 0

    project.write_catalog(**sample.DATASETS)
    assert project.build("hashes")["built"] == 1
    store = {"store": project.store}
    assert len(Join({"a": Images("photos", **store), "b": Records("hashes", **store)})) == 20
