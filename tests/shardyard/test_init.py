import shutil

import pytest
import yaml

from tests.assets.recipes.images.sources.building import encoded, write_pets, write_tar
from tests.assets.recipes.images.sources.test_caption_files import write_coco, write_karpathy
from tests.assets.recipes.images.sources.test_containers import FORMS, hub_dataset
from tests.helpers import write_image


def in_splits(write):
    return lambda root: [write(root / split) for split in ("train", "test")]


def split_column(root):
    text = "file;label;split\ncat/a.jpg;x;train\ndog/c.1.jpg;y;test\n"
    (write_pets(root) / "metadata.csv").write_text(text)


def listing_a_split(root):
    for split, name in (("train", "cat/a.jpg"), ("test", "dog/c.1.jpg")):
        (write_pets(root) / f"{split}.csv").write_text(f"file,label\n{name},x\n")


def one_metadata(root):
    write_image(root / "train/a.jpg"), write_image(root / "test/b.jpg")
    (root / "metadata.csv").write_text("file_name,text\ntrain/a.jpg,a\ntest/b.jpg,b\n")


def hub_repository(root):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        hub_dataset().to_parquet(root / f"data/{name}.parquet")


def saved(root):
    import datasets

    datasets.DatasetDict(train=hub_dataset(), test=hub_dataset()).save_to_disk(root)


def counted_tars(root):
    write_tar(root / "0.tar", {"a.png": encoded(), "a.cls": b"0"})
    (root / "nshards.txt").write_text("1\n")


CASES = {
    "classes": (write_pets, {"train": 3}),
    "splits": (in_splits(write_pets), {"train": 3, "test": 3}),
    "flat": (lambda root: write_image(root / "a.jpg"), {"train": 1}),
    "captions": (FORMS["captions"], {"train": 1}),
    "listing": (FORMS["listing"], {"train": 1}),
    "split column": (split_column, {"train": 1, "test": 1}),
    "listing a split": (listing_a_split, {"train": 1, "test": 1}),
    "one metadata": (one_metadata, {"train": 1, "test": 1}),
    "coco": (lambda r: [write_coco(r), write_coco(r, "train2017")], {"train": 2, "val": 2}),
    "karpathy": (write_karpathy, {"train": 2, "test": 1, "restval": 1}),
    "parquet": (hub_repository, {"train": 6, "test": 3}),
    "saved": (saved, {"train": 3, "test": 3}),
    "tars": (in_splits(counted_tars), {"train": 1, "test": 1}),
}


def counts(project, source):
    result = project.run("init", source)
    assert result.status == 0, result.err
    project.build()
    return {name: split.samples for name, split in project.release().manifest.splits.items()}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_form_is_recognised_with_its_splits(project, tmp_path, case, packed):
    write, expected = CASES[case]
    write(source := tmp_path / "pets")
    if packed:
        source = shutil.make_archive(source, "zip", tmp_path, "pets")
    assert counts(project, source) == expected


@pytest.mark.parametrize(
    ("case", "name", "expected"),
    [
        ("split column", "metadata.csv", {"train": 1, "test": 1}),
        ("listing a split", "test.csv", {"test": 1}),
        ("parquet", "data/test-*.parquet", {"test": 3}),
        ("splits", "test", {"test": 3}),
    ],
)
def test_a_file_or_a_pattern(project, tmp_path, case, name, expected):
    CASES[case][0](tmp_path / "pets")
    assert counts(project, tmp_path / "pets" / name) == expected


def test_it_adds_to_a_catalog_once(project, tmp_path):
    project.catalog.write_text("# mine\ndatasets:\n  pets: {recipe: images, source: x}\n")
    source = write_pets(tmp_path / "pets")
    project.run("init", source)
    assert "already lists it" in project.run("init", source).out
    assert project.catalog.read_text().startswith("# mine\n")
    assert list(yaml.safe_load(project.catalog.read_text())["datasets"]) == ["pets", "pets_2"]
    assert (project.root / "workspace.yaml").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [("gone", "does not exist"), ("notes", "holds no images"), ("notes/a.xlsx", "as CSV")],
)
def test_what_is_no_source_writes_no_catalog(project, tmp_path, name, words):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.xlsx").write_text("x")
    result = project.run("init", tmp_path / name)
    assert (result.status, project.catalog.exists()) == (2, False)
    assert words in result.err
