import json
import os
import shutil

import numpy as np
import pytest

from shardyard_assets.recipes.tars.recipe import TarsRecipe
from shardyard_loaders import Images, Loader, Records, Samples
from shardyard_loaders.datasets.base import reader_of
from shardyard_store import ShardyardError
from shardyard_store.formats.tar.stream import TarSamples
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.sample_table import join_shards, sample_rows
from tests.helpers import Project, write_image
from tests.loaders.conformance import check_conformance
from tests.loaders.data import as_array, captioned, encoded, labelled, pixels, write_tar, write_tars


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def catalog(project, source="data", **keys):
    project.write_catalog(web={"recipe": "tars", "source": source} | keys)


def opened(project, kind=Images):
    return kind("web", store=project.store)


@pytest.mark.parametrize("source", ["data", "data/*.tar", "data/{0..1}.tar", "d*/*.tar"])
def test_a_release_reads_the_tars_without_copying_them(project, source):
    write_tars(project.data, [4, 5])
    catalog(project, source, params={"classes": list("abcdefghi")})
    report = project.build()
    assert (report["samples"], report["built"]) == (9, 2)
    assert not list(project.store.rglob("*.tar"))
    dataset = opened(project)
    assert (dataset.version, dataset.classes) == (report["version"], list("abcdefghi"))
    for item in dataset:
        assert np.array_equal(as_array(item["image"]), pixels(int(item["key"])))
        assert item["label"] == int(item["key"])
    assert {item["png"] for item in opened(project, Samples)} == {
        labelled(n)["png"] for n in range(9)
    }


def test_it_conforms(project):
    write_tars(project.data, [9], captioned)
    catalog(project, "data/0.tar")
    project.build()
    check_conformance(opened(project))


def test_the_version_follows_the_bytes_not_the_place(project):
    write_tars(project.data, [2, 2])
    catalog(project)
    version = project.build()["version"]
    os.utime(project.data / "0.tar")
    assert len(list(opened(project))) == 4
    shutil.move(project.data, project.root / "moved")
    with pytest.raises(ShardyardError, match=r"\.tar' from .*data, where it is no more"):
        opened(project)
    catalog(project, "moved")
    report = project.build()
    assert (report["version"], report["built"], len(list(opened(project)))) == (version, 0, 4)


def test_a_changed_tar_is_an_error_until_it_is_built_again(project):
    tar = write_tars(project.data, [2, 2]) / "1.tar"
    catalog(project)
    old, before = project.build()["version"], tar.stat()
    tar.write_bytes(tar.read_bytes().replace(b"3" + bytes(511), b"7" + bytes(511)))  # a label
    os.utime(tar, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ShardyardError, match=f"1.tar has changed.*web@{old}.*'0003.cls'"):
        list(Loader(opened(project), 4, workers=0, on_error="skip"))
    report = project.build()
    assert (report["built"], report["reused"], report["version"] != old) == (1, 1, True)
    assert sorted(int(item["label"]) for item in opened(project)) == [0, 1, 2, 7]
    with open(tar, "ab") as file:
        file.write(bytes(512))
    with pytest.raises(ShardyardError, match=r"1.tar has changed.*bytes, not"):
        opened(project)


def test_a_compressed_tar_is_unpacked_into_the_store(project):
    write_tar(project.data / "0.tar.gz", {"a.png": encoded(pixels(1))}, mode="w:gz")
    catalog(project, params={"max_unpacked": 5000})
    assert "raise `max_unpacked`" in project.try_build().err
    catalog(project)
    project.build()
    shutil.rmtree(project.data)
    assert np.array_equal(as_array(opened(project)[0]["image"]), pixels(1))


def test_bad_samples_are_listed_rejects(project):
    bad = {
        1: captioned(1) | {"jpg": captioned(1)["jpg"][:-30]},
        2: {"txt": b"no image"},
        3: captioned(3) | {"txt": b"caf\xe9"},
        7: {"jpg": captioned(7)["jpg"]},
    }
    write_tars(project.data, [8], lambda n: bad.get(n) or captioned(n))
    catalog(project)
    result = project.try_build()
    assert (result.status, result.json["web"]["published"]) == (1, False)
    catalog(project, checks={"max_rejected": 0.5})
    assert project.build()["rejected"] == 4
    assert [item["key"] for item in opened(project)] == ["0000", "0004", "0005", "0006"]
    rejects = project.run("status", "--json").json["web"]["rejects"]
    causes = ["truncated or corrupt", "no image member", "not UTF-8", "'txt' is missing"]
    for reject, number, cause in zip(rejects, bad, causes, strict=True):
        assert (reject["source"], reject["key"]) == ("0.tar", f"{number:04d}")
        assert cause in reject["reason"]
    catalog(project, params={"members": [], "decode": False})
    assert project.build()["samples"] == 8


def test_a_truncated_tar_fails_its_shard(project):
    os.truncate(write_tars(project.data, [2, 2], captioned) / "1.tar", 4096)
    catalog(project)
    result = project.try_build()
    assert (result.status, result.json["web"]["failed"], result.json["web"]["built"]) == (1, 1, 1)
    assert "1.tar is truncated" in result.err
    assert "lacks '0003.txt'" in result.err


def test_tars_that_share_keys_need_their_names_before_them(project):
    for name in "ab":
        write_tar(project.data / f"{name}.tar", {"0.json": json.dumps(name).encode()})
    catalog(project)
    assert "Keys must be unique" in project.try_build().err
    catalog(project, params={"prefix_keys": True})
    project.build()
    found = {item["key"]: item["json"] for item in opened(project, Samples)}
    assert found == {"a.tar/0": b'"a"', "b.tar/0": b'"b"'}


def test_a_tar_that_a_link_names_again_is_refused(project):
    write_tars(project.data, [2])
    (project.data / "latest.tar").symlink_to("0.tar")
    catalog(project, params={"prefix_keys": True})
    result = project.try_build()
    assert (result.status, result.json["web"]["built"]) == (1, 0)
    assert "latest.tar are the same file" in result.err


def test_keys_that_we_write_read_back_whatever_dots_their_files_have(project):
    names = ["a/Track 2.0 (Clean).jpg", "22.0/1.1.png", "a/a.left.png"]
    for name in names:
        write_image(project.data / name)
    project.write_catalog(web={"recipe": "images", "source": "data"})
    project.build()
    released = opened(project)
    assert sorted(reader_of(released).origin(n).source for n in range(3)) == sorted(names)
    in_place = Images(project.shard_files("web"))
    assert [item["key"] for item in in_place] == [item["key"] for item in released]


def described(number):
    member = {0: b'{"score": 1, "width": 640}', 1: b'{"score": 2.5, "tags": ["a"]}'}.get(number)
    too_deep = b"[" * 5000 + b"]" * 5000
    return {"png": encoded(pixels(number)), "txt": b"one\ntwo\n", "json": member or too_deep}


def sample_table(project):
    stored = map(map_table, project.shard_files("web", name="samples.arrow"))
    return join_shards(map(sample_rows, stored))


def test_the_sample_table_has_text_sizes_and_the_fields_of_json(project):
    write_tars(project.data, [1, 2], described)
    catalog(project, checks={"max_rejected": 0.5})
    project.build()
    table, (height, width, _) = sample_table(project), pixels(0).shape
    assert table.select(["text", "height", "width", "score", "json_width"]).to_pylist()[0] == {
        "text": "one\ntwo",
        "height": height,
        "width": width,
        "score": 1.0,
        "json_width": 640,
    }
    assert table["score"].to_pylist() == [1.0, 2.5]
    assert "more than 100 levels" in project.rejects("web")["1.tar"]
    catalog(project, params={"decode": False})
    project.build()
    assert sample_table(project)["score"].to_pylist() == [1.0, 2.5, None]
    assert "width" not in sample_table(project).column_names


def test_tars_with_only_labels_have_sizes_on_request(project):
    write_tars(project.data, [2])
    catalog(project, params={"image_sizes": True})
    project.build()
    assert sample_table(project)["width"].to_pylist() == [pixels(n).shape[1] for n in range(2)]


def test_of_an_earlier_releases_shards_only_those_that_gain_are_rebuilt(project, monkeypatch):
    write_tars(project.data, [1, 1], lambda n: labelled(n) if n else described(n))
    catalog(project)
    with monkeypatch.context() as earlier:
        earlier.setattr(TarsRecipe, "patch", 0)
        earlier.setattr("shardyard_assets.recipes.tars.recipe.is_described", lambda _: False)
        project.build()
    assert "gains its samples' text and metadata" in project.run("plan").out
    report = project.build()
    assert (report["built"], report["reused"], project.stale()) == (1, 1, {})
    assert sample_table(project)["text"].to_pylist() == ["one\ntwo", None]


@pytest.mark.parametrize("by_renaming", [True, False])
@pytest.mark.parametrize("recipe", ["tars", "records"])
def test_a_tar_replaced_while_it_is_first_read_is_never_published(
    project, monkeypatch, recipe, by_renaming
):
    tar = write_tars(project.data, [4]) / "0.tar"
    (project.root / "labelling.py").write_text("def f(s, rng):\n    return {'n': int(s['cls'])}\n")
    params = {"function": "labelling:f"} if recipe == "records" else {}
    catalog(project, recipe=recipe, params=params)
    before, read = tar.stat(), TarSamples.read
    other = tar.read_bytes().replace(b"0" + bytes(511), b"7" + bytes(511))  # the first label

    def read_and_replace(samples, row):
        if row == 3:
            target = tar.with_suffix(".new") if by_renaming else tar
            target.write_bytes(other)
            os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
            target.replace(tar)
        return read(samples, row)

    with monkeypatch.context() as racing:
        racing.setattr(TarSamples, "read", read_and_replace)
        assert "0.tar changed while it was being read" in project.try_build().err
    project.build()
    kind, field = (Records, "n") if recipe == "records" else (Images, "label")
    assert [int(item[field]) for item in opened(project, kind)] == [7, 1, 2, 3]


def test_a_change_of_permissions_while_a_tar_is_read_is_no_change(project, monkeypatch):
    tar, read = write_tars(project.data, [2]) / "0.tar", TarSamples.read
    monkeypatch.setattr(TarSamples, "read", lambda *given: tar.chmod(0o444) or read(*given))
    catalog(project)
    assert project.build()["samples"] == 2
