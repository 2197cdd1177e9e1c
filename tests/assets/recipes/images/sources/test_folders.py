import os
import shutil
import unicodedata

import pytest

from tests.assets.recipes.images.sources.building import (
    PET_LABELS,
    build,
    captions,
    describe,
    failure,
    labels,
    tables,
    write_pets,
    write_tree,
)
from tests.helpers import write_image


def test_odd_names_and_clutter_are_ordinary(project):
    names = ["Track 2.0 (Clean).JPG", "22.0/1.1.png", "a.left.png", "x.jpg", "x.png", "100%.jpg"]
    for name in names:
        write_image(project.data / "cat" / name)
    write_image(project.data / unicodedata.normalize("NFD", "Müller/ñ.jpeg"))
    write_image(project.data / "__background__/0.jpg")
    for clutter in (".DS_Store", "cat/._x.jpg", "__MACOSX/cat/x.jpg", "cat/Thumbs.db"):
        (project.data / clutter).parent.mkdir(parents=True, exist_ok=True)
        (project.data / clutter).write_bytes(b"junk")
    build(project, "data")
    assert sorted(labels(project).values()) == ["Müller", "__background__", *["cat"] * 6]
    assert labels(project)["Müller/ñ"] == "Müller"


def test_classes_are_the_sorted_names_of_all_splits(project):
    for name in ("train/10/a.jpg", "train/2/a.jpg", "test/007/a.jpg", "test/2/b.jpg"):
        write_image(project.data / name)
    build(project, "data/{split}", ["train", "test"])
    assert tables(project)["classes"] == ["007", "10", "2"]
    assert labels(project, "test") == {"007/a": "007", "2/b": "2"}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: os.truncate(data / "cat/a.jpg", 700), ["cat/a.jpg", "truncated"]),
        (lambda data: (data / "emu").mkdir(), ["emu", "holds no images"]),
        (lambda data: write_image(data / "loose.jpg"), ["loose.jpg", "no class folder"]),
        (shutil.rmtree, ["data", "does not exist"]),
    ],
)
def test_bad_input_is_named_and_the_release_stays(project, spoil, words):
    version = build(project, write_pets(project.data))["version"]
    spoil(project.data)
    message = failure(project, project.data)
    assert all(word in message for word in words), message
    assert project.release().manifest.version == version


def test_splits_are_not_taken_for_classes(project):
    write_pets(project.data / "train"), write_pets(project.data / "test")
    assert "look like splits" in failure(project, "data")


def test_a_split_that_wraps_a_folder_of_its_own_name_is_told_its_source(project):
    write_pets(project.data / "train/train")
    assert "data/train/train." in failure(project, "data/{split}")


@pytest.mark.parametrize("pattern", ["data/*", "data/*/*"])
def test_a_pattern_gives_what_its_folder_gives(project, pattern):
    version = build(project, write_pets(project.data))["version"]
    assert build(project, pattern)["version"] == version


def test_a_table_about_something_else_does_not_hide_the_classes(project):
    (write_pets(project.data) / "counts.csv").write_text("class,images\ncat,2\ndog,1\n")
    build(project, "data")
    assert labels(project) == PET_LABELS


def test_a_flat_folder_is_unlabelled(project):
    write_image(project.data / "a.jpg"), write_image(project.data / "b.png")
    build(project, "data")
    assert tables(project) == {"task": "none", "classes": [], "templates": []}
    assert {key: list(sample) for key, sample in project.samples().items()} == {
        "a": ["jpg"],
        "b": ["png"],
    }


def test_captions_beside_images_in_any_encoding(project):
    texts = {
        "a.txt": "café\r\n\r\nsecond \r\n".encode("utf-8-sig"),
        "b.TXT": "café".encode("utf-16"),
        "c.jpg.txt": "café\n".encode("cp1252"),
        "d.txt": "one\u2028caption".encode(),
        "README.txt": b"about",
    }
    for name in "abcd":
        write_image(project.data / f"{name}.jpg")
    for name, text in texts.items():
        (project.data / name).write_bytes(text)
    build(project, "data")
    expected = {"a": ["café", "second"], "b": ["café"], "c": ["café"], "d": ["one\\ncaption"]}
    assert captions(project) == expected
    (project.data / "c.jpg.txt").write_text("new")
    assert project.build()["built"] == 1
    assert captions(project)["c"] == ["new"]


def test_a_caption_without_its_image_and_the_reverse_are_rejects(project):
    write_image(project.data / "a.jpg"), write_image(project.data / "bare.jpg")
    (project.data / "a.txt").write_text("a"), (project.data / "gone.txt").write_text("b")
    build(project, "data", rejects=1)
    assert project.rejects() == {
        "bare.jpg": "it has no caption",
        "gone.txt": "no image belongs to this caption",
    }


def test_a_label_column_that_no_split_reads_is_named(project):
    write_pets(project.data / "train")
    write_tree(project.data / "val", "x.png", **{"all.csv": "image,kind\nx.png,cat\n"})
    for splits, is_named in ((["train"], True), (["train", "val"], False)):
        describe(project, "data/{split}", splits, label_column="kind")
        result = project.try_build()
        assert (result.status, "`label_column` is 'kind'" in result.err) == (0, is_named)
