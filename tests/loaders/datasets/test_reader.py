"""The interface between loader and dataset, tried with wrappers of a few lines."""

import tempfile
from dataclasses import replace

import pytest
import torch

from shardyard_loaders import Images, Loader
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.reader import Wrapper
from tests.loaders import data
from tests.loaders.conformance import check_conformance, check_remote


class Mirrored(Wrapper):
    def read(self, request, buffers):
        batch = self.inner.read(request, buffers)
        return batch | {"image": batch["image"].flip(-1)}


class EvenRows(Wrapper):
    def __init__(self, inner):
        super().__init__(inner, length=(inner.info.length + 1) // 2)

    def read(self, request, buffers):
        return self.inner.read(self.doubled(request), buffers)

    def ranges(self, request):
        return self.inner.ranges(self.doubled(request))

    def origin(self, index):
        return self.inner.origin(2 * index)

    def doubled(self, request):
        return replace(
            request,
            indices=2 * request.indices,
            substitutes=lambda seed, attempt: 2 * request.substitutes(seed, attempt),
        )


def wrapped(images):
    return Dataset(Mirrored(EvenRows(reader_of(images))))


def test_wrappers_compose_and_stay_exact(tars):
    dataset = wrapped(Images(tars))
    [batch] = Loader(dataset, 11, shuffle=False, workers=0)
    assert batch["label"].tolist() == list(range(0, 21, 2))
    assert (data.as_array(batch["image"][3]) == data.pixels(6)[:, ::-1]).all()
    check_conformance(wrapped(Images(tars, size=6, crop="random")))


def test_wrappers_keep_read_ahead(tars, bucket, tmp_path, monkeypatch):
    url = bucket.upload(tars)

    def with_empty_cache():
        monkeypatch.setenv("SHARDYARD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        return wrapped(Images(url))

    check_remote(with_empty_cache, wrapped(Images(tars)))


def test_substitutes_come_from_the_rows_that_a_wrapper_shows(tmp_path):
    data.write_tars(tmp_path, [40], lambda n: data.labelled(n) | ({} if n % 4 else {"png": b"no"}))
    loader = Loader(wrapped(Images(tmp_path)), 20, workers=0, on_error="skip")
    [batch] = loader
    assert set(batch["label"].tolist()) == set(range(2, 40, 4))
    assert loader.stats.skipped == 10


def test_a_wrapped_transform_stays_out_of_worker_threads(tars):
    dataset = wrapped(Images(tars, transform=lambda image: torch.rand(3, 2, 2)))
    with (
        pytest.warns(UserWarning, match="A transform draws"),
        Loader(dataset, 4, workers=1, backend="threads") as loader,
    ):
        next(iter(loader))


def test_the_loader_follows_a_subclass_s_length_and_version(tars):
    class FirstFive(Images):
        def __len__(self):
            return 5

    dataset = FirstFive(tars)
    dataset.version = "mine"
    loader = Loader(dataset, 1, workers=0)
    assert sorted(data.flat_keys(loader)) == ["0000", "0001", "0002", "0003", "0004"]
    assert loader.state_dict()["sources"][0]["version"] == "mine"
