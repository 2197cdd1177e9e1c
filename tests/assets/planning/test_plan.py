"""Only what changed is rebuilt, and everything that changed is."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import Project, write_image

# An audit hook sees every `open` of the process, by whatever function.
WATCHED = """
import sys
from shardyard.cli import main
data = sys.argv.pop()
def watch(event, arguments):
    if event == "open" and str(arguments[0]).startswith(data):
        print("opened", arguments[0], file=sys.stderr)
sys.addaudithook(watch)
main()
"""


def files_opened_by_a_build(project):
    options = ["--no-dagster", "--engine", "inline", "--json"]
    command = [sys.executable, "-c", WATCHED, "build", *options, project.data]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)
    return [line.removeprefix("opened ") for line in done.stderr.splitlines() if "opened" in line]


def test_a_first_build_reads_each_image_once_and_a_second_reads_nothing(project):
    project.with_pets()
    write_image(project.data / "coco/val/a.jpg")
    captions = project.data / "coco/captions_val.json"
    document = {"images": [{"id": 1, "file_name": "a.jpg"}]}
    captions.write_text(json.dumps(document | {"annotations": [{"image_id": 1, "caption": "x"}]}))
    project.write_catalog(
        pets={"recipe": "images", "source": "data/train", "params": {"max_count": 6}},
        coco={"recipe": "images", "source": str(captions)},
    )
    images = sorted(map(str, project.data.rglob("*.jpg")))
    assert sorted(n for n in files_opened_by_a_build(project) if n.endswith(".jpg")) == images
    assert files_opened_by_a_build(project) == []
    os.utime(images[3], (1, 1))
    assert project.build("pets")["built"] == 0
    assert files_opened_by_a_build(project) == []


def test_plan_creates_nothing(project):
    assert set(project.with_pets().stale().values()) == {"it is new"}
    assert not project.store.exists()


def test_the_same_data_elsewhere_gets_the_same_version_and_bytes(project, tmp_path):
    first = project.with_pets(splits=["train", "test"]).build()
    other = Project(tmp_path / "elsewhere")
    shutil.copytree(project.data, other.data, copy_function=shutil.copyfile)
    other.set_pets(["test", "train"], checks={"leakage": "off", "max_rejected": 0.5})
    assert other.build("--engine", "local", "--workers", "2") == first
    tars = [[path.read_bytes() for path in each.shard_files()] for each in (project, other)]
    assert tars[0] == tars[1]


def test_a_moved_source_rebuilds_nothing(project):
    first = project.with_pets().build()
    project.data.rename(project.root / "moved")
    project.set_pets(source="moved/{split}")
    second = project.build()
    assert (second["version"], second["built"]) == (first["version"], 0)
    assert project.release().split("train").source == f"{project.root}/moved/train"


def test_one_new_file_rebuilds_at_most_three_shards(project):
    assert project.with_pets(each=40).build()["built"] > 15
    for number in range(6):
        write_image(project.data / f"train/cat/{number * 7:03d}b.jpg")
        report = project.build()
        assert 1 <= report["built"] <= 3
        assert report["samples"] == 81 + number


def test_a_rewrite_that_keeps_size_and_time_is_seen(project):
    path = write_image(project.with_pets().data / "train/cat/x.bmp", seed=1)
    first, before = project.build(), path.stat()
    write_image(path, seed=2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert list(project.stale().values()) == ["the content of its source changed"]
    assert project.build()["version"] != first["version"]


def test_undoing_a_change_brings_back_its_shards_and_version(project):
    first = project.with_pets().build()
    write_image(project.data / "train/cat/new.jpg")
    project.build()
    (project.data / "train/cat/new.jpg").unlink()
    assert project.build() == first | {"built": 0, "reused": first["built"]}


def test_the_plan_says_why(project):
    shards = project.with_pets().build()["built"]
    project.set_pets(revision=2)
    assert list(project.stale().values()) == ["revision went from 0 to 2"] * shards
    project.set_pets(params={"max_count": 6, "classes": ["dog", "cat"]})
    assert list(project.stale().values()) == ["the dataset's classes changed"] * shards
    project.set_pets(params={"max_count": 6, "templates": ["a {c}"]})
    assert project.stale() == {}
    (project.data / "train/dog/009.jpg").unlink()
    [reason] = project.stale().values()
    assert reason.startswith("its samples went from")
    assert reason in project.run("plan").out


@pytest.mark.parametrize(
    ("pattern", "damage", "reason"),
    [
        ("shards/*/data.tar", os.unlink, "data.tar is missing"),
        ("shards/*/index.arrow", lambda path: os.truncate(path, 10), "index.arrow is missing"),
        ("records/*/*.json", os.unlink, "record is missing"),
        ("records/*/*.json", lambda path: os.truncate(path, 10), "record in the store is damaged"),
    ],
)
def test_damage_in_the_store_is_seen_and_repaired(project, pattern, damage, reason):
    first = project.with_pets().build()
    samples = project.samples()
    damage(next((project.store / "datasets/pets").glob(pattern)))
    [found] = project.stale().values()
    assert reason in found
    assert project.build() == first | {"built": 1, "reused": first["built"] - 1}
    assert project.samples() == samples


def test_a_damaged_cache_of_hashes_costs_only_time(project):
    first = project.with_pets().build()
    (project.store / "datasets/pets/sources/hashes.arrow").write_bytes(b"rubbish")
    assert project.build() == first | {"built": 0, "reused": first["built"]}
