"""Several fetcher processes, and the thread that collects a fetcher's replies."""

from collections import Counter
from itertools import islice

import psutil
import pytest

from shardyard_loaders import Loader, Samples
from shardyard_store.io import retry
from shardyard_store.io.http_ranges import PendingRange
from tests.loaders import data
from tests.loaders.conformance import assert_same_batches

SAMPLES = 100


@pytest.fixture
def datasets(bucket, tmp_path, monkeypatch):
    """A release in S3 and on disk."""
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "0")
    shard = {f"{n:03d}": {"bin": bytes([n]) * 3000} for n in range(SAMPLES)}
    data.write_release(tmp_path / "store", "blobs", [shard], {"task": "none"})
    stores = bucket.upload(tmp_path / "store"), tmp_path / "store"
    return [Samples("blobs", store=store) for store in stores]


def fetches(bucket):
    return Counter(seen.range for seen in bucket.proxy.requests if "data.tar" in seen.path)


@pytest.mark.parametrize(("shuffle", "fetchers"), [(True, 3), ("blocks", 1)])
def test_fetchers_grow_with_the_workers_and_take_turns(datasets, bucket, shuffle, fetchers):
    remote, local = datasets
    before = set(psutil.Process().children())

    def read(loader):
        batches = [*loader, *loader, *islice(loader, 4)]
        loader.skip(7)  # the fetchers must drop what they have fetched ahead
        return [*batches, *loader]

    with Loader(local, 1, shuffle=shuffle, workers=0) as loader:
        expected = read(loader)
    with Loader(remote, 1, shuffle=shuffle, workers=7, backend="processes") as loader:
        assert_same_batches(read(loader), expected)
        assert len(set(psutil.Process().children()) - before) == 7 + fetchers
    assert set(psutil.Process().children()) <= before
    if shuffle is True:  # three epochs, the one that was dropped, and the start of the next
        assert len(fetches(bucket)) == SAMPLES
        assert fetches(bucket).total() <= 4 * SAMPLES


def test_faults_in_collected_replies_change_no_batch(datasets, bucket, monkeypatch):
    remote, local = datasets
    monkeypatch.setattr(retry, "_MAX_READ_TIMEOUT", 1)
    collected, receive = [], PendingRange.receive
    monkeypatch.setattr(PendingRange, "receive", lambda self: collected.append(1) or receive(self))
    with Loader(remote, 1, workers=0) as loader, Loader(local, 1, workers=0) as expected:
        assert_same_batches(list(loader), list(expected))
        collected.clear()
        faults = ["damage", "429", "stall", "503", "drop", "cut", "whole", "403"]
        bucket.proxy.fail_next(*faults, where="data.tar")
        assert_same_batches(list(loader), list(expected))
    assert {seen.fault for seen in bucket.proxy.requests} == {None, *faults}
    assert collected
