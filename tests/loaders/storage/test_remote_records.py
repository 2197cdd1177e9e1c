"""Records, posteriors and grids from a real S3 server: what they fetch, and from a bad network."""

import json
import pickle

import pytest
import torch

from shardyard_loaders import Loader, Posteriors, Records, Scenes, Windows
from shardyard_loaders.compat.hoho import HoHoCachedDataset
from shardyard_loaders.compat.mdm import PreprocessedPosteriorDataset
from shardyard_loaders.trace import next_step
from shardyard_store.errors import StoreError, UsageError
from tests import grids
from tests.loaders.conformance import assert_same_batches
from tests.posteriors import set_dump, write_dump
from tests.scenes import build_houses
from tests.servers.bucket import own_bucket
from tests.servers.web import serving
from tests.tar_samples import write_samples

COUNT = 256
FUNCTION = """
def make(sample, rng):
    return {"x": rng.random(2000), "y": rng.random(600), "text": sample["key"], "n": 1}
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """One store with all four kinds."""
    project = build_houses(tmp_path_factory.mktemp("project"))
    for shard in range(4):
        keys = range(shard * COUNT // 4, (shard + 1) * COUNT // 4)
        write_samples(project.root / f"tars/{shard}.tar", {str(n): {"bin": b""} for n in keys})
    (project.root / "vectors.py").write_text(FUNCTION, encoding="utf-8")
    params = {"function": "vectors:make"}
    project.write_catalog(vectors={"recipe": "records", "source": "tars", "params": params})
    project.build()
    grids.write_with_statistics(grids.ocean(), project.data / "ocean.zarr")
    project.write_catalog(ocean=grids.grid_entry(max_count=7))
    project.build()
    write_dump(project.root / "dump")
    set_dump(project, source="dump", params={"logvar_range": [-30, 30]}).build()
    return project.store


@pytest.fixture(scope="module")
def uploaded(local, s3_endpoint):
    with own_bucket(s3_endpoint) as bucket:
        bucket.upload(local)
        yield bucket


@pytest.fixture
def s3(uploaded, tmp_path, monkeypatch):
    """With an empty cache, and a proxy that has seen nothing."""
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    uploaded.proxy.requests.clear()
    uploaded.proxy.fail_next()
    return uploaded


def ocean(store, **options):
    return Windows("ocean", store=store, **grids.CHANNELS | options)


KINDS = {
    "records": (lambda store: Records("vectors", store=store, limit=24), "records.arrow"),
    "scenes": (lambda store: Scenes("houses", store=store, augment=True), "records.arrow"),
    "posteriors": (lambda store: Posteriors("latents", store=store), "records.arrow"),
    "windows": (lambda store: ocean(store, steps=1, limit=8), "fields/c"),
}


def epoch(dataset, batch_size=4, **options):
    with Loader(dataset, batch_size, **{"workers": 0, "drop_last": False} | options) as loader:
        return list(loader)


def requests(s3, where):
    return [each for each in s3.proxy.requests if where in each.path]


def stored_bytes(local, name, pattern):
    return sum(path.stat().st_size for path in (local / "datasets" / name).rglob(pattern))


def test_four_ranks_fetch_each_record_once_and_then_nothing(s3, local):
    for rank in range(4):
        epoch(Records("vectors", store=s3.url), rank=rank, world_size=4)
    assert s3.proxy.fetched() < 1.05 * stored_bytes(local, "vectors", "records.arrow")
    assert len(requests(s3, "records.arrow")) <= 2 * COUNT
    assert len(requests(s3, "ranges.arrow")) == 4
    s3.proxy.requests.clear()
    epoch(Records("vectors", store=s3.url), 16, seed=1)
    assert not requests(s3, "/shards/")


def test_an_item_takes_only_the_bytes_of_its_columns(s3):
    item = Records("vectors", store=s3.url, columns=["y", "text"])[200]
    assert item["text"] == item["key"]
    assert [each.sent for each in requests(s3, "records.arrow")] == [600 * 8]
    assert len(requests(s3, "ranges.arrow")) == 1


@pytest.mark.parametrize(
    ("shuffle", "most_requests"), [(True, 2 * COUNT), ("blocks", COUNT * 2 // 3)]
)
def test_a_cache_of_a_tenth(s3, local, monkeypatch, shuffle, most_requests):
    size = stored_bytes(local, "vectors", "records.arrow")
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", str(size // 10))
    found = epoch(Records("vectors", store=s3.url), shuffle=shuffle)
    assert_same_batches(found, epoch(Records("vectors", store=local), shuffle=shuffle))
    assert s3.proxy.fetched() < 1.3 * size
    assert len(requests(s3, "records.arrow")) <= most_requests


def test_overlapping_windows_fetch_each_time_once_and_only_their_channels(s3, local):
    windows = ocean(s3.url)
    epoch(windows)
    field = windows[0]["label"][0, 0].nbytes
    channels = len(windows.prognostic) + len(windows.boundary)
    assert s3.proxy.fetched("fields/c") <= len(windows.times) * channels * field
    assert len(requests(s3, "fields/c")) <= 2 * len(windows.times)


def test_some_channels_in_another_order_with_labels_on_a_disk(s3, local):
    names = list(ocean(local).prognostic[::-2])
    found = ocean(s3.url, prognostic=names, steps=1, labels=ocean(local, prognostic=names))
    assert_same_batches(epoch(found), epoch(ocean(local, prognostic=names, steps=1)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_network_changes_nothing(s3, local, kind):
    open_, where = KINDS[kind]
    faults = {name: ["damage", "503", "cut"] for name in (where, "ranges.arrow", "samples.arrow")}
    s3.proxy.fault = lambda seen: next(
        (f.pop() for n, f in faults.items() if f and n in seen.path), None
    )
    assert_same_batches(epoch(open_(s3.url)), epoch(open_(local)))
    assert not faults[where]


@pytest.mark.parametrize("kind", KINDS)
def test_bytes_that_stay_wrong_raise_even_when_skipping(s3, kind):
    open_, where = KINDS[kind]
    dataset = open_(s3.url)
    s3.proxy.fail_at_random(1, ["damage"], where=where)
    with pytest.raises(StoreError, match=f"{s3.url}/.*{where}.* damaged"):
        epoch(dataset, on_error="skip")


@pytest.mark.parametrize("kind", KINDS)
def test_trace_and_a_web_server_with_a_login(s3, local, kind):
    open_, _ = KINDS[kind]
    with serving(local) as url:
        url = url.replace("://", "://me:hidden@") + "?token=hidden"
        dataset = pickle.loads(pickle.dumps(open_(url)))
        loader = Loader(dataset, 4, workers=0)
        state = loader.state_dict()
        assert state == Loader(open_(local), 4).state_dict()
        traced = next_step(state, url)
        assert [each.key for each in traced.samples] == next(iter(loader))["key"]
        assert "hidden" not in f"{dataset!r}{traced}{json.dumps(state)}"
        loader.close()
    sources = [each.source for each in next_step(state, local).samples]
    assert [each.source for each in traced.samples] == sources


def test_compat_datasets_under_torchs_own_loader(s3, local, monkeypatch):
    found = []
    for store in (s3.url, local):
        monkeypatch.setenv("SHARDYARD_STORE", str(store))
        torch.manual_seed(0)
        datasets = (HoHoCachedDataset("houses", n_pts=64), PreprocessedPosteriorDataset("latents"))
        loaders = (torch.utils.data.DataLoader(each, 3, collate_fn=list) for each in datasets)
        found.append([item for loader in loaders for batch in loader for item in batch])
    assert_same_batches(*found)


@pytest.mark.parametrize("kind", [Records, Scenes, Posteriors, Windows])
def test_a_url_in_place_of_a_name_is_explained(kind):
    with pytest.raises(UsageError, match="as store=") as caught:
        kind("http://me:hidden@127.0.0.1:9/store?sig=hidden")
    assert "hidden" not in str(caught.value)
