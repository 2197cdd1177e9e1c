"""RAEv2's adapter on a release in a real S3 server, behind a proxy that records requests."""

import pytest
import torch

from shardyard_loaders.compat.raev2 import prepare_unified_dataloader
from tests.helpers import wait_for
from tests.loaders import data

SAMPLES = 24
NAMES = [f"class {n}" for n in range(SAMPLES)]


@pytest.fixture
def url(bucket, tmp_path, monkeypatch):
    """A release with a shard for each sample, so that each takes its own request. No cache."""
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "0")
    shards = [{f"{n:02d}": data.labelled(n)} for n in range(SAMPLES)]
    tables = {"task": "classification", "classes": NAMES}
    data.write_release(tmp_path / "store", "photos", shards, tables)
    return bucket.upload(tmp_path / "store")


def prepare(url, workers=0, mixed=False, **options):
    config = {"target": "shardyard", "ref": "photos", "store": url}
    config = {"mix": [config]} if mixed else config
    return prepare_unified_dataloader(config, 8, 2, workers, 0, 1, shuffle=False, **options)


def centre_crop(number):
    return torch.from_numpy(data.pixels(number)[:, 2:10]).permute(2, 0, 1) / 255


def fetched_shards(bucket):
    return {seen.path for seen in bucket.proxy.requests if "data.tar" in seen.path and seen.sent}


@pytest.mark.parametrize(("workers", "mixed"), [(0, False), (1, True)])
def test_a_remote_release_is_read_ahead(url, bucket, workers, mixed):
    result = prepare(url, workers, mixed)
    try:
        batches = iter(result)
        found = [next(batches)]
        # Workers alone would have read three batches at most.
        wait_for(lambda: len(fetched_shards(bucket)) == SAMPLES, seconds=30)
        bucket.proxy.fault = lambda seen: "403" if "data.tar" in seen.path else None
        found += batches
    finally:
        result.close()
    assert [text for _, texts in found for text in texts] == [f"a photo of a {n}" for n in NAMES]
    expected = torch.stack([centre_crop(n) for n in range(SAMPLES)])
    assert torch.equal(torch.cat([images for images, _ in found]), expected)


def test_remote_items_are_fetched_once_each(url, bucket):
    dataset = prepare(url, condition_type="label").loader.dataset
    [(images, labels)] = torch.utils.data.DataLoader(dataset, batch_sampler=[[5, 17]])
    assert torch.equal(images, torch.stack([centre_crop(5), centre_crop(17)]))
    assert labels.tolist() == [5, 17]
    assert sum("data.tar" in seen.path for seen in bucket.proxy.requests) == 2
