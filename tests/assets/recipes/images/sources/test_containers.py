"""Tables, tars and archives."""

import gzip
import io
import json
import os
import re
import shutil
import stat
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import webdataset

from tests.assets.recipes.images.sources.building import (
    build,
    captions,
    describe,
    encoded,
    failure,
    labels,
    snapshot,
    tables,
    write_pets,
    write_tar,
)
from tests.assets.recipes.images.sources.test_caption_files import write_coco, write_karpathy
from tests.helpers import write_image

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")


def hub_dataset(numbers=(1, 0, 1), names=("zebra", "ant"), paths=True):
    import datasets

    images = [{"bytes": encoded(n), "path": f"{n}.png" if paths else None} for n in range(3)]
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=list(names))}
    return datasets.Dataset.from_dict(
        {"img": images, "label": numbers}, datasets.Features(features)
    )


def test_parquet_and_saved_datasets_keep_bytes_and_class_order(project):
    import datasets

    hub_dataset().to_parquet(project.data / "hub/data/train-00000-of-00001.parquet")
    hub_dataset((0, 0, 0)).to_parquet(project.data / "hub/data/test-00000-of-00001.parquet")
    write_image(project.data / "hub/preview.png", size=(2, 2))
    splits = {"train": hub_dataset(), "test": hub_dataset((0, 0, 0))}
    datasets.DatasetDict(splits).save_to_disk(project.data / "saved")
    version = build(project, "data/hub", splits)["version"]
    assert tables(project)["classes"] == ["zebra", "ant"]
    assert labels(project) == {"0": "ant", "1": "zebra", "2": "ant"}
    assert set(labels(project, "test").values()) == {"zebra"}
    assert project.samples()["2"]["png"] == encoded(2)
    assert build(project, "data/saved", splits)["version"] == version


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["ant", "zebra", "emu"], [b"0", b"1", b"0"]), (["Zebra", "Ameise"], [b"1", b"0", b"1"])],
)
def test_given_classes_reorder_or_rename_the_sources(project, classes, expected):
    hub_dataset().to_parquet(project.data / "a.parquet")
    build(project, "data/a.parquet", classes=classes)
    assert [each["cls"] for each in project.samples().values()] == expected


def test_rows_without_ids_and_labels_out_of_range(project):
    hub_dataset((1, -1, None), paths=False).to_parquet(project.data / "a.parquet")
    build(project, "data", rejects=1)
    assert labels(project) == {"a/000000000": "ant"}
    assert sorted(project.rejects().values()) == [
        "it has no label (row 2 of a.parquet)",
        "its label -1 is out of range for 2 classes (row 1 of a.parquet)",
    ]


def test_files_that_disagree_on_classes(project):
    hub_dataset().to_parquet(project.data / "a.parquet")
    hub_dataset(names=("ant", "zebra")).to_parquet(project.data / "b.parquet")
    assert "name different classes" in failure(project, "data/*.parquet")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_plain_table_whole_and_cut_short(project, name):
    table = pa.table({"id": [5, 6], "blob": [encoded(0), encoded(1)], "text": [["a", "b"], ["c"]]})
    write = pa.parquet.write_table if name.endswith("t") else pa.feather.write_feather
    write(table, project.root / name)
    build(project, name)
    assert captions(project) == {"5": ["a", "b"], "6": ["c"]}
    os.truncate(project.root / name, 500)
    assert f"{name} is truncated or damaged" in failure(project, name)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_webdataset_tars_with_class_names_beside_them(project, suffix):
    (project.data / "train").mkdir(parents=True)
    for shard in range(2):
        with webdataset.TarWriter(str(project.data / f"train/{shard}{suffix}")) as tar:
            tar.write({"__key__": f"s{shard}", "png": encoded(shard), "cls": 1 - shard})
    (project.data / "classnames.txt").write_text("zebra\nant\n")
    (project.data / "zeroshot_classification_templates.txt").write_text("an {c}\n")
    build(project, "data/{split}")
    assert labels(project) == {"s0": "ant", "s1": "zebra"}
    assert tables(project)["templates"] == ["an {c}"]
    assert project.samples()["s1"]["png"] == encoded(1)


def test_tars_out_of_order_with_repeated_keys_and_a_lost_member(project):
    members = {"0.jpg": encoded(0), "1.JPG": encoded(1), "0.txt": b"a\nb", "1.txt": b"c"}
    write_tar(project.data / "x.tar", members | {"._0.jpg": b"junk"})
    write_tar(project.data / "y.tar", {"0.jpg": encoded(2), "1.txt": b"alone"})
    build(project, "data/{x,y}.tar", rejects=1)
    assert captions(project) == {"x/0": ["a", "b"], "x/1": ["c"]}
    assert list(project.rejects()) == ["y.tar/0.jpg", "y.tar/1"]


def test_repeated_keys_are_told_apart_by_the_whole_name_of_their_tar(project):
    for number in range(2):
        members = {"0.png": encoded(number), "0.cls": b"%d" % number}
        write_tar(project.data / f"pets.train.{number}.tar", members)
    build(project, "data/*.tar")
    assert labels(project) == {"pets%2Etrain%2E0/0": "0", "pets%2Etrain%2E1/0": "1"}


def test_labels_in_json_and_npy_members(project):
    vector = io.BytesIO()
    np.save(vector, np.array([0, 1, 1, 0], np.float32))
    meta = json.dumps({"breed": "pug", "caption": "a pug", "url": "x"}).encode()
    write_tar(project.data / "a.tar", {"0.png": encoded(), "0.npy": vector.getvalue()})
    write_tar(project.data / "b.tar", {"0.png": encoded(), "0.json": meta})
    build(project, "data/a.tar")
    assert (labels(project), len(tables(project)["classes"])) == ({"0": ["1", "2"]}, 4)
    build(project, "data/b.tar")
    assert captions(project) == {"0": ["a pug"]}
    build(project, "data/b.tar", label_column="breed")
    assert labels(project) == {"0": "pug"}
    assert "has a member 'bread'" in failure(project, "data/b.tar", label_column="bread")


def test_a_missing_shard_of_a_counted_layout(project):
    for number in (0, 2):
        write_tar(
            project.data / f"{number}.tar", {f"{number}.png": encoded(), f"{number}.cls": b"0"}
        )
    (project.data / "nshards.txt").write_text("3\n")
    assert "counts 3 shards" in failure(project, "data")


def with_listing(root):
    (write_pets(root / "images").parent / "labels.csv").write_text("file,label\ncat/a.jpg,x\n")


def with_captions(root):
    write_image(root / "a.jpg").with_suffix(".txt").write_text("a caption")


FORMS = {
    "classes": write_pets,
    "captions": with_captions,
    "listing": with_listing,
    "coco": lambda root: write_coco(root, "train2017"),
    "karpathy": write_karpathy,
    "parquet": lambda root: hub_dataset().to_parquet(root / "a.parquet"),
    "tars": lambda root: write_tar(root / "0.tar", {"a.png": encoded(), "a.cls": b"0"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_archive_gives_the_release_of_its_folder(project, form):
    FORMS[form](project.data)
    version = build(project, "data")["version"]
    for kind, top in (("zip", "data"), ("gztar", "."), ("tar", "data")):
        root = project.root if top == "data" else project.data
        archive = shutil.make_archive(project.root / "packed", kind, root, top)
        assert build(project, archive)["version"] == version


def test_splits_inside_an_archive_which_only_a_build_unpacks(project):
    write_pets(project.data / "train"), write_image(project.data / "valid/emu/z.jpg")
    describe(
        project, shutil.make_archive(project.root / "a", "xztar", project.data), ["train", "val"]
    )
    assert "must unpack a.tar.xz" in project.run("plan").out
    assert not project.store.exists()
    project.build()
    assert labels(project, "val") == {"emu/z": "emu"}
    assert not project.stale()


@pytest.mark.parametrize("name", ["../out.jpg", "cat/../../out.jpg", "..\\out.jpg", "ABSOLUTE"])
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_member_that_leaves_the_folder_is_refused(project, kind, name):
    members = {"cat/a.png": encoded(), name.replace("ABSOLUTE", f"{project.root}/out.jpg"): b"x"}
    write_tar(project.root / "a.tar", members)
    with zipfile.ZipFile(project.root / "a.zip", "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    assert "leaves the folder" in failure(project, f"a.{kind}")
    assert not [path for path in snapshot(project.root.parent) if path.endswith((".jpg", ".png"))]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, "zip"])
def test_links_are_followed_only_inside(project, kind):
    def archive(target):
        if kind == "zip":
            with zipfile.ZipFile(project.root / "a.zip", "w") as packed:
                packed.writestr("cat/a.png", encoded())
                link = zipfile.ZipInfo("dog/b.png")
                link.external_attr = stat.S_IFLNK << 16
                packed.writestr(link, f"../{target}")
            return "a.zip"
        with tarfile.open(write_tar(project.root / "a.tar", {"cat/a.png": encoded()}), "a") as tar:
            link = tarfile.TarInfo("dog/b.png")
            link.type, link.linkname = kind, "../" * (kind == tarfile.SYMTYPE) + target
            tar.addfile(link)
        return "a.tar"

    build(project, archive("cat/a.png"))
    assert labels(project) == {"cat/a": "cat", "dog/b": "dog"}
    assert "leaves the folder" in failure(project, archive("../mine.png"))


def test_a_listing_in_an_archive_reaches_no_file_outside(project):
    mine = write_image(project.root / "mine.jpg")
    write_tar(project.root / "a.tar", {"a.csv": f"file,label\n{mine},x\n".encode()})
    assert "lies outside the archive" in failure(project, "a.tar")


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "samples.tar.gz"])
def test_an_archive_that_unpacks_beyond_the_limit(project, name):
    members = {"a.png": encoded() + bytes(3_000_000)}
    with zipfile.ZipFile(project.root / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", members["a.png"])
    write_tar(project.root / "a.tar.gz", members, "w:gz")
    write_tar(project.root / "samples.tar.gz", members | {"a.cls": b"0"}, "w:gz")
    assert "more than the limit of 1,000,000 bytes" in failure(project, name, max_unpacked="1MB")
    assert sum(map(len, snapshot(project.store).values())) < 10_000
    assert build(project, name, max_unpacked="4MB")["samples"] == 1


@pytest.mark.parametrize("keep", [100, 512, 1024, 1100, 1536, 2048])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_archive_cut_anywhere_is_never_a_smaller_release(project, keep, pack):
    path = write_tar(project.root / "a.tar", {"cat/a.png": encoded(0), "dog/b.png": encoded(1)})
    path.write_bytes(pack(path.read_bytes()[:keep]))
    assert re.search(r"a\.tar is (truncated|not a tar)", failure(project, path))


def test_a_tar_that_ends_before_its_last_caption(project):
    members = {"0.png": encoded(0), "0.txt": b"a", "1.png": encoded(1), "1.txt": b"b"}
    os.truncate(write_tar(project.root / "a.tar", members), 6 * 512)
    assert "Its last key, '1', lacks '1.txt'" in failure(project, "a.tar")


@pytest.mark.parametrize("form", [*FORMS, "archive"])
def test_a_build_with_nothing_to_do_reads_no_source_bytes(project, form, opened_files):
    if form == "archive":
        shutil.make_archive(project.data / "a", "zip", write_pets(project.root / "loose"))
    else:
        FORMS[form](project.data)

    def read_by(action):
        opened_files.clear()
        action()
        return [
            x for x in list(opened_files) if x.startswith(f"{project.data}/") and os.path.isfile(x)
        ]

    assert read_by(lambda: build(project, "data"))
    assert not read_by(project.build)


@pytest.fixture(scope="module")
def opened_files():
    opened, listening = [], [True]

    def note(event, arguments):
        if listening and event == "open":
            opened.append(str(arguments[0]))

    sys.addaudithook(note)
    yield opened
    listening.clear()
