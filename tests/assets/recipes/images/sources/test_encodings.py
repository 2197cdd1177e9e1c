"""Text that is not Unicode: the `encoding` parameter, and the warning when it is unset."""

import io
import json
import tarfile
import zipfile

import pytest

from tests.assets.recipes.images.sources.building import (
    build,
    captions,
    describe,
    encoded,
    failure,
    labels,
    write_tar,
)
from tests.helpers import write_image

WORD = "żółw"
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"image_id": 1, "caption": WORD}],
}
KARPATHY = {"images": [{"filename": "a.png", "sentences": [{"raw": WORD}]}]}


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


# By form: the files beside data/a.png, of which the first is not Unicode, and the parameters.
FORMS = {
    "csv": ({"list.csv": f"image,label\na.png,{WORD}\n"}, {}),
    "jsonl": ({"list.jsonl": as_json({"image": "a.png", "text": WORD})}, {}),
    "coco": ({"captions.json": as_json(COCO)}, {}),
    "karpathy": ({"dataset.json": as_json(KARPATHY)}, {}),
    "caption file": ({"a.txt": WORD}, {}),
    "classes beside": ({"classnames.txt": WORD, "list.csv": "image,label\na.png,0"}, {}),
    "classes named": ({"x.txt": WORD, "a.csv": "image,label\na.png,0"}, {"classes": "data/x.txt"}),
    "tar txt": ({"a.txt": WORD}, {}),
    "tar cls": ({"a.cls": WORD}, {}),
    "tar json": ({"a.json": as_json({"caption": WORD})}, {}),
}


def annotation(project):
    sample = project.samples()["a"]
    return sample["txt"].decode() if "txt" in sample else labels(project)["a"]


def warnings(project):
    result = project.try_build()
    assert result.status == 0, result.err
    return [line for line in result.err.splitlines() if "Unicode" in line]


@pytest.mark.parametrize("form", FORMS)
def test_every_build_warns_until_the_encoding_is_named(project, form):
    texts, params = FORMS[form]
    files = {name: text.encode("cp1250") for name, text in texts.items()} | {"a.png": encoded()}
    if form.startswith("tar"):
        write_tar(project.data / "0.tar", files)
    else:
        project.data.mkdir()
        for name, content in files.items():
            (project.data / name).write_bytes(content)
    describe(project, "data", **params)
    for _ in ("first build", "from the cache"):
        [warning] = warnings(project)
        assert all(x in warning for x in (next(iter(texts)), "cp1252", "`encoding`")), warning
    assert annotation(project) == "¿ó³w"
    describe(project, "data", encoding="windows-1250", **params)
    assert not warnings(project)
    assert annotation(project) == WORD


def test_one_warning_covers_all_splits_and_only_affected_shards_are_rebuilt(project):
    for name, encoding in {"train/a": "cp1250", "train/b": "utf-8", "test/c": "cp1250"}.items():
        write_image(project.data / f"{name}.png").with_suffix(".txt").write_text(WORD, encoding)
    describe(project, "data/{split}", ["train", "test"], max_count=1)
    [warning] = warnings(project)
    assert "1 more file is not Unicode" in warning
    report = build(project, "data/{split}", ["train", "test"], max_count=1, encoding="cp1250")
    assert (report["built"], report["reused"]) == (2, 1)
    assert captions(project) == {"a": [WORD], "b": [WORD]}


def test_an_unrelated_table_gives_no_warning(project):
    write_image(project.data / "cat/a.png")
    (project.data / "prices.csv").write_text("drink,price\ncafé,2\n", "cp1252")
    describe(project, "data")
    assert not warnings(project)


def test_text_that_cannot_be_decoded_points_to_the_parameter(project):
    write_image(project.data / "a.png").with_suffix(".txt").write_text("白い猫", "shift_jis")
    assert "a.txt is not Unicode, and could not be decoded" in failure(project, "data")
    (project.data / "list.csv").write_text("image,label\na.png,кошка\n", "cp1251")
    assert "line 2 is not UTF-8" in (message := failure(project, "data/list.csv"))
    assert "`encoding`" in message
    build(project, "data/list.csv", encoding="cp1251")
    assert labels(project) == {"a": "кошка"}


def write_archive(path, names, encoding):
    """The names are stored in `encoding`, with nothing in the archive to say so."""
    if path.suffix == ".tar":
        with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, encoding=encoding) as tar:
            for seed, name in enumerate(names):
                info = tarfile.TarInfo(name)
                info.size = len(encoded(seed))
                tar.addfile(info, io.BytesIO(encoded(seed)))
        return
    stored = [name.encode(encoding) for name in names]
    placeholders = [str(n).rjust(len(name), "x") for n, name in enumerate(stored)]
    with zipfile.ZipFile(path, "w") as archive:
        for seed, name in enumerate(placeholders):
            archive.writestr(name, encoded(seed))
    content = path.read_bytes()
    for placeholder, name in zip(placeholders, stored, strict=True):
        content = content.replace(placeholder.encode(), name)
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_member_names(project, name):
    expected = {"猫/a": "猫", "狗/b": "狗"}  # in GBK, the first is also valid UTF-8
    write_archive(project.root / name, [f"{key}.png" for key in expected], "gbk")
    describe(project, name)
    for _ in ("first build", "already unpacked"):
        [warning] = warnings(project)
        assert name in warning
    describe(project, name, encoding="gbk")
    assert not warnings(project)
    assert labels(project) == expected

    write_archive(project.root / name, [f"{key}.png" for key in expected], "utf-8")
    assert project.build()["built"] == 0
    describe(project, name)
    assert not warnings(project)
    assert labels(project) == expected


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_member_names_that_are_not_in_the_named_encoding(project, name):
    write_archive(project.root / name, ["café/a.png", "thé/b.png"], "cp1252")
    assert "Correct `encoding`" in failure(project, name, encoding="utf-8")


@pytest.mark.parametrize("name", ["cp9999", "base64", "", "iso-2022-jp"])
def test_an_unusable_encoding_is_refused(project, name):
    assert "encoding" in failure(project, "data", status=2, encoding=name)


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_classes_whose_names_hold_the_byte_of_a_backslash_never_merge(project, name):
    write_archive(project.root / name, ["表紙/a.png", "表面/b.png"], "shift_jis")
    assert "backslash may be half of a character" in failure(project, name)
    build(project, name, encoding="shift_jis")
    assert labels(project) == {"表紙/a": "表紙", "表面/b": "表面"}


def test_a_backslash_after_a_western_word_separates_folders(project):
    write_archive(project.root / "a.zip", ["café\\a.png", "thé\\b.png"], "cp437")
    build(project, "a.zip")
    assert labels(project) == {"café/a": "café", "thé/b": "thé"}


def test_labels_that_differ_in_the_byte_of_a_space_never_merge(project):
    rows = "image,label\n" + "a.png,cat_š\nb.png,cat_šá\n"
    write_image(project.data / "a.png"), write_image(project.data / "b.png")
    (project.data / "list.csv").write_text(rows, "cp852")
    assert "two of its labels would become one" in failure(project, "data")
    build(project, "data", encoding="cp852")
    assert labels(project) == {"a": "cat_š", "b": "cat_šá"}


def test_labels_that_a_spreadsheet_saved_as_question_marks_are_warned_of(project):
    write_image(project.data / "a.png")
    (project.data / "list.csv").write_bytes("image,label\na.png,小猫\n".encode("cp1252", "replace"))
    describe(project, "data")
    assert "classes may have merged: ??" in project.try_build().err


def test_a_class_folder_whose_name_is_not_unicode_is_warned_of(project):
    for name in ("caf\udce9", "caf\udce8"):
        write_image(project.data / name / "a.png")
    describe(project, "data")
    [warning] = warnings(project)
    assert "caf\\xe8" in warning
    assert sorted(labels(project).values()) == ["caf\\xe8", "caf\\xe9"]


def test_iso_2022_is_not_taken_for_ascii(project):
    write_image(project.data / "a.png").with_suffix(".txt").write_text("白い猫", "iso2022_jp")
    assert "ISO-2022-JP" in failure(project, "data")
