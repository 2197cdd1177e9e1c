"""A catalog written by hand is followed, and what looks wrong in it is named."""

import shutil

import pytest

from tests.assets.recipes.images.sources.building import (
    annotations,
    build,
    captions,
    describe,
    encoded,
    failure,
    labels,
    pixels,
    write_tar,
    write_tree,
)

PETS = "{cat,dog}/1.jpg"


def warnings(project, source="data", *arguments, **params):
    describe(project, source, *arguments, **params)
    result = project.try_build()
    assert result.status == 0, result.err
    return "\n".join(line for line in result.err.splitlines() if line.startswith("warning"))


@pytest.mark.parametrize(
    ("images", "words", "confirmation"),
    [
        (f"photos/{PETS}", "single class, the folder 'photos'", {"class_level": 1}),
        (f"Images/{PETS}", "Images (cat, dog) are not read as classes", {"task": "none"}),
        ("{bus,car,train}/1.jpg", "named like splits: train", {"class_level": 1}),
        ("{bus,car,Test}/1.jpg", "1 of those in", {"class_level": 1}),
        ("{2021-01-01,2021-01-02}/1.jpg", "named like shards", {"class_level": 1}),
        ("{ab/ab12f3,c0/c09911}.jpg", "named like shards", {"class_level": 1}),
        ("{images,masks}/1.jpg", "parts of a dataset", {"class_level": 1}),
    ],
)
def test_doubtful_classes_are_warned_of_until_confirmed(project, images, words, confirmation):
    write_tree(project.data, images)
    assert words in warnings(project)
    version = project.release().manifest.version
    assert not warnings(project, **confirmation)
    assert project.release().manifest.version == version


@pytest.mark.parametrize("folder", ["test", "seg_test", "Validation Data"])
def test_held_out_images_that_enter_train(project, folder):
    write_tree(project.data, f"{{cat,dog}}/{{seg_train,{folder}}}/1.jpg")
    assert f"2 of those in {project.data} lie in {folder}" in warnings(project)


def test_two_spellings_of_a_class_are_warned_of(project):
    write_tree(project.data, f"train/{PETS}", "test/{Cat,dog}/2.jpg")
    assert "'Cat' and 'cat'" in warnings(project, "data/{split}", ["train", "test"])
    assert not warnings(project, "data/{split}", ["train", "test"], classes=["Cat", "cat", "dog"])


def test_held_out_tars_that_enter_train(project):
    for n, name in enumerate(("train", "test", "more")):
        write_tar(project.data / f"{name}.tar", {f"{n}.png": encoded(n), f"{n}.cls": b"0"})
    assert "images enter 'train', from test.tar" in warnings(project)


def test_a_tar_for_each_class_is_named(project):
    for n in range(2):
        write_tar(project.data / f"n0144076{n}.tar", {f"{n}.JPEG": encoded(n)})
    assert "n01440760.tar, n01440761.tar" in warnings(project)


def test_splits_of_any_name_are_picked_from_an_archive_and_named_in_a_folder(project):
    write_tree(project.data, f"train_set/train_set/{PETS}", "test_set/{cat,emu}/2.jpg")
    assert "look like splits, not classes: test_set, train_set" in failure(project, "data")
    build(project, shutil.make_archive(project.root / "a", "zip", project.data), ["train", "test"])
    assert annotations(project) == {"train": "cat dog", "test": "cat emu"}


def test_a_path_in_an_archive(project):
    version = build(project, write_tree(project.data, f"x/train/{PETS}") / "x/{split}")["version"]
    shutil.make_archive(project.root / "a", "gztar", project.data)
    for source in ("a.tar.gz/x/{split}", "a.tar.gz/x/train/*", "*.tar.gz/x/train"):
        assert build(project, source)["version"] == version
    assert f"does not exist: {project.root}/a.tar.gz/y." in failure(project, "a.tar.gz/y")
    assert "leaves its archive" in failure(project, "a.tar.gz/../data")


def test_a_folder_named_like_an_archive_is_a_folder(project):
    write_tree(project.root / "a.zip", f"train/{PETS}")
    assert build(project, "a.zip/{split}")["samples"] == 2


def test_a_table_of_ids_beside_the_source_is_named(project):
    write_tree(project.data, "train/{a0,b7}.jpg", **{"y.csv": "id,x\na0,p\nb7,q\n", "z.csv": "a,b"})
    message = warnings(project, "data/{split}")
    assert ("y.csv, which names them" in message, "z.csv" in message) == (True, False)
    assert not warnings(project, "data/{split}", task="none")


def test_a_rare_kind_of_skipped_file_is_named_first(project):
    write_tree(project.data, PETS, **{f"cat/{n}.xml": "x" for n in range(5)}, **{"z.mat": "x"})
    assert "z.mat" in warnings(project)


def test_two_kinds_of_caption_files(project):
    write_tree(project.data, "a.jpg", **{"a.txt": "tags", "a.CAPTION": "a sentence"})
    assert "a.CAPTION" in warnings(project)
    assert captions(project) == {"a": ["tags"]}
    build(project, "data", caption_column="caption")
    assert captions(project) == {"a": ["a sentence"]}


def test_boxes_are_not_silently_captions(project):
    write_tree(project.data, "a.jpg", **{"a.txt": "0 0.5 0.5 0.1 0.2\n3 0.1 0.1 0.1 0.1\n"})
    assert "only numbers" in warnings(project)


@pytest.mark.parametrize(
    ("images", "rows"),
    [
        ("Images/{a,b}.jpg", "a.jpg b.jpg"),
        ("IMAGES/{a,b}.jpg", "images/a.jpg images/b.jpg"),
        ("Cat/a.jpg dog/B.JPG", "cat/a.jpg dog/b.jpg"),
        ("data/JPEGImages/{a,b}.bmp masks/{a,b}.bmp", "a b"),
        ("train_x/{a,b}.jpg test_x/{a,b}.jpg", "a.jpg b.jpg"),
        ("train/{a,b}.jpg", "../input/dogs/train/a.jpg ../input/dogs/train/b.jpg"),
    ],
)
def test_a_listings_images_are_found_however_it_spells_their_folder(project, images, rows):
    first, second = rows.split()
    write_tree(project.data, *images.split(), **{"l.csv": f"file,label\n{first},x\n{second},y\n"})
    build(project, "data/l.csv")
    wanted = write_tree(project.root / "wanted", images.split()[0])
    [sample] = [x for key, x in project.samples().items() if labels(project)[key] == "x"]
    assert (pixels(sample) == pixels(next(wanted.rglob("a.*")))).all()


def test_a_name_that_two_folders_hold_is_ambiguous(project):
    write_tree(project.data, "{left,right}/a.jpg", **{"l.csv": "file,label\na.jpg,x\n"})
    assert "could be left/a.jpg or right/a.jpg" in failure(project, "data/l.csv")


def test_a_mask_never_stands_in_for_a_missing_image(project):
    rows = "file,label\na.png,x\nb.png,y\n"
    write_tree(project.data, "Photos/a.png", "masks/{a,b}.png", **{"l.csv": rows})
    build(project, "data/l.csv", rejects=1)
    assert list(project.rejects()) == ["b.png"]


@pytest.mark.parametrize("separator", ["\t", ",", " ", "   "])
def test_a_listing_with_no_header_row(project, separator):
    rows = f"a b.jpg{separator}x\r\nc.jpg{separator}y\r\n"
    write_tree(project.data, "{a b,c}.jpg", **{"l.txt": rows})
    assert "`header`" in failure(project, "data/l.txt")
    build(project, "data/l.txt", header=["image", "label"])
    assert labels(project) == {"a b": "x", "c": "y"}
