"""hf:// sources, through the real huggingface_hub and a stand-in for the Hub on loopback."""

import threading
import time

import numpy as np
import pytest

from shardyard_assets.inputs.downloads.urls import list_url, list_urls
from shardyard_assets.inputs.patterns import select_names
from shardyard_loaders import open_xarray
from shardyard_store.errors import SourceError
from tests import grids
from tests.assets.counting import set_words, tar_bytes, word_counts
from tests.servers.hub import running_hub

ROOT = "hf://datasets/team/words"
FIRST = {"data/0.tar": tar_bytes(0), "data/1.tar": tar_bytes(1), "README.md": b"Hello"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    with running_hub("team/words") as hub:
        hub.commit(FIRST, "v1")
        hub.commit(FIRST | {"data/1.tar": tar_bytes(1, words=9)})
        yield hub


def words(project, rest, **options):
    return set_words(project, f"{ROOT}{rest}", storage_options=options)


def test_a_pinned_revision_then_the_newest(project, hub):
    assert words(project, "@v1/data/*.tar").build()["built"] == 2
    assert word_counts(project)["1a"] == 3
    assert words(project, f"@{hub.refs['v1']}/data/{{0..1}}.tar").build()["built"] == 0
    assert words(project, "/data").build()["built"] == 1
    assert word_counts(project)["1a"] == 9
    assert len(hub.cdn.requests) == 3
    assert "hf_dummy" not in str(hub.cdn.requests)


def test_offline_needs_no_listing(project, hub):
    assert words(project, "/data/*.tar").run("fetch").status == 0
    hub.server.requests.clear()
    assert (project.build("--offline")["samples"], hub.server.requests) == (4, [])


def test_bytes_that_differ_from_the_commit_are_refused(project, hub):
    hub.cdn.intercept = lambda handler: handler.serve(data=tar_bytes(5))
    result = words(project, "/data/*.tar").try_build()
    assert result.json["words"]["failed"] == 2
    assert "checksum sha256:" in result.err
    hub.commit({"0.tar.gz": b"in git"})
    answer = hub.server.intercept
    hub.server.intercept = lambda h: h.serve(data=b"other") if "resolve" in h.path else answer(h)
    assert "checksum git:" in words(project, "/0.tar.gz").try_build().err


@pytest.mark.parametrize(
    ("rest", "options", "message"),
    [
        ("/data", {"token": "hf_wrong"}, "a token is needed, or a licence"),
        ("@v9/data", {}, "no such dataset or revision"),
        ("/data/{0..2}.tar", {}, "data/2.tar, which is not there"),
        ("/date/*.tar", {}, "date/*.tar, which is not there"),
    ],
)
def test_failures_are_explained(project, hub, rest, options, message):
    result = words(project, rest, **options).try_build()
    assert result.status == 1
    assert message in result.err
    assert "hf_" not in result.err


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "a", "a/", "a/b", "a/b/2.tar", "0.tar", "*.tar", "*/*.tar", "a/*.tar", "a/?.tar"),
        *("a/**/*.tar", "**", "a/*/{2,3}.tar", "{a/1,0}.tar", "x[1]", "x[1]/y", "x[1]/y/4.tar"),
    ],
)
def test_listing_few_folders_finds_what_listing_all_would(hub, pattern):
    paths = ["0.tar", "a/1.tar", "a/b/2.tar", "a/b/3.tar", "ab/5.tar", "x[1]/y/4.tar"]
    hub.commit({path: path.encode() for path in paths})
    hub.page_size = 3
    listing, wanted = list_url(f"{ROOT}/{pattern}", {}), select_names(pattern, paths, "")
    assert {file.name: file.shown.split("/", 5)[5] for file in listing.files} == wanted.names
    assert listing.is_folder == wanted.is_folder


def test_an_unchanged_dataset_costs_one_call_however_large(project, hub):
    others = {f"other/{number}/x.bin": b"" for number in range(200)}
    hub.commit(FIRST | others)
    hub.page_size = 10
    words(project, "/data/*.tar").build()
    assert len(hub.calls("api")) <= 3
    hub.server.requests.clear()
    assert not project.stale()
    assert len(hub.server.requests) == 1
    hub.commit(FIRST | others | {"data/2.tar": tar_bytes(2)})
    assert len(project.stale()) == 1


def test_a_file_of_urls_is_looked_up_in_few_calls(hub):
    files = {f"{number}/x.tar": b"%d" % number for number in range(600)}
    hub.commit(files)
    listing = list_urls({f"{ROOT}/{path}": "" for path in files}, {})
    assert [file.size for file in listing.files] == list(map(len, files.values()))
    assert len(hub.calls("api")) == 4
    with pytest.raises(SourceError, match="names 600 files, where a file of URLs needs one"):
        list_urls({f"{ROOT}/*/x.tar": ""}, {})


@pytest.mark.parametrize("kind", ["api", "resolvers"])
def test_a_used_up_rate_limit_is_waited_out(project, hub, kind):
    answer = hub.server.intercept

    def limit_from_the_first_call(handler):
        if hub.calls(kind):
            hub.blocked_until.setdefault(kind, time.time() + 1)
        return answer(handler)

    hub.server.intercept = limit_from_the_first_call
    assert words(project, "/data/0.tar").build()["built"] == 1
    assert hub.refused == 1


@pytest.mark.parametrize("call", ["tree", "paths-info"])
def test_a_listing_that_gets_no_answer_is_asked_for_again(hub, monkeypatch, call):
    monkeypatch.setattr("shardyard_assets.inputs.downloads.hub._READ_TIMEOUT", 1)
    answer, stalled, over = hub.server.intercept, [], threading.Event()

    def stall_once(handler):
        if f"/{call}/" in handler.path and not stalled:
            stalled.append(handler)
            over.wait()
        return answer(handler)

    hub.server.intercept = stall_once
    url = f"{ROOT}/data/0.tar"
    try:
        listing = list_url(url, {}) if call == "tree" else list_urls({url: ""}, {})
    finally:
        over.set()
    assert stalled
    assert [file.size for file in listing.files] == [len(FIRST["data/0.tar"])]


def test_a_file_too_large_for_the_cdn_comes_through_xet(project, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "false")
    monkeypatch.setenv("HF_XET_DATA_DEFAULT_CAS_ENDPOINT", hub.cdn.url)
    import hf_xet

    (large := tmp_path / "large").write_bytes(tar_bytes(1, words=7, padding=200_000))
    hub.commit(FIRST | {"data/1.tar": large.read_bytes()})
    hub.xet_hashes["data/1.tar"] = hf_xet.hash_files([str(large)])[0].hash
    hub.max_http_size = 100_000
    monkeypatch.setattr("shardyard_assets.inputs.downloads.hub._MAX_HTTP_SIZE", 100_000)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    assert "only Xet can download" in words(project, "/data").try_build().err
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    assert project.build()["built"] == 1
    assert word_counts(project)["1a"] == 7
    copies = [each for each in tmp_path.rglob("*") if each.stat().st_size == large.stat().st_size]
    assert [each.parts[-4:-2] for each in copies if each != large] == [("downloads", "files")]


def test_a_zarr_store_is_read_by_chunk(project, hub):
    record = grids.weather(4)
    path = grids.write(record, project.data / "era.zarr")
    files = (each for each in path.rglob("*") if each.is_file())
    hub.commit({each.relative_to(project.data).as_posix(): each.read_bytes() for each in files})
    project.write_catalog(era=grids.grid_entry(f"{ROOT}/era.zarr", prognostic="t2m", boundary=[]))
    project.build()
    np.testing.assert_allclose(open_xarray("era", store=project.store).t2m, record.t2m, rtol=1e-6)
    assert "/t2m/3.0.0" in str(hub.calls("resolvers"))
    assert "/z/3.0.0.0" not in str(hub.calls("resolvers"))
