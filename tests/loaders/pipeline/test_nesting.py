"""Whatever `collate_fn` returns reaches the device, and is emptied for a rank without samples."""

from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from shardyard_loaders import Loader
from shardyard_loaders.pipeline.nesting import map_tensors


class Pair(NamedTuple):
    first: torch.Tensor
    name: str


@dataclass(frozen=True, slots=True)
class Slotted:
    inner: object


def nested(items):
    tensor = torch.tensor(items)
    return {
        "tuple": (Pair(tensor, "a"), [[tensor], "b"]),
        "mappings": UserDict(a=OrderedDict(b=defaultdict(list, c=tensor))),
        "object": Slotted(SimpleNamespace(queue=deque([tensor]), array=np.array(items))),
        "packed": pack_sequence([tensor]),
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_every_tensor_reaches_the_device_in_its_own_container(workers):
    with Loader(range(8), 4, collate_fn=nested, device="meta", workers=workers) as loader:
        batch = next(iter(loader))
    (pair, ((deep,), text)), mappings, inner = (
        batch["tuple"],
        batch["mappings"],
        batch["object"].inner,
    )
    tensors = [pair.first, deep, mappings["a"]["b"]["c"], inner.queue[0], batch["packed"].data]
    assert all(each.is_meta and each.shape == (4,) for each in tensors)
    assert (pair.name, text, inner.array.shape) == ("a", "b", (4,))
    assert (type(mappings), type(mappings["a"]), mappings["a"]["b"]["d"]) == (
        UserDict,
        OrderedDict,
        [],
    )
    assert batch["packed"].batch_sizes.tolist() == [1] * 4


def test_what_was_given_is_left_as_it_is_even_with_a_cycle():
    plain, model = SimpleNamespace(text="a"), torch.nn.Linear(1, 1)
    given = SimpleNamespace(own=MappingProxyType({"a": torch.ones(1)}), plain=plain, model=model)
    given.cycle = [given]
    doubled = map_tensors(lambda tensor: 2 * tensor, given)
    assert (given.own["a"].item(), doubled.own["a"].item()) == (1, 2)
    assert doubled.plain is plain
    assert doubled.model is model


def test_a_rank_without_samples_gets_the_layout_of_any_batch():
    def collate(items):
        sequences = [torch.ones(3, dtype=torch.int32) for _ in items]
        return {
            "fields": [torch.tensor(items)],
            "time first": pad_sequence(sequences),
            "listed": Slotted(sequences),
            "offsets": np.arange(len(items) + 1),
            "count": len(items),
            "mask": torch.ones(1, 3),
        }

    loader = Loader([7], 1, shuffle=False, rank=1, world_size=2, collate_fn=collate, workers=0)
    [batch] = loader
    assert [(each.shape, each.dtype) for each in batch["fields"]] == [((0,), torch.int64)]
    assert (batch["time first"].shape, batch["mask"].shape) == ((3, 0), (1, 3))
    assert (batch["listed"].inner, batch["offsets"].tolist(), batch["count"]) == ([], [0], 0)
    assert (loader.stats.batches, loader.stats.samples) == (1, 0)
    [(images, names)] = Loader(
        [(torch.ones(2), "a")], 1, shuffle=False, rank=1, world_size=2, workers=0
    )
    assert (images.shape, len(names)) == ((0, 2), 0)
