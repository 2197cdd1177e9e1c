import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.images.sources.delimited import read_delimited
from tests.assets.recipes.images.sources.building import (
    PET_LABELS,
    PETS,
    build,
    captions,
    failure,
    labels,
    tables,
    write_pets,
)
from tests.helpers import Project, write_image

CLEAN = (
    'file_name,caption\ncat/a.jpg,"a cat, ""Tom"""\ncat/b é.png,"two\nlines"\ndog/c.1.jpg,café\n'
)
CAPTIONS = {"cat/a": ['a cat, "Tom"'], "cat/b é": ["two\\nlines"], "dog/c%2E1": ["café"]}
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def resaved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def with_paths(change):
    return resaved([ROWS[0], *([change(name), text] for name, text in ROWS[1:])])


def listed(project, text, name="list.csv"):
    write_pets(project.data)
    (project.data / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return f"data/{name}"


@pytest.fixture(scope="module")
def clean_version(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("clean"))
    version = build(project, listed(project, CLEAN))["version"]
    assert captions(project) == CAPTIONS
    return version


SAVED = {
    "semicolons.csv": resaved(delimiter=";"),
    "tabs.tsv": resaved(delimiter="\t"),
    "tabs.csv": resaved(delimiter="\t", quoting=csv.QUOTE_ALL),
    "bars.csv": resaved(delimiter="|"),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "excel-unicode.txt": resaved(delimiter="\t").encode("utf-16"),
    "backslashes.csv": with_paths(lambda name: ".\\" + name.replace("/", "\\")),
    "drive.csv": with_paths(lambda name: "C:\\Users\\me\\pets\\" + name.replace("/", "\\")),
    "elsewhere.csv": with_paths(lambda name: f"/home/nobody/pets/{name}"),
    "capitals.csv": CLEAN.replace("file_name,caption", "File Name, CAPTION "),
    "blank.csv": "\n" + CLEAN.replace("\ncat/", "\n\n,\ncat/") + "\n,,\n",
    "title.csv": 'Images,\nExported "today, by me\n\n' + CLEAN,
    "padded.csv": CLEAN.replace(',"two\nlines"', ' ,  "two\nlines"  '),
    "hint.csv": "sep=;\n" + resaved(delimiter=";"),
    "pandas.csv": resaved([["", *ROWS[0]], *([n, *row] for n, row in enumerate(ROWS[1:]))]),
    "reordered.csv": resaved([row[::-1] for row in [ROWS[0], *ROWS[:0:-1]]]),
    "odd-header.csv": CLEAN.replace("file_name", "Bild"),
    "lines.jsonl": "\r\n\r\n".join(json.dumps({"Image": a, "text": b}) for a, b in ROWS[1:]),
    "list.json": json.dumps([{"image": a, "captions": [b]} for a, b in ROWS[1:]], indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_listing_as_people_save_it_gives_the_same_release(project, clean_version, name):
    assert build(project, listed(project, SAVED[name], name))["version"] == clean_version


def test_absolute_paths_give_the_same_release(project, clean_version):
    text = with_paths(lambda name: str(project.data / name))
    assert build(project, listed(project, text))["version"] == clean_version


@given(
    st.lists(st.text(st.sampled_from("ab é,;|\t\"\n'"), max_size=12), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "A title\r\n", "\r\n"]),
)
def test_whatever_the_csv_module_writes_reads_back(texts, separator, quoting, title):
    rows = [[f"{n}.jpg", text] for n, text in enumerate(texts)]
    text = title + resaved([["image", "caption"], *rows], delimiter=separator, quoting=quoting)
    names, found = read_delimited(text, Path("x.csv"), None)
    assert names == ["image", "caption"]
    assert [list(row.values()) for _, row in found] == [[a, b.strip()] for a, b in rows]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("image,caption\ncat/a.jpg,a cat, asleep\n", "line 2 has 3 cells"),
        ('image,caption\ncat/a.jpg,"open\ndog/c.1.jpg,shut\n', "line 2: its quotes"),
        ('image,caption\ncat/a.jpg,"open\ndog/c.1.jpg,5 feet 2"\n', "line 2: its quotes"),
        ("cat/a.jpg,cat\ndog/c.1.jpg,dog\n", "no header row"),
        ("image,breed,age\ncat/a.jpg,tabby,3\n", "unclear which of 'breed', 'age'"),
        ("image,label,class\ncat/a.jpg,x,y\n", "each of 'label', 'class' could be the label"),
        ("image,label,label\ncat/a.jpg,x,y\n", "two columns named 'label'"),
        ("left,right\ncat/a.jpg,dog/c.1.jpg\n", "could be the image"),
        ("image,label,text\ncat/a.jpg,x,y\n", "both labels and captions"),
        ("image,label\nelse/where.jpg,x\n", "Set `image_folder`"),
        ("image,label\ncat/a.jpg,кошка\n".encode("cp1251"), "encoding is unclear"),
        ("image,label\n", "holds nothing"),
    ],
)
def test_what_is_ambiguous_is_named(project, text, words):
    assert words in failure(project, listed(project, text))


def test_tabs_without_quoting_keep_their_quotes(project):
    build(project, listed(project, 'image\tcaption\ncat/a.jpg\t"Hi" he said\n', "a.tsv"))
    assert captions(project) == {"cat/a": ['"Hi" he said']}


def with_labels(*values, header="label"):
    return resaved([["file", header], *zip(PETS, values, strict=True)])


def test_labels_such_as_007_stay_text(project):
    build(project, listed(project, with_labels("007", "7", "1.50")))
    assert tables(project)["classes"] == ["007", "1.50", "7"]
    assert list(labels(project).values()) == ["007", "7", "1.50"]


@pytest.mark.parametrize(
    "values", [("10", "2", "0"), ("10.0", "2.0", "0.0"), ("1.0E+01", "2E+00", "0E+00")]
)
def test_numbers_stay_the_numbers_they_are(project, values):
    build(project, listed(project, with_labels(*values)))
    assert [each["cls"] for each in project.samples().values()] == [b"10", b"2", b"0"]


@pytest.mark.parametrize("gap", ["NaN", "n/a", "#DIV/0!"])
@pytest.mark.parametrize("point", ["", ".0"])
def test_a_gap_among_numbers_is_a_reject_and_no_class(project, gap, point):
    build(project, listed(project, with_labels(f"10{point}", gap, f"2{point}")), rejects=1)
    assert [each["cls"] for each in project.samples().values()] == [b"10", b"2"]
    assert list(project.rejects()) == ["cat/b é.png"]


def test_rejects_are_listed_with_their_rows(project):
    rows = "cat/a.jpg,1\ngone.jpg,0\ncat/b é.png,2\ndog/c.1.jpg,-1\nbad.jpg,0\nbare.jpg,\n,1\n"
    source = listed(project, f"Title\nfile,label\n{rows}")
    (project.data / "bad.jpg").write_text("<html>")
    write_image(project.data / "bare.jpg")
    assert "6 of 7 samples are rejected" in failure(project, source, classes=["cat", "dog"])
    assert sorted(project.rejects().values()) == [
        "it has no label (line 8 of list.csv)",
        "its label -1 is out of range for 2 classes (line 6 of list.csv)",
        "its label 2 is out of range for 2 classes (line 5 of list.csv)",
        "the file does not exist (line 4 of list.csv)",
        "the image is an HTML page, as a failed download leaves; download it again"
        " (line 7 of list.csv)",
        "the row names no image file (line 9 of list.csv)",
    ]
    build(project, source, rejects=1, classes=["cat", "dog"])
    assert labels(project) == {"cat/a": "dog"}


@pytest.mark.parametrize(
    ("text", "params"),
    [
        (with_labels("x; y", "y", "", header="labels"), {}),
        (with_labels("['x', 'y']", '["y"]', "[]"), {}),
        (with_labels("['x' 'y']", "['y']", "[]"), {}),
        (with_labels("x|y", "y", ""), {"task": "multilabel"}),
        (with_labels("x y", "y", "", header="w"), {"label_column": "W", "label_separator": " "}),
        (with_labels("[1, 1]", "[0, 1]", "[0, 0]"), {"classes": ["x", "y"]}),
        (with_labels("[0, 1]", "[1]", "[]"), {"classes": ["x", "y"]}),
        (with_labels("x", "y", "") + "cat/a.jpg,y\n", {"task": "multilabel"}),
    ],
)
def test_several_labels(project, text, params):
    build(project, listed(project, text), **params)
    assert tables(project)["task"] == "multilabel"
    assert list(labels(project).values()) == [["x", "y"], ["y"], []]


def test_classes_0_and_1_beside_single_labels_are_no_vector(project):
    build(project, listed(project, with_labels("0;1", "2", "0", header="labels")))
    assert list(labels(project).values()) == [["0", "1"], ["2"], ["0"]]


def test_vectors_of_two_stay_vectors_beside_a_blank(project):
    source = listed(project, with_labels("1;0", "0;0", "", header="labels"))
    build(project, source, rejects=1, classes=["x", "y"])
    assert list(labels(project).values()) == [["x"], []]
    assert list(project.rejects()) == ["dog/c.1.jpg"]


def test_an_image_listed_twice_gathers_captions_but_not_labels(project):
    build(project, listed(project, "image,caption\ncat/a.jpg,one\n./cat/a.jpg,two\n"))
    assert captions(project) == {"cat/a": ["one", "two"]}
    message = failure(project, listed(project, "image,label\ncat/a.jpg,x\ncat/a.jpg,y\n"))
    assert "listed as 'x' and as 'y'" in message


def test_a_column_of_splits_and_names_without_suffixes(project):
    text = "id,breed,Split\ncat/a,tabby,Train\ndog/c.1,pug,validation\n"
    build(project, listed(project, text), ["train", "val"], image_column="id", label_column="breed")
    assert (labels(project), labels(project, "val")) == ({"cat/a": "tabby"}, {"dog/c%2E1": "pug"})


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_metadata_speaks_for_its_folder_and_unlisted_images_are_counted(project, name):
    import pandas

    write_image(write_pets(project.data) / "unlisted.jpg")
    table = pandas.DataFrame({"file_name": list(PETS), "label": list(PETS.values())})
    writers = {
        "metadata.csv": table.to_csv,
        "metadata.jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "metadata.parquet": table.to_parquet,
    }
    writers[name](project.data / name)
    build(project, "data")
    assert labels(project) == PET_LABELS
    assert "unlisted.jpg" in project.try_build().err


def test_a_file_of_class_names_beside_the_listing_or_named(project):
    source = listed(project, with_labels(2, 0, 0))
    (project.data / "classnames.txt").write_bytes("Ärger \r\nb\r\nc\r\n\r\n".encode("utf-16"))
    build(project, source)
    assert list(labels(project).values()) == ["c", "Ärger", "Ärger"]
    (project.root / "mine.txt").write_text("x\ny\nz")
    build(project, source, classes="mine.txt")
    assert list(labels(project).values()) == ["z", "x", "x"]
    (project.root / "mine.txt").write_text("x\n\ny\nz")
    assert "mine.txt, line 2 is blank" in failure(project, source, classes="mine.txt")
