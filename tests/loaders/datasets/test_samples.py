import numpy as np
import pytest
import torch

from shardyard_loaders import Loader, Samples
from shardyard_store import ShardyardError
from shardyard_store.errors import SampleError
from tests.helpers import Project
from tests.loaders.data import write_tar, write_tars


@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_members_come_as_lists_of_bytes(tmp_path, backend):
    large = np.random.default_rng(0).bytes(1 << 20)
    members = {"a.WAV": large, "a.meta.json": b"{}", "b.wav": b"", "b.key": b"C", "c.wav": b"3"}
    dataset = Samples(write_tar(tmp_path / "0.tar", members))
    first, second = Loader(dataset, 2, shuffle=False, workers=1, backend=backend)
    assert first == {
        "key": ["a", "b"],
        "wav": [large, b""],
        "meta.json": [b"{}", None],
        ".key": [None, b"C"],
    }
    assert second == {"key": ["c"], "wav": [b"3"], "meta.json": [None], ".key": [None]}


def test_suffixes_too_many_to_list_come_with_their_samples(tmp_path):
    write_tars(tmp_path, [300], lambda n: {f"view{n}.npy": b"x"})
    assert Samples(tmp_path)[299] == {"key": "0299", "view299.npy": b"x"}


def test_an_images_release_gives_its_stored_bytes(tmp_path):
    project = Project(tmp_path).with_pets(each=2)
    project.build()
    jpeg = (project.data / "train/dog/001.jpg").read_bytes()
    assert Samples("pets", store=project.store)[3] == {"key": "dog/001", "cls": b"1", "jpg": jpeg}


def test_what_a_transform_gives_is_stacked_where_it_can_be(tars):
    def transform(sample):
        n = int(sample["cls"])
        return {"n": n, "half": n / 2, "odd": n % 2 == 1, "row": np.full(2, n, ">i2"), "l": [n] * n}

    batch = next(iter(Loader(Samples(tars, transform=transform), 3, shuffle=False, workers=1)))
    assert (batch.pop("key"), batch.pop("l")) == (["0000", "0001", "0002"], [[], [1], [2, 2]])
    assert {name: (values.dtype, values.tolist()) for name, values in batch.items()} == {
        "n": (torch.int64, [0, 1, 2]),
        "half": (torch.float64, [0, 0.5, 1]),
        "odd": (torch.bool, [False, True, False]),
        "row": (torch.int16, [[0, 0], [1, 1], [2, 2]]),
    }


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda sample: None, "gave a NoneType for '0000'"),
        (lambda sample: {"x": torch.ones(int(sample["cls"]))}, r"'x' is.*\(1,\) for '0001'.*Pad"),
    ],
)
def test_what_makes_no_batch_is_named(tars, transform, message):
    with pytest.raises(ShardyardError, match=message):
        list(Loader(Samples(tars, transform=transform), 2, shuffle=False, workers=0))


def test_a_transform_may_declare_a_sample_undecodable(tars):
    def transform(sample):
        if sample["key"] == "0001":
            raise SampleError("too short")
        return {}

    loader = Loader(Samples(tars, transform=transform), 21, workers=0, on_error="skip")
    assert "0001" not in next(iter(loader))["key"]
    assert loader.stats.skipped == 1
