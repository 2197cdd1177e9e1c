import pytest

from shardyard_loaders import Loader, Mix, Samples
from shardyard_store import ShardyardError
from tests.loaders.data import flat_keys, write_tars


def test_sources_are_drawn_by_weight_and_reshuffled_whenever_they_run_out(tmp_path):
    a, b = (
        Samples(write_tars(tmp_path / n, [size], prefix=n)) for n, size in (("a", 21), ("b", 10))
    )
    loader = Loader(Mix({"a": (a, 1), "b": (b, 3)}), 4, steps_per_epoch=100, workers=0)
    batches = [batch for _ in range(8) for batch in loader]
    assert all([key[0] for key in batch["key"]] == [batch["source"]] * 4 for batch in batches)
    assert 550 < sum(batch["source"] == "b" for batch in batches) < 650  # 600, deviation 12
    for name, size in (("a", 21), ("b", 10)):
        stream = flat_keys(batch for batch in batches if batch["source"] == name)
        passes = [tuple(stream[n * size : (n + 1) * size]) for n in range(len(stream) // size)]
        assert {len(set(each)) for each in passes} == {size}
        assert len(set(passes)) == len(passes)


def test_the_epoch_is_the_weighted_mean_size(images, others):
    assert len(Loader(Mix({"a": (images, 1), "b": (others, 3)}), 2)) == 6  # 12.75 samples
    assert len(Loader(Mix({"a": (others, 0.1), "b": (others, 0.7)}), 5)) == 2


@pytest.mark.parametrize("shuffle", [True, False])
def test_without_weights_every_sample_comes_once(images, others, shuffle):
    loader = Loader(Mix({"a": images, "b": others}), 4, shuffle=shuffle, drop_last=False, workers=0)
    epochs = [list(loader) for _ in range(3)]
    assert len(loader) == 6 + 3
    assert all(len(flat_keys(each)) == len(set(flat_keys(each))) == 31 for each in epochs)
    turns = {"".join(batch["source"] for batch in each) for each in epochs}
    assert len(turns) == 3 if shuffle else turns == {"aaaaaabbb"}


def test_two_sources_of_one_size_have_unrelated_orders(images):
    batches = list(Loader(Mix({"a": images, "b": images}), 21, workers=0))
    assert batches[0]["key"] != batches[1]["key"]


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "1", None])
def test_a_weight_must_be_positive(images, weight):
    with pytest.raises(ShardyardError, match=r"weight of 'b' must be a positive.*remove it"):
        Mix({"a": (images, 1), "b": (images, weight)})


def test_wrong_sources_are_named(images, others):
    for sources, message in [
        ({}, "at least one source"),
        ({"a": (images, 1), "b": others}, "'b' has no weight"),
        ({"a": "pets"}, "'a' is a str"),
        ({1: images}, "named by strings"),
    ]:
        with pytest.raises(ShardyardError, match=message):
            Mix(sources)
    with pytest.raises(ShardyardError, match="source 'b' has 10 samples"):
        Loader(Mix({"a": (images, 1), "b": (others, 1)}), 11)


def test_a_list_pairs_any_dataset_with_its_weight():
    [batch] = Loader(Mix({"a": [range(4), 1.0]}), 4, shuffle=False, workers=0)
    assert batch.tolist() == [0, 1, 2, 3]
