import os
from unittest.mock import ANY

import pytest

from tests.assets.recipes.images.sources.building import build, labels, snapshot, tables, write_pets
from tests.assets.recipes.images.sources.test_caption_files import write_coco

CONFIG = ".huggingface.yaml"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def export(project, out, *flags, status=0):
    result = project.run("export", "pets", out, *flags)
    assert result.status == status, result.err
    return result.out + result.err


def test_the_layout_keeps_keys_and_boundaries(project, out):
    project.with_pets(splits=("train", "test")).build()
    export(project, out)
    expected = {
        "classnames.txt": b"cat\ndog\n",
        "zeroshot_classification_templates.txt": b"a photo of a {c}.\n",
    }
    for split in ("train", "test"):
        shards = project.shard_files(split=split)
        assert len(shards) > 1
        expected[f"{split}/nshards.txt"] = b"%d\n" % len(shards)
        expected |= {f"{split}/{n}.tar": path.read_bytes() for n, path in enumerate(shards)}
    assert snapshot(out) == expected | {CONFIG: ANY}


def test_again_it_removes_what_is_stale_and_nothing_else(project, out):
    project.with_pets().build()
    export(project, out, "--link")
    stored = {path: path.read_bytes() for path in project.shard_files()}
    assert (out / "train/0.tar").samefile(next(iter(stored)))
    mine = {"notes.txt", "train/2024.tar", "train/01.tar", "train/old.tar", "other/0.tar"}
    (out / "other").mkdir()
    for name in mine:
        (out / name).write_text("mine")
    build(project, write_coco(project.root / "coco"))
    said = export(project, out)
    assert "--num_workers 1" in said
    assert "--task zeroshot_retrieval" in said
    assert set(snapshot(out)) == mine | {
        CONFIG,
        "dataset_type.txt",
        "train/0.tar",
        "train/nshards.txt",
    }
    assert stored == {path: path.read_bytes() for path in stored}


def test_a_shard_of_rejects_alone_is_left_out(project, out):
    os.truncate(write_pets(project.data) / "cat/a.jpg", 10)
    build(project, "data", rejects=1, max_count=1, templates=[])
    assert "gives no zeroshot_classification_templates.txt" in export(project, out)
    assert set(snapshot(out)) == {
        CONFIG,
        "classnames.txt",
        "train/nshards.txt",
        "train/0.tar",
        "train/1.tar",
    }


@pytest.mark.parametrize("flags", [(), ("--link",)])
def test_a_damaged_shard_leaves_the_earlier_export(project, out, flags):
    project.with_pets().build()
    export(project, out)
    before = snapshot(out)
    last = project.shard_files()[-1]
    last.write_bytes(last.read_bytes()[::-1])
    assert "does not match its checksum" in export(project, out, *flags, status=1)
    assert snapshot(out) == before


def test_it_writes_to_no_source_store_or_file(project):
    project.with_pets().build()
    assert "holds the source" in export(project, project.data, status=2)
    assert "within the source" in export(project, project.data / "train/out", status=2)
    assert "inside the store" in export(project, project.store / "x", status=2)
    assert "Cannot write to" in export(project, project.catalog, status=1)


@pytest.mark.parametrize("params", [{}, {"task": "multilabel"}, {"image_format": "raw"}])
def test_an_export_is_a_source(project, out, params):
    build(project, write_pets(project.data), classes=["dog", "cat", "emu"], **params)
    before = project.samples(), tables(project), labels(project)
    export(project, out)
    build(project, out / "{split}", image_format=params.get("image_format", "keep"))
    assert (project.samples(), tables(project), labels(project)) == before
