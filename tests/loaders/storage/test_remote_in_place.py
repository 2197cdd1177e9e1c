"""Tars that are read where they lie, in a bucket or on a web server."""

import gzip
import json
import pickle
import traceback

import pytest

from shardyard_loaders import Images, Loader, Samples
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.trace import next_step
from shardyard_store.errors import ShardyardError
from tests.loaders import data
from tests.loaders.conformance import assert_same_batches
from tests.servers.web import serving


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))


def epoch(dataset, **options):
    with Loader(dataset, 4, workers=0, drop_last=False, **options) as loader:
        return list(loader)


@pytest.fixture
def layout(tmp_path):
    root = tmp_path / "data set"
    data.write_tars(root / "train", [3] + [1] * 10)
    data.write_tars(root / "test", [2], prefix="t")
    (root / "classnames.txt").write_text("\n".join("abcdefghijklm"), encoding="utf-8")
    return root


def test_every_way_to_name_tars_gives_what_it_gives_on_a_disk(bucket, layout):
    url = bucket.upload(layout, "data set")
    ends = ["", "/", "/train", "/train/2.tar", "/train/{0..10}.tar", "/train/1*.tar", "/**/0.tar"]
    for end, split in [*((end, None) for end in ends), ("", "test"), ("/{split}", "test")]:
        found, expected = Images(url + end, split), Images(f"{layout}{end}", split)
        assert (found.version, found.classes) == (expected.version, list("abcdefghijklm"))
        assert_same_batches(epoch(found), epoch(expected))
    assert len(Samples([f"{url}/test", f"{url}/train/0.tar"])) == 5
    assert len(Samples(f"file://{layout}")) == 13


@pytest.mark.parametrize("ranges", [True, False])
def test_a_range_on_a_web_server(layout, ranges):
    with serving(layout.parent, ranges) as url:
        found = Images(f"{url}/data%20set/{{split}}/{{0..10}}.tar", "train")
        expected = Images(layout)
        assert (found.version, found.classes) == (expected.version, expected.classes)
        assert_same_batches(epoch(pickle.loads(pickle.dumps(found))), epoch(expected))


def test_a_node_indexes_once_by_the_headers_and_fetches_each_sample_once(bucket, tmp_path):
    folder = data.write_tars(tmp_path / "a", [90, 10], lambda n: {"bin": bytes([n]) * 100_000})
    url = bucket.upload(folder)
    ranks = [Samples(url) for _ in range(4)]
    assert bucket.proxy.fetched(".tar") < 0.05 * 10**7
    next(iter(Loader(ranks[0], 1, workers=0, steps_per_epoch=1)))
    for rank, dataset in enumerate(ranks):
        for batch in epoch(dataset, rank=rank, world_size=4):
            assert batch["bin"] == [bytes([int(key)]) * 100_000 for key in batch["key"]]
    assert bucket.proxy.fetched(".tar") < 1.1 * 10**7
    bucket.proxy.requests.clear()
    epoch(Samples(url))
    assert bucket.proxy.fetched(".tar") == 2  # a byte of each, for its ETag


def test_a_replaced_tar_is_never_mixed_with_the_old_one(bucket, tmp_path):
    old, new = (data.write_tars(tmp_path / c, [6], lambda n, c=c: {"a": c.encode()}) for c in "xy")
    opened = Samples(bucket.upload(old))
    assert opened[0]["a"] == b"x"
    bucket.upload(new)
    with pytest.raises(ShardyardError, match=r"0\.tar has changed since the dataset was opened"):
        epoch(opened, on_error="skip")
    assert {item["a"] for item in Samples(bucket.url)} == {b"y"}


def test_faults_while_indexing_and_reading(bucket, tars):
    url = bucket.upload(tars)
    bucket.proxy.fail_next("503", "cut", "damage", where="2.tar")
    found = Images(url)
    assert found.version == Images(tars).version
    bucket.proxy.fail_at_random(0.3, ("429", "503", "drop", "cut"), where=".tar")
    assert_same_batches(epoch(found), epoch(Images(tars)))


def test_layout_files_that_are_refused_are_absent_but_an_outage_is_an_error(
    bucket, tars, monkeypatch
):
    url = bucket.upload(tars)
    bucket.proxy.fail_at_random(1, ["403"], where=".txt")
    assert len(Images(url)) == 21
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "0.5")
    bucket.proxy.fail_at_random(1, ["503"], where=".txt")
    with pytest.raises(ShardyardError, match="Cannot reach"):
        Images(url)


def test_a_cache_that_cannot_be_written_stops_nothing(bucket, tars, tmp_path):
    expected = epoch(Images(tars))
    (tmp_path / "cache").rename(tmp_path / "moved")
    (tmp_path / "cache").touch()
    assert_same_batches(epoch(Images(bucket.upload(tars))), expected)


def test_no_secret_is_shown_or_saved_and_a_new_signature_finds_the_index(tars, tmp_path):
    with serving(tars) as url:
        signed = url.replace("://", "://me:hidden@") + "/{0..2}.tar?X-Amz-Signature=hidden"
        dataset = Images(signed)
        state = Loader(dataset, 2).state_dict()
        assert state["sources"][0]["arguments"] == {"data": f"{url}/{{0..2}}.tar"}
        origin = reader_of(dataset).origin(0)
        shown = [repr(dataset), repr(origin), json.dumps(state), repr(next_step(state))]
        indexes = set((tmp_path / "cache/indexes").iterdir())
        Images(f"{signed}2")
        assert set((tmp_path / "cache/indexes").iterdir()) == indexes
        for wrong, split in ((signed.replace("2}", "3}"), None), (signed, "val")):
            with pytest.raises(ShardyardError) as caught:
                Images(wrong, split)
            shown += traceback.format_exception(caught.value)
    assert "hidden" not in "".join(shown)


def test_bad_places_are_explained(bucket, tars):
    whole = (tars / "0.tar").read_bytes()
    bucket.put("packed/0.tar.gz", gzip.compress(whole))
    bucket.put("cut/0.tar", whole[:3000])
    bucket.put("empty/0.tar", b"")
    bucket.put("photos/a.jpg", b"x")
    problems = {
        f"{bucket.url}/packed": "0.tar.gz is compressed with gzip",
        f"{bucket.url}/cut": "0.tar is truncated",
        f"{bucket.url}/empty": "0.tar is empty",
        f"{bucket.url}/photos": "holds no tars",
        f"{bucket.url}/nothing": "nothing does not exist",
        f"{bucket.url}/cut/{{0..1}}.tar": "1.tar does not exist",
        f"{bucket.url}/cut/x*.tar": "There are no tars",
        "s3://no-such-bucket/tars": "does not exist",
        "http://127.0.0.1:9/*.tar": "cannot list",
        (f"{bucket.url}/cut", str(tars)): "all local or all URLs",
    }
    for place, words in problems.items():
        with pytest.raises(ShardyardError, match=words):
            Samples(place)
