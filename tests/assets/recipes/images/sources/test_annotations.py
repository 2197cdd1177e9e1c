"""Labels and captions that are absent, odd, or in unusual places."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardyard_assets.previews import generic
from shardyard_assets.previews.sampler import Sampler
from shardyard_loaders import Images, Loader
from tests.assets.recipes.images.sources.building import (
    build,
    captions,
    describe,
    encoded,
    failure,
    labels,
    read_tar,
    tables,
    write_tar,
)
from tests.helpers import write_image

SPLITS = ("train", "test")


def write_parquet(project, name, **columns):
    count = len(next(iter(columns.values())))
    images = {"image": [encoded(len(name) * 10 + n) for n in range(count)]}
    project.data.mkdir(exist_ok=True)
    pq.write_table(pa.table(images | columns), project.data / f"{name}.parquet")


def write_listing(project, name, header, *cells):
    lines = [f"image,{header}"]
    for number, cell in enumerate(cells):
        lines.append(f"{write_image(project.data / f'{name}{number}.png').name},{cell}")
    (project.data / f"{name}.csv").write_text("\n".join(lines), encoding="utf-8")


def warnings_of(project, *arguments, **params):
    describe(project, *arguments, **params)
    result = project.try_build()
    assert result.status == 0, result.err
    return " ".join(result.err.split())


@pytest.mark.parametrize(
    ("train", "test", "params"),
    [
        ({"label": [0, 1]}, {"label": [-1, -1]}, {}),
        ({"label": ["a", "b"]}, {"label": ["?", "-1"]}, {"task": "classification"}),
        ({"label": [0, 1]}, {"label": [None, None]}, {}),
        ({"label": [0, 1], "age": [3, 4]}, {"age": [3, 4]}, {}),
        ({"breed": ["a", "b"]}, {"id": [3, 4]}, {"label_column": "breed"}),
        ({"labels": [["a"], ["a", "b"]]}, {"labels": [[], []]}, {}),
        ({"labels": [[0, 1, 1], [1, 0, 0]]}, {"labels": [[-1] * 3] * 2}, {}),
        ({"text": ["a", "b"]}, {"text": ["", None]}, {}),
    ],
)
def test_a_split_without_annotations_is_published_without_them(project, train, test, params):
    write_parquet(project, "train", **train), write_parquet(project, "test", **test)
    role, noun = ("text", "captions") if "text" in train else ("label", "labels")
    said = warnings_of(project, "data/{split}.parquet", SPLITS, **params)
    assert f"The split 'test' has no {noun}, and is published without them" in said
    assert not {"-1", "?"} & {*tables(project)["classes"]}
    assert role in Images("pets", "train", store=project.store)[0]
    [batch] = Loader(Images("pets", "test", store=project.store), 2, workers=0)
    assert batch.keys() == {"key", "image"}
    assert not project.stale()


@pytest.mark.parametrize("train", [[0, 1], [[0], [0, 2]]])
def test_an_unlabelled_split_is_drawn_and_exported(project, train):
    write_parquet(project, "train", label=train), write_parquet(project, "test", label=[-1, -1])
    build(project, "data/{split}.parquet", SPLITS)
    drawing = generic.draw(Sampler(project.release(), "test"))
    assert [row[1] for row in drawing.table.rows] == ["", ""]
    assert list(tables(project)["class_counts"]) == ["train"]
    exported = project.run("export", "pets", project.root / "out")
    assert "'test' has no labels" in exported.out + exported.err
    assert {name[-4:] for name in read_tar(project.root / "out/test/0.tar")} == {".png"}


def test_a_placeholder_that_names_a_class_is_a_label(project):
    write_parquet(project, "train", label=[-1, 1]), write_parquet(project, "test", label=[-1])
    build(project, "data/{split}.parquet", SPLITS, classes=["-1", "1"])
    assert list(labels(project, "test").values()) == ["-1"]
    write_parquet(project, "train", label=["none", "a"])
    write_parquet(project, "test", label=["none"])
    build(project, "data/{split}.parquet", SPLITS)
    assert list(labels(project, "test").values()) == ["none"]


def test_a_column_that_no_split_has_or_only_some_files_have_is_an_error(project):
    write_parquet(project, "train", breed=["a"]), write_parquet(project, "test", id=[1])
    said = failure(project, "data/{split}.parquet", SPLITS, label_column="bread")
    assert "Did you mean 'breed'" in said
    write_parquet(project, "train-2", id=[1]), write_parquet(project, "test", breed=["a"])
    said = failure(project, "data/{split}*.parquet", SPLITS, label_column="breed")
    assert "train-2.parquet has no column 'breed'" in said


@pytest.mark.parametrize(
    ("header", "cell", "empty", "task"),
    [
        ("label,breed", ",pug", "label", "none"),
        ("labels,text", ",a pug", "labels", "retrieval"),
        ("label,Caption", "pug,", "Caption", "classification"),
        ("caption", "", "caption", "none"),
    ],
)
def test_a_column_with_no_values_is_named(project, header, cell, empty, task):
    write_listing(project, "a", header, cell, cell)
    assert f"The column '{empty}' has no values" in warnings_of(project, "data/a.csv")
    assert tables(project)["task"] == task
    wanted = "classification" if "label" in empty else "retrieval"
    assert f"The column '{empty}' has no values" in failure(project, "data/a.csv", task=wanted)


@pytest.mark.parametrize("one", ["\uff11", "\u0661", "\u200e1", "1\u200b"])
def test_a_digit_of_another_script_or_with_an_invisible_mark_keeps_its_value(project, one):
    write_listing(project, "a", "label", one, "0", "12")
    build(project, "data/a.csv")
    assert [each["cls"] for each in project.samples().values()] == [b"1", b"0", b"12"]


@pytest.mark.parametrize("odd", ["l", "1.0", "01", "²"])
def test_any_other_odd_cell_among_numbers_is_named(project, odd):
    write_listing(project, "a", "label", "0", odd, "12")
    assert f"but not '{odd}' (line 3 of a.csv)" in warnings_of(project, "data/a.csv")


@pytest.mark.parametrize("cells", [("09", "10", "11"), ("cat", "747", "dog")])
def test_padded_numbers_and_a_number_among_names_are_not_odd(project, cells):
    write_listing(project, "a", "label", *cells)
    assert "Most labels" not in warnings_of(project, "data/a.csv")


@pytest.mark.parametrize("more", [{}, {"0.json": b"{}", "1.json": b"{}"}])
def test_a_caption_with_a_line_break_is_whole_unless_the_tar_is_a_retrieval_set(project, more):
    members = {"0.png": encoded(0), "0.txt": b"Sunset\n\nover the harbour\n"} | more
    write_tar(project.data / "train/0.tar", members | {"1.png": encoded(1), "1.txt": b"A bus"})

    def texts(data, **options):
        return [(each["text"], each["texts"]) for each in Images(data, **options)]

    build(project, "data/train", max_count=1)
    assert texts("pets", store=project.store) == texts(project.data / "train")
    assert texts("pets", store=project.store)[0][0] == "Sunset\n\nover the harbour"
    by_line = build(project, "data/train", captions_per_line=True)["version"]
    assert texts("pets", store=project.store)[0] == ("Sunset", ["Sunset", "over the harbour"])
    (project.data / "dataset_type.txt").write_text("Retrieval\n")
    assert build(project, "data/train")["version"] == by_line


@pytest.mark.parametrize(
    "params",
    [
        {"image_column": "input.png", "caption_column": "outputs.txt"},
        {"image_column": ".Input.PNG", "caption_column": "OUTPUTS.txt"},
        {"caption_column": "outputs.txt"},
        {"image_column": "input.png", "caption_column": "prompt"},
    ],
)
def test_members_with_dots_are_read_when_they_are_named(project, params):
    members = {}
    for n in range(2):
        members |= {f"s{n}.input.png": encoded(n), f"s{n}.outputs.txt": b"caption %d" % n}
        members |= {f"s{n}.meta.json": json.dumps({"prompt": f"caption {n}"}).encode()}
    write_tar(project.data / "0.tar", members)
    build(project, "data", **params)
    assert captions(project) == {"s0": ["caption 0"], "s1": ["caption 1"]}
    assert project.samples()["s1"]["json"] == members["s1.meta.json"]


def test_members_that_are_not_used_are_named(project):
    vector = io.BytesIO()
    np.save(vector, np.array([0, 1, 1], np.float32))
    members = {"0.png": encoded(), "0.json": b"{}", "0.tags.npy": vector.getvalue()}
    write_tar(project.data / "0.tar", members | {"0.alt.txt": b"a"})
    assert "The members 'alt.txt', 'tags.npy' of" in warnings_of(project, "data")
    assert "The members 'alt.txt' of" in warnings_of(project, "data", label_column="tags.npy")
    assert labels(project) == {"0": ["1", "2"]}
    for wrong in ("image_column", "caption_column"):
        said = failure(project, "data", **{wrong: "text"})
        assert "has a member 'text'" in said
        assert "'alt.txt'" in said


CELLS = {
    "images": lambda data, name: [{"bytes": data, "path": None}],
    "frames": lambda data, name: [data],
    "image": lambda data, name: base64.b64encode(data).decode(),
    "b64": lambda data, name: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "wrapped": lambda data, name: base64.encodebytes(data),
    "uri": lambda data, name: "data:image/jpeg;base64," + base64.b64encode(data).decode(),
    "where": lambda data, name: f"images/{name}",
    "files": lambda data, name: [name],
}


@pytest.mark.parametrize("column", CELLS)
def test_parquets_images_in_a_list_or_as_text(project, column):
    images = {f"{n}.jpg": encoded(n, "JPEG") for n in range(2)}
    (project.data / "images").mkdir(parents=True)
    for name, data in images.items():
        (project.data / "images" / name).write_bytes(data)
    rows = {column: [CELLS[column](data, name) for name, data in images.items()]}
    (project.data / "data").mkdir()
    rows |= {"text": ["a", "b"], "score": [1, 2]}
    pq.write_table(pa.table(rows), project.data / "data/a.parquet")
    build(project, "data/data/a.parquet")
    found = [(each["jpg"], each["json"]) for each in project.samples().values()]
    assert found == [(images["0.jpg"], b'{"score": 1}'), (images["1.jpg"], b'{"score": 2}')]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("https://example.org/a.jpg", "holds a URL"),
        ({"src": "https://example.org/a"}, "holds a URL"),
        ([encoded(0), encoded(1)], "holds a list of 2 images"),
        ([[1, 2], [3, 4]], "holds a list of numbers"),
        (encoded(0).hex() * 3, "neither an image in base64 nor a file name"),
    ],
    ids=range(5),
)
def test_a_column_without_one_image_a_row_is_refused_by_what_it_holds(project, cell, cause):
    write_parquet(project, "a", image=[cell], text=["a"])
    assert cause in failure(project, "data/a.parquet", rejects=1)


def test_a_row_with_several_images_among_others_is_a_reject(project):
    write_parquet(project, "a", image=[[encoded(0)], [encoded(1)] * 2, []], text=list("abc"))
    assert build(project, "data/a.parquet", rejects=1)["samples"] == 1
    assert "a list of 2 images" in project.rejects()["a/000000001"]
