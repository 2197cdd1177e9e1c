"""hf:// sources, through the real huggingface_hub and a stand-in for the Hub on loopback."""

import hashlib
import re

import numpy as np
import pytest

from shardyard_loaders import open_xarray
from tests import grids
from tests.assets.counting import set_words, tar_bytes, word_counts

FIRST, SECOND = "a" * 40, "b" * 40
COMMITS = {FIRST: {"data/0.tar": tar_bytes(0), "data/1.tar": tar_bytes(1), "README.md": b"Hello"}}
COMMITS[SECOND] = COMMITS[FIRST] | {"data/1.tar": tar_bytes(1, words=9)}


def entry(path, data):
    """0.tar is in LFS, and the others in git."""
    oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    found = {"type": "file", "path": path, "size": len(data), "oid": oid}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return found | {"lfs": lfs} if path.endswith("0.tar") else found


@pytest.fixture
def hub(server, other_server, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def answer(handler):
        path = handler.seen.path
        if handler.headers.get("Authorization") != "Bearer hf_dummy":
            return handler.reply(401)
        if match := re.fullmatch(r"/api/datasets/team/words(?:/revision/(.+))?", path):
            commit = {None: SECOND, "v1": FIRST, FIRST: FIRST}.get(match[1])
            return commit and handler.json({"id": "team/words", "sha": commit})
        if match := re.fullmatch(r"/api/datasets/team/words/tree/(\w+)", path):
            folder = {"type": "directory", "path": "data", "oid": "0" * 40}
            return handler.json([folder, *(entry(*each) for each in COMMITS[match[1]].items())])
        if match := re.fullmatch(r"/datasets/team/words/resolve/(\w+)/(.+)", path):
            other_server.files[f"/{match[2]}"] = COMMITS[match[1]][match[2]]
            return handler.reply(302, Location=f"{other_server.url}/{match[2]}?signed=1")
        return False

    server.intercept = answer
    return lambda project, url, **options: set_words(
        project, f"hf://datasets/{url}", storage_options={"endpoint": server.url, **options}
    )


def test_a_pinned_revision_then_the_newest(project, hub, other_server):
    assert hub(project, "team/words@v1/data/*.tar").build()["built"] == 2
    assert word_counts(project)["1a"] == 3
    assert hub(project, f"team/words@{FIRST}/data/{{0..1}}.tar").build()["built"] == 0
    assert hub(project, "team/words/data").build()["built"] == 1
    assert word_counts(project)["1a"] == 9
    assert len(other_server.requests) == 3
    assert "hf_dummy" not in str(other_server.requests)


def test_offline_needs_no_listing(project, hub, server):
    assert hub(project, "team/words/data/*.tar").run("fetch").status == 0
    server.requests.clear()
    assert (project.build("--offline")["samples"], server.requests) == (4, [])


def test_bytes_that_differ_from_the_commit_are_refused(project, hub, other_server):
    other_server.intercept = lambda handler: handler.serve(data=tar_bytes(5))
    result = hub(project, "team/words/data/*.tar").try_build()
    assert result.json["words"]["failed"] == 2
    assert "checksum git:" in result.err
    assert "checksum sha256:" in result.err


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("team/words/data", {"token": "hf_wrong"}, "a token is needed, or a licence"),
        ("team/words@v9/data", {}, "no such dataset or revision"),
        ("team/words/data/{0..2}.tar", {}, "data/2.tar, which is not there"),
    ],
)
def test_failures_are_explained(project, hub, url, options, message):
    result = hub(project, url, **options).try_build()
    assert result.status == 1
    assert message in result.err
    assert "hf_" not in result.err


def test_a_zarr_store_is_read_by_chunk(project, hub, server, other_server, monkeypatch):
    record = grids.weather(4)
    path = grids.write(record, project.data / "era.zarr")
    files = (each for each in path.rglob("*") if each.is_file())
    stored = {each.relative_to(project.data).as_posix(): each.read_bytes() for each in files}
    monkeypatch.setitem(COMMITS, SECOND, stored)
    entry = grids.grid_entry("hf://datasets/team/words/era.zarr", prognostic="t2m", boundary=[])
    project.write_catalog(era=entry | {"storage_options": {"endpoint": server.url}})
    project.build()
    np.testing.assert_allclose(open_xarray("era", store=project.store).t2m, record.t2m, rtol=1e-6)
    assert "/t2m/3.0.0" in str(other_server.requests)
    assert "/z/3.0.0.0" not in str(other_server.requests)
