"""`collate_fn`, and the batches of a mix per sample."""

import os
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from shardyard_loaders import Images, Loader, Mix, Posteriors
from shardyard_store import ShardyardError
from tests.loaders.conformance import assert_same_batches
from tests.loaders.data import captioned, keys, labelled, write_tars
from tests.posteriors import write_dump


def test_captions_are_tokenised_and_padded_in_the_workers(tmp_path):
    def collate(items):
        tokens = [torch.tensor(list(item["text"].encode())) for item in items]
        return pad_sequence(tokens, batch_first=True), os.getpid()

    dataset = Images(write_tars(tmp_path, [12], captioned))
    with Loader(dataset, 4, shuffle=False, collate_fn=collate) as loader:
        tokens, pids = zip(*loader, strict=True)
    assert os.getpid() not in pids
    texts = [bytes(row.tolist()).rstrip(b"\0").decode() for batch in tokens for row in batch]
    assert texts == [item["text"] for item in dataset]
    assert loader.stats.samples == 12


def test_images_of_different_sizes_reach_the_function_as_they_are(tmp_path):
    dataset = Images(write_tars(tmp_path, [3], lambda n: labelled(n, width=5 + n)))
    [items] = Loader(dataset, 3, shuffle=False, workers=0, collate_fn=list)
    assert [item["image"].shape for item in items] == [(3, 8, 5), (3, 8, 6), (3, 8, 7)]


def test_a_random_function_gives_the_same_on_any_workers_and_leaves_training_alone():
    def mixup(items):
        noise = torch.rand(3, 80, 80).permute(1, 2, 0)  # large, and from outside the buffers
        return {"noise": noise, "more": [2 * noise.double(), torch.rand(2)], "lam": random.random()}

    before = torch.get_rng_state(), random.getstate()
    expected = list(Loader(range(40), 2, collate_fn=mixup, workers=0))
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])
    assert len({batch["lam"] for batch in expected}) == 20
    with Loader(range(40), 2, collate_fn=mixup, workers=2) as loader:
        assert_same_batches(found := list(loader), expected)
    assert found[0]["noise"].stride() == expected[0]["noise"].stride()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_that_raises_is_named_with_its_samples(images, workers):
    with pytest.raises(KeyError, match=r"collate_fn raised this on the keys \['0000', '0001'\]"):
        list(Loader(images, 2, shuffle=False, workers=workers, collate_fn=lambda x: x[0]["text"]))


@pytest.mark.parametrize("per", ["batch", "sample"])
def test_the_items_of_a_mix_name_their_source(images, others, per):
    mix = Mix({"a": images, "b": others}, per=per)
    batches = list(Loader(mix, 4, workers=0, collate_fn=list))
    assert keys(Loader(mix, 4, workers=0)) == [[item["key"] for item in b] for b in batches]
    assert {(e["source"], e["key"][0]) for b in batches for e in b} == {("a", "0"), ("b", "b")}
    clash = Mix({"a": images, "b": others.map(lambda item: item | {"source": 1})}, per=per)
    with pytest.raises(ShardyardError, match="'b' has a column 'source'"):
        list(Loader(clash, 4, workers=0))


def test_a_field_that_only_some_sources_have_is_a_list_on_every_rank(images, tmp_path):
    web = Images(write_tars(tmp_path, [5], captioned))
    mix = Mix({"pets": (images, 1), "web": (web, 1)}, per="sample")
    whole = next(iter(Loader(mix, 2, shuffle=False, workers=0)))
    assert (whole["source"], whole["image"].shape) == (["pets", "web"], (2, 3, 8, 12))
    assert (whole["label"], whole["text"]) == ([0, None], [None, web[0]["text"]])
    for rank in range(2):
        own = next(iter(Loader(mix, 1, shuffle=False, rank=rank, world_size=2, workers=0)))
        assert_same_batches([own], [{name: each[rank : rank + 1] for name, each in whole.items()}])


def test_posteriors_of_two_sources_are_padded_together(tmp_path):
    write_dump(tmp_path)
    dataset = Posteriors(tmp_path)
    mixed = next(iter(Loader(Mix({"a": dataset, "b": dataset}, per="sample"), 8, shuffle=False)))
    alone = next(iter(Loader(dataset, 4, shuffle=False)))
    assert mixed.pop("source") == ["a", "b"] * 4
    assert_same_batches([{name: each[::2] for name, each in mixed.items()}], [alone])


def test_tuples_of_two_sources_are_collated_as_torch_does():
    mix = Mix({"a": [(0, "x")] * 3, "b": [(1, "y")] * 3}, per="sample")
    numbers, names = next(iter(Loader(mix, 2, workers=0)))
    assert (numbers.tolist(), list(names)) == ([0, 1], ["x", "y"])
