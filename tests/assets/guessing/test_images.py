"""`init` on synthetic trees that are laid out like well-known downloads, as folders and as zips."""

import json
import shutil

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml

from tests.assets.inputs.downloads.server import Server
from tests.assets.recipes.images.sources.building import (
    annotations,
    describe,
    encoded,
    write_tar,
    write_tree,
)
from tests.helpers import Project
from tests.odd_images import HEIC

PETS = "{cat,dog}/1.jpg"
BOTH = {"train": "cat dog", "test": "cat dog"}
BOXES = json.dumps(
    {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}],
        "categories": [],
    }
)


def case(images, expected, texts=None, warns=()):
    """`warns` are words that the warnings must hold. Without any, there must be no warning."""
    return images.split(), texts or {}, expected, warns


CASES = {
    "doubled sets": case(f"{{training_set/training_set,test_set/test_set}}/{PETS}", BOTH),
    "a prefix": case(
        f"{{seg_train/seg_train,seg_test/seg_test}}/{PETS} seg_pred/seg_pred/{{1,2}}.jpg",
        BOTH,
        warns=["seg_pred"],
    ),
    "two prefixes": case(f"{{chest_train,xray_test}}/{PETS}", BOTH),
    "numbered splits": case(
        "train-{1,2}/a.jpg test/b.jpg",
        {"train-1": "-", "train-2": "-", "test": "-"},
        warns=["train-1, train-2 is a split of its own"],
    ),
    "a table of partitions": case(
        "faces/{a,b}.jpg",
        {"train": "- -"},
        {"list_eval_partition.csv": "image_id,partition\na.jpg,0\nb.jpg,2\n"},
        warns=["'partition'"],
    ),
    "camel case": case(f"Data/{{TrainImages,testset}}/{PETS}", BOTH),
    "deep wrappers": case(
        f"My_Set/v2/IMAGES/{{Training,Testing}}/{PETS}", BOTH, {"README.md": "x"}
    ),
    "classes below Images": case(f"Images/{PETS}", {"train": "cat dog"}),
    "a copy inside itself": case(
        f"x/{{,x/}}{{train,test}}/{PETS}", BOTH, {"__MACOSX/x/._train": "x"}, warns=["x/x/"]
    ),
    "a flat test": case(
        f"train_images/{PETS} test_images/test/1.jpg",
        {"train": "cat dog", "test": "-"},
    ),
    "one class in train": case(
        "train/good/1.jpg test/{good,bad}/2.jpg",
        {"train": "good", "test": "bad good"},
        warns=["single class", "good"],
    ),
    "splits within classes": case("{cat,dog}/{train,test}/1.jpg", BOTH),
    "one class": case("cat/{1,2}.jpg", {"train": "cat cat"}, warns=["single class", "cat"]),
    "classes like splits": case(
        "{train_station,test_tube}/1.jpg", {"train": "test_tube train_station"}
    ),
    "the class train": case(
        "{bus,train}/1.jpg", {"train": "bus train"}, warns=["named like splits"]
    ),
    "digits": case("{0,1}/{1,2}.jpg", {"train": "0 0 1 1"}),
    "padded classes": case(
        "{00000,00001}/00000_00001.ppm", {"train": "00000 00001"}, warns=["shards", "00001"]
    ),
    "parts": case("part_{1,2}/a.jpg", {"train": "- -"}, warns=["part_1", "shards"]),
    "numbered files": case("00000/00007.png 01000/01003.png", {"train": "- -"}, warns=["01000"]),
    "classes in batches": case(
        f"batch{{1,2}}/{PETS}", {"train": "cat cat dog dog"}, warns=["batch1"]
    ),
    "variants of classes": case(
        f"{{color,grey}}/{PETS}", {"train": "color color grey grey"}, warns=["class_level: 2"]
    ),
    "img2dataset": case(
        "00000/000000000.jpg 00001/000010000.jpg",
        {"train": "a b"},
        {"00000/000000000.txt": "a", "00001/000010000.txt": "b", "00000.parquet": "x" * 9999},
        warns=["00000.parquet"],
    ),
    "a preview": case(
        "{cat,dog}/{1,2}.jpg cover.png", {"train": "cat cat dog dog"}, warns=["cover"]
    ),
    "masks": case("{images,masks}/a.png", {"train": "-"}, warns=["masks/a.png"]),
    "lora": case(
        "img/{10_cat,5_dog}/1.png",
        {"train": "a b"},
        {"img/10_cat/1.caption": "a", "img/5_dog/1.caption": "b"},
    ),
    "json beside images": case("a.jpg", {"train": "x"}, {"a.txt": "x", "a.json": '{"n": 1}'}),
    "yolo": case(
        "{train,valid}/images/a.jpg",
        {"train": "-", "valid": "-"},
        {"train/labels/a.txt": "0 .5 .5 .1 .1"},
        warns=["train/labels/a.txt"],
    ),
    "boxes in json": case(
        "train/a.jpg", {"train": "-"}, {"train/_annotations.coco.json": BOXES}, ["_annotations"]
    ),
    "a column for each class": case(
        "train/a.jpg",
        {"train": "-"},
        {"train/_classes.csv": "filename, cat, dog\na.jpg, 0, 1\n"},
        warns=["_classes.csv", "'cat'", "task: none"],
    ),
    "ids": case(
        "train/{a0,b7}.jpg test/c1.jpg",
        {"train": "husky pug", "test": "-"},
        {"labels.csv": "id,breed\na0,pug\nb7,husky\n", "sample_submission.csv": "id,breed\nc1,pug"},
        warns=["sample_submission.csv"],
    ),
    "ids below a title": case(
        "train/{a0,b7}.jpg",
        {"train": "husky pug"},
        {"labels.csv": "Exported today;\n\nPhoto no;breed\na0;pug\nb7;husky\n"},
    ),
    "numbers for named classes": case(
        f"train/{PETS} val/a.jpg",
        {"train": "cat dog", "val": "0"},
        {"val.csv": "file,label\na.jpg,0\n"},
        warns=["val.csv (0) are not the names of class folders"],
    ),
    "two spellings of a split": case(
        "{a,b}.jpg",
        {"train": "x y"},
        {"metadata.csv": "file_name,text,split\na.jpg,x,train\nb.jpg,y,\uff54rain\n"},
    ),
    "numbers that both splits use": case(
        "train/{1,2}.png test/{1,2,3}.png",
        {"train": "cat dog", "test": "- - -"},
        {"trainLabels.csv": "id,label\n1,cat\n2,dog\n"},
    ),
    "a table for each split": case(
        "train_images/{a,b}.png test_images/c.png",
        {"train": "0 1", "test": "-"},
        {"train.csv": "id_code,diagnosis\na,0\nb,1\n", "test.csv": "id_code\nc\n"},
        warns=["test.csv"],
    ),
    "a table for both folders": case(
        "train/{a,b}.jpg test/c.jpg",
        {"train": "cat dog", "test": "cat"},
        {"all.csv": "path,label\ntrain/a.jpg,cat\ntrain/b.jpg,dog\ntest/c.jpg,cat\n"},
    ),
    "ids across parts": case(
        "ham_part_1/a.jpg ham_part_2/b.jpg",
        {"train": "mel nv"},
        {"ham.jsonl": '{"image_id": "a", "dx": "nv"}\n{"image_id": "b", "dx": "mel"}'},
    ),
    "captions beside Images": case(
        "Images/a.jpg", {"train": "x"}, {"captions.txt": "image,caption\na.jpg,x\n"}
    ),
    "a table of classes": case(
        "{0..4}.jpg", {"train": "- - - - -"}, {"names.csv": "id,name\n0,a\n1,b\n"}, ["names.csv"]
    ),
    "tiny imagenet": case(
        "tiny/train/{n01,n02}/images/x.JPEG tiny/val/images/val_{0,1}.JPEG tiny/test/images/t.JPEG",
        {"train": "n01 n02", "val": "n02 n02", "test": "-"},
        {
            "tiny/train/n01/n01_boxes.txt": "x.JPEG\t0\t1\t2\t3\n",
            "tiny/val/val_annotations.txt": "val_0.JPEG\tn02\t0\t1\nval_1.JPEG\tn02\t1\t1",
            "tiny/wnids.txt": "n01\nn02\n",
        },
        warns=["wnids.txt"],
    ),
    "ilsvrc": case(
        "ILSVRC/Data/CLS-LOC/{train/n01/a,train/n02/b,val/v1,test/t1}.JPEG",
        {"train": "n01 n02", "val": "-", "test": "-"},
        {
            "ILSVRC/Annotations/CLS-LOC/val/v1.xml": "<annotation/>",
            "ILSVRC/ImageSets/CLS-LOC/val.txt": "v1 1\n",
            "LOC_val_solution.csv": "ImageId,PredictionString\nv1,n01 85 1 499 272\n",
        },
        warns=["LOC_val_solution.csv"],
    ),
    "lists of splits": case(
        "food/images/{pie,soup}/{1,2}.jpg",
        {"train": "pie pie soup", "test": "soup"},
        {"food/meta/train.txt": "pie/1\npie/2\nsoup/1\n", "food/meta/test.txt": "soup/2\n"},
    ),
    "an accent in a split": case(
        "{a,b}.jpg",
        {"train": "x", "evaluation": "y"},
        {"metadata.csv": "file_name,text,split\na.jpg,x,train\nb.jpg,y,évaluation\n"},
    ),
    "labels and captions": case(
        "{a,b}.jpg",
        {"train": "x y"},
        {"metadata.csv": "file_name,label,text\na.jpg,x,one\nb.jpg,y,two\n"},
        warns=["both labels and captions"],
    ),
}


def init_and_build(project, source):
    told = project.run("init", source)
    assert told.status == 0, told.err
    built = project.try_build()
    assert built.status == 0, built.err
    [(name, report)] = built.json.items()
    return told, annotations(project, name), report["version"]


@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_its_zip_give_the_true_splits_and_classes(tmp_path, name):
    images, texts, expected, warns = CASES[name]
    folder = write_tree(tmp_path / "pets", *images, **texts)
    versions = set()
    for source in (folder, shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "pets")):
        told, found, version = init_and_build(Project(tmp_path / f"p{len(str(source))}"), source)
        assert found == expected, told.out
        assert all(word in told.err for word in warns), told.err
        assert warns or not told.err
        assert "unpacked" not in told.out + told.err
        versions.add(version)
    assert len(versions) == 1


def test_it_prints_what_it_found_and_writes_each_guess(project, monkeypatch):
    images, texts, _, _ = CASES["ids"]
    write_tree(project.root / "dogs", *images, **texts)
    monkeypatch.chdir(project.root)
    told = project.run("init", "dogs")
    for words in (
        "train  2 samples, with labels",
        "test   1 sample, with no",
        "2 classes: husky, pug",
    ):
        assert words in told.out
    assert yaml.safe_load(project.catalog.read_text())["datasets"]["dogs"] == {
        "recipe": "images",
        "splits": {"train": {"source": "dogs/labels.csv"}, "test": {"source": "dogs/test"}},
        "params": {
            "task": "classification",
            "image_column": "id",
            "label_column": "breed",
            "image_folder": "dogs/train",
        },
    }


def test_a_table_of_ids_as_the_source(project):
    images, texts, _, _ = CASES["ids"]
    source = write_tree(project.data, *images, **texts) / "labels.csv"
    assert init_and_build(project, source)[1] == {"train": "husky pug"}


def test_a_zip_for_each_split(project):
    for split, images in (("train", f"train/{PETS}"), ("test1", "test1/1.jpg")):
        shutil.make_archive(project.data / split, "zip", write_tree(project.root / split, images))
    assert init_and_build(project, project.data)[1] == {"train": "cat dog", "test1": "-"}


def test_a_parameter_overrides_the_guess(project):
    write_tree(project.data, "part_{1,2}/a.jpg")
    told = project.run("init", project.data, "--param", "class_level=1", "--param", "size=[4, 6]")
    assert (told.status, told.err) == (0, "")
    project.build()
    assert annotations(project, "project") == {"train": "part_1 part_2"}


@pytest.mark.parametrize(
    ("images", "texts", "arguments", "words"),
    [
        ([], {"a.jpg": "<html>", "b.jpg": "<html>"}, [], "would be rejected"),
        (["a.jpg"], {"a.txt": "白い猫".encode("shift_jis")}, [], "would be rejected"),
        (["a.jpg"], {"metadata.csv": "file_name,split\na.jpg,训练\n"}, [], "Rename the split"),
        (["a.jpg"], {"l.csv": "file,split\na.jpg,test\na.jpg,test.\n"}, [], "almost alike"),
        (["a.jpg"], {"metadata.csv": "file_name,text\nb.jpg,x\n"}, [], "`image_folder`"),
        (["a.jpg"], {"a.csv": 'file,text\na.jpg,"x\n'}, [], "quotes"),
        (["a.jpg"], {f"{x}.csv": "file,text\na.jpg,x\n" for x in "xy"}, [], "Both x.csv and y.csv"),
        ([PETS], {"emu/notes.doc": "x"}, [], "emu holds no images"),
        ([PETS], {}, ["--param", "tusk=none"], "Did you mean 'task'"),
        (["a.jpg"], {"l.jsonl": '{"file": "a.jpg", "text": {"q": 1}}'}, [], "`task: none`"),
        ([], {"a/1.dcm": "x"}, [], "It holds a/1.dcm"),
        (
            [],
            {"t.csv": "a,b\nhttp://photos.invalid/a,http://photos.invalid/b\n"},
            [],
            "`url_column`",
        ),
        ([PETS], {}, ["--param", "task"], "NAME=VALUE"),
    ],
)
def test_what_a_build_would_refuse_writes_no_catalog(project, images, texts, arguments, words):
    told = project.run("init", write_tree(project.data, *images, **texts), *arguments)
    assert (told.status, [each.name for each in project.root.iterdir()]) == (2, ["data"])
    assert words in told.err


def test_rejects_that_are_known_are_announced(project):
    write_tree(project.data, "a.jpg", **{"list.csv": "file,text\na.jpg,x\ngone.jpg,y\n"})
    assert "gone.jpg: the file does not exist" in project.run("init", project.data).err


@pytest.mark.parametrize(("limit", "words"), [(11_000, "in 1 of its 3 files"), (9, "too large")])
def test_only_the_first_tars_are_read(project, monkeypatch, limit, words):
    monkeypatch.setattr("shardyard_assets.recipes.images.sources.sampled_access.MAX_BYTES", limit)
    for n in range(3):
        write_tar(project.data / f"{n}.tar", {f"{n}.png": encoded(n), f"{n}.cls": b"%d" % n})
    assert words in project.run("init", project.data).out
    assert project.build()["samples"] == 3


def written_entry(project):
    told = project.run("init", project.data)
    assert told.status == 0, told.err
    [entry] = yaml.safe_load(project.catalog.read_text())["datasets"].values()
    return entry


@pytest.mark.parametrize(
    ("images", "texts", "params"),
    [
        (PETS, {}, {"task": "classification"}),
        ("a.jpg", {}, None),
        ("a.jpg", {"a.txt": "x"}, {"task": "retrieval"}),
        ("a.jpg", {"a.txt": "0 .5 .5 .1 .1"}, None),  # `task` would silence the warning
        (
            "a.jpg",
            {"metadata.csv": "File,Tags\na.jpg,x;y\n"},
            {"task": "multilabel", "image_column": "File", "label_column": "Tags"},
        ),
        (
            "a.jpg",
            {"metadata.csv": "file,caption_1,caption_2\na.jpg,x,y\n"},
            {"task": "retrieval", "image_column": "file"},
        ),
    ],
)
def test_the_task_and_the_columns_are_written(project, images, texts, params):
    write_tree(project.data, images, **texts)
    assert written_entry(project).get("params") == params


def test_the_columns_of_parquet_are_written(project):
    project.data.mkdir()
    pq.write_table(pa.table({"img": [encoded()], "prompt": ["x"]}), project.data / "0.parquet")
    params = {"task": "retrieval", "image_column": "img", "caption_column": "prompt"}
    assert written_entry(project)["params"] == params


def test_an_image_of_each_format_is_tried(project):
    write_tree(project.data, "{0..9}.jpg", **{"4x.heic": HEIC})
    assert "4x.heic: the image is HEIC" in project.run("init", project.data).err


def test_an_entry_with_some_bad_files_builds(project):
    write_tree(project.data, "{10..39}.jpg", **{"17x.jpg": "<html>"})
    assert (
        "1 sample will be rejected, such as train, 17x.jpg" in project.run("init", project.data).err
    )
    [entry] = yaml.safe_load(project.catalog.read_text())["datasets"].values()
    assert entry["checks"] == {"max_rejected": 0.033}  # 1 of 31
    assert "1 rejected" in project.run("build").out


def test_samples_that_were_not_tried_are_counted_and_allowed_for(project, monkeypatch):
    monkeypatch.setattr("shardyard_assets.guessing.trial._MAX_PROBES", 10)
    write_tree(project.data, "{10..46}.jpg", **{"00.jpg": "<html>", "01.jpg": "?", "99.png": ""})
    assert "Not decoded yet: 28 samples" in project.run("init", project.data).out
    assert "3 rejected" in project.run("build").out


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_tables_of_urls_are_proposed_without_a_download(project, suffix):
    server = Server()
    try:
        project.data.mkdir()
        rows = {"page": [f"{server.url}/about"], "URL": [f"{server.url}/a"], "TEXT": ["x"]}
        for name in ("train-0", "train-1", "test-0"):
            write = pq.write_table if suffix == "parquet" else pa.csv.write_csv
            write(pa.table(rows), project.data / f"{name}.{suffix}")
        told = project.run("init", project.data, "--param", "allow_private_urls=true")
        assert "max_rejected" in told.err
        assert not server.requests
    finally:
        server.close()
    [entry] = yaml.safe_load(project.catalog.read_text())["datasets"].values()
    assert entry["params"].items() >= {"url_column": "URL", "caption_column": "TEXT"}.items()
    assert entry["splits"] == {
        "train": {"source": f"{project.data}/train-*.{suffix}"},
        "test": {"source": f"{project.data}/test-0.{suffix}"},
    }


def test_urls_with_no_header_are_built(project):
    server = Server()
    try:
        server.files["/a"] = encoded()
        source = write_tree(project.data, **{"pets.tsv": f"a red bus\t{server.url}/a\n"})
        told = project.run("init", source / "pets.tsv", "--param", "allow_private_urls=true")
        assert (told.status, server.requests) == (0, []), told.err
        project.build()
    finally:
        server.close()
    assert annotations(project) == {"train": "a red bus"}


def test_local_images_are_preferred_to_their_urls(project):
    text = "id,url,label\na0,http://photos.invalid/x,pug\n"
    source = write_tree(project.data, "images/a0.jpg", **{"pets.csv": text}) / "pets.csv"
    assert project.run("init", source).status == 0
    assert "url_column" not in project.catalog.read_text()
    assert "image_column: id" in project.catalog.read_text()


def test_a_folder_of_urls_warns_of_a_test_table_in_train(project):
    server = Server()
    try:
        server.files |= {"/train": encoded(0), "/test": encoded(1)}
        tables = {f"{x}.csv": f"url,text\n{server.url}/{x},x\n" for x in ("train", "test")}
        describe(
            project, write_tree(project.data, **tables), url_column="url", allow_private_urls=True
        )
        assert "enter 'train', from test.csv" in project.try_build().err
    finally:
        server.close()
