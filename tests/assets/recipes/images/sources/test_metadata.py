"""The source's other columns, fields and `json` members, in the release and its sample table."""

import datetime
import decimal
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.images.sources import arrow_files
from shardyard_assets.recipes.images.sources.metadata import type_restorer
from shardyard_loaders import Images
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.sample_table import join_shards, sample_rows
from tests.assets.recipes.images.sources.building import (
    build,
    describe,
    encoded,
    failure,
    write_pets,
    write_tar,
    write_tree,
)
from tests.helpers import run_cli, write_image


def table(project, *columns):
    stored = map(map_table, project.shard_files(name="samples.arrow"))
    return join_shards(map(sample_rows, stored)).select(columns).to_pydict()


def members(project):
    return {key: json.loads(each["json"]) for key, each in project.samples().items()}


def web_tar(project, *described):
    content = {}
    for number, member in enumerate(described):
        content |= {f"{number}.png": encoded(number), f"{number}.txt": b"a bus"}
        content |= {} if member is None else {f"{number}.json": member}
    return write_tar(project.data / "0.tar", content)


def test_a_json_member_is_kept_byte_for_byte_and_its_scalars_are_columns(project):
    first = b'{\n  "similarity": 0.31, "key": "k", "width": 640, "exif": {"a": 1}, "nsfw": false}'
    web_tar(project, first, b'{"similarity": 1, "nsfw": "UNSURE"}', b"[1]", None)
    build(project, "data", max_count=1)
    assert Images("pets", store=project.store, columns=["json"])[0]["json"] == first
    assert table(project, "key", "json_key", "width", "json_width", "similarity", "nsfw") == {
        "key": ["0", "1", "2", "3"],
        "json_key": ["k", None, None, None],
        "width": [12] * 4,
        "json_width": [640, None, None, None],
        "similarity": [0.31, 1.0, None, None],
        "nsfw": ["false", "UNSURE", None, None],
    }


def test_only_the_shard_whose_metadata_changes_is_rebuilt_and_the_plan_says_why(project):
    web_tar(project, None, None, None)
    write_tar(project.data / "1.tar", {"3.png": encoded(3), "3.txt": b"a van"})
    plain = build(project, "data", max_count=1)["version"]
    web_tar(project, b'{"score": 1}', None, b'{"score": 0.5}')
    assert "it gains metadata" in project.run("plan").out
    assert project.build()["built"] == 2
    before = project.release().ref
    web_tar(project, b'{"score": "high", "more": "%s"}' % (b"x" * 999), None, b'{"score": 0.5}')
    assert project.build()["built"] == 1
    assert "~ 0" in project.run("diff", before, "pets").out
    assert build(project, "data", max_count=1, keep_metadata=False)["version"] == plain


def test_a_malformed_or_deep_member_is_a_reject_and_a_code_page_becomes_utf_8(project):
    web_tar(project, b'{"a": ', b"[" * 50_000, '{"place": "the café"}'.encode("cp1252"))
    build(project, "data", rejects=1)
    assert members(project) == {"2": {"place": "the café"}}
    rejects = project.rejects()
    assert "its json is not JSON" in rejects["0.tar/0.png"]
    assert "more than 100 levels" in rejects["0.tar/1.png"]
    assert build(project, "data", keep_metadata=False)["samples"] == 3


def test_a_custom_check_sees_the_sample_table(project):
    web_tar(project, b'{"score": 6, "split": "x"}', b'{"score": 2.5}')
    (project.root / "scored.py").write_text(
        "def high(table):\n"
        "    assert table['text'].to_pylist() == ['a bus'] * 2\n"
        "    assert table['split'].to_pylist() == ['train'] * 2\n"
        "    return table['score'].to_numpy() > 5\n"
    )
    entry = {"recipe": "images", "source": "data", "params": {"max_count": 1}}
    project.write_catalog(pets=entry | {"checks": {"custom": ["scored:high"]}})
    result = project.try_build()
    assert result.status == 1
    assert "fails for 1 of 2 samples" in result.err
    assert "train: '1' (0.tar/1.png)" in result.err


def test_a_listings_columns_have_their_types_whatever_its_format(project):
    write_pets(project.data)
    rows = [
        {"image": "cat/a.jpg", "label": "x", "id": 7, "score": 5.5, "zip": "007", "ok": True},
        {"image": "dog/c.1.jpg", "label": "y", "id": 8, "score": None, "zip": "12", "ok": False},
    ]
    (project.data / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (project.data / "a.csv").write_text(
        ",ok,zip,image,label,id,score\n0,True,007,cat/a.jpg,x,7,5.5\n1,FALSE,12,dog/c.1.jpg,y,8,NaN\n"
    )
    version = build(project, "data/a.csv")["version"]
    assert members(project)["cat/a"] == {"id": 7, "score": 5.5, "zip": "007", "ok": True}
    assert table(project, "score", "zip") == {"score": [5.5, None], "zip": ["007", "12"]}
    assert build(project, "data/a.jsonl")["version"] == version


def test_rows_about_one_image_lose_no_value(project):
    write_pets(project.data)
    (project.data / "a.csv").write_text(
        "image,caption,votes,camera\ncat/a.jpg,a,1,X\ncat/a.jpg,b,1,\ncat/a.jpg,c,3,X\n"
    )
    build(project, "data/a.csv")
    assert members(project) == {"cat/a": {"votes": [1, 1, 3], "camera": "X"}}


@given(st.lists(st.none() | st.integers(-(2**63), 2**64) | st.floats(-1e90, 1e90, width=64)))
def test_numbers_that_python_writes_into_cells_read_back(values):
    values = [value for value in values if not value or abs(value) > 1e-90]
    rows = [{"x": "" if value is None else repr(value)} for value in values]
    rows = map(type_restorer(rows, ["x"]), rows)
    assert [row["x"] for row in rows] == values


@pytest.mark.parametrize(
    "cells", [["1.10", "1.10.2"], ["7", "007"], ["12e4"], ["1", "true"], ["NA"]]
)
def test_a_column_that_is_not_all_numbers_stays_text(cells):
    rows = [{"x": cell} for cell in cells]
    rows = map(type_restorer(rows, ["x"]), rows)
    assert [row["x"] for row in rows] == cells


@pytest.mark.parametrize(
    ("cell", "is_named"),
    [("1,5", True), ("1,234.25", True), ("\uff17", True), ("007", False), ("10 20 30", False)],
)
def test_numbers_in_a_local_spelling_stay_text_and_are_named(project, cell, is_named):
    write_pets(project.data)
    rows = f'image,label,score\ncat/a.jpg,cat,"{cell}"\ndog/c.1.jpg,dog,2\n'
    (project.data / "a.csv").write_text(rows)
    describe(project, "data/a.csv")
    assert (f"as text in 'score' (such as '{cell}')" in project.try_build().err) == is_named
    assert members(project) == {"cat/a": {"score": cell}, "dog/c%2E1": {"score": "2"}}


def test_parquets_other_columns_are_kept_or_named(project):
    rows = {
        "image": [encoded(0), encoded(1)],
        "label": [0, 1],
        "caption": ["a", "b"],
        "day": [datetime.date(2020, 1, 2), None],
        "price": [decimal.Decimal("1.50"), None],
        "boxes": [[{"x": 1}], []],
        "subset": ["flickr", "wiki"],
        "mask": [encoded(2), encoded(3)],
        "__index_level_0__": [4, 9],
    }
    pq.write_table(pa.table(rows), project.root / "a.parquet")
    describe(project, "a.parquet", task="classification")
    result = project.try_build()
    assert "The column 'mask' has bytes" in result.err
    first = {"caption": "a", "day": "2020-01-02", "price": 1.5, "boxes": [{"x": 1}]}
    assert members(project)["a/000000000"] == first | {"subset": "flickr"}
    assert table(project, "price") == {"price": [1.5, None]}


@pytest.mark.parametrize(("ids", "kept"), [([5, 6], [None] * 2), ([5, 5], [b'{"id": 5}'] * 2)])
def test_an_id_is_metadata_only_if_it_is_not_the_key(project, ids, kept):
    rows = {"id": ids, "image": [encoded(0), encoded(1)], "label": [0, 1], "split": ["train"] * 2}
    pq.write_table(pa.table(rows), project.root / "a.parquet")
    build(project, "a.parquet")
    assert [each.get("json") for each in project.samples().values()] == kept


def test_the_other_fields_of_a_python_item(project):
    (project.root / "described.py").write_text(
        "import numpy as np; from pathlib import Path\n"
        "def load():\n"
        "    for n in range(2):\n"
        "        yield {'image': np.full((4, 4, 3), n, 'uint8'), 'label': np.int64(n), 'id': 1,\n"
        "            'score': np.float32(n / 2), 'at': (np.int8(1), 2), 'file': Path('a/b'),\n"
        "            'depth': np.zeros((200, 200)), 'gap': float('nan')}\n"
        "def cyclic():\n"
        "    item = {'image': np.zeros((4, 4, 3), 'uint8'), 'label': 0}\n"
        "    item['parent'] = item\n"
        "    yield item\n"
    )
    describe(project, "python:described:load", image_column="image")
    assert "The column 'depth' has" in project.try_build().err
    expected = {"id": 1, "score": 0.5, "at": [1, 2], "file": "a/b", "gap": None}
    assert members(project)["000000001"] == expected
    assert "more than 100 levels" in failure(project, "python:described:cyclic")


def test_a_parquet_file_replaced_after_it_was_hashed_is_not_spooled(project, monkeypatch):
    path, read = project.root / "a.parquet", arrow_files._open
    pq.write_table(pa.table({"image": [encoded()], "label": [0]}), path)
    before = path.stat()

    def replace_and_open(*arguments):
        pq.write_table(pa.table({"image": [encoded()], "label": [1]}), path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert path.stat().st_size == before.st_size
        return read(*arguments)

    monkeypatch.setattr(arrow_files, "_open", replace_and_open)
    assert "a.parquet changed while it was being read" in failure(project, "a.parquet")


def test_json_files_beside_the_images_of_a_flat_folder(project):
    for number in range(2):
        write_image(project.data / f"{number}.jpg").with_suffix(".txt").write_text("a bus")
        (project.data / f"{number}.json").write_text(json.dumps({"score": number}))
    started = run_cli("init", project.data, "--catalog", project.catalog)
    assert started.status == 0, started.err
    describe(project, "data")
    assert "Skipped" not in project.try_build().err
    assert table(project, "score") == {"score": [0, 1]}
    (project.data / "1.json").write_text('{"score": 7}')
    project.build()
    assert members(project)["1"] == {"score": 7}


def test_json_files_in_class_folders_are_kept_and_a_malformed_one_is_named(project):
    texts = {"cat/1.json": '{"by": "Zoë"}'.encode("cp1252"), "dog/1.jpg.json": '{"by": "Al"}'}
    write_tree(project.data, "{cat,dog}/{1,2}.jpg", **texts, **{"dog/2.json": "{'by': 1}"})
    describe(project, "data")
    assert "not kept as metadata: dog/2.json" in project.try_build().err
    assert table(project, "label", "by") == {"label": [0, 0, 1, 1], "by": ["Zoë", None, "Al", None]}


def test_a_caption_in_a_json_file_is_named_and_can_be_read(project):
    write_tree(project.data, "a.jpg", **{"a.json": '{"prompt": "a bus"}'})
    describe(project, "data")
    assert "their JSON files have prompt" in project.try_build().err
    build(project, "data", caption_column="prompt")
    assert table(project, "text") == {"text": ["a bus"]}


@pytest.mark.parametrize(
    "document",
    [
        {
            "images": [{"id": 9, "file_name": "a.jpg", "license": 3}],
            "annotations": [{"image_id": 9, "caption": "x"}],
        },
        {"images": [{"id": 9, "filename": "a.jpg", "license": 3, "sentences": [{"raw": "x"}]}]},
    ],
)
def test_an_image_of_a_caption_file_keeps_its_other_fields(project, document):
    write_tree(project.data, "a.jpg", **{"captions.json": json.dumps(document)})
    build(project, "data/captions.json")
    assert members(project) == {"a": {"id": 9, "license": 3}}


def test_key_column_names_a_field_of_a_tar(project):
    web_tar(project, b'{"uid": "x.1"}', b'{"uid": 7}')
    build(project, "data", key_column="uid")
    assert set(project.samples()) == {"x%2E1", "7"}
    assert "has no member 'id'" in failure(project, "data", key_column="id")


def test_key_column_is_not_ignored_in_silence(project):
    write_tree(project.data, "a.jpg", **{"list.csv": "file,uid,text\na.jpg,u,x\n"})
    describe(project, "data", key_column="uid")
    assert "`key_column` is 'uid', but" in project.try_build().err


@pytest.mark.parametrize("member", [{"0.caption": b"a\nb"}, {"0.json": b'{"caption": "a\\nb"}'}])
def test_a_caption_in_any_member_keeps_its_line_breaks(project, member):
    build(project, write_tar(project.data / "0.tar", {"0.png": encoded(), **member}))
    assert Images("pets", store=project.store)[0]["text"] == "a\nb"
