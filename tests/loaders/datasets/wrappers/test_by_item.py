import os
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from shardyard_loaders import Images, Loader, SkipSample, Trajectories
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.datasets.reader import Request
from shardyard_loaders.datasets.tables import table_of
from shardyard_loaders.datasets.transforms import seed_generators
from shardyard_loaders.workers.buffers import FreshBuffers
from shardyard_store.errors import UsageError
from tests.loaders import data
from tests.loaders.conformance import _check_all_is_read_ahead, check_conformance

Pair = namedtuple("Pair", "left right")
DRAWS = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}


class Items:
    def __init__(self, make, length=11):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Batched(Items):
    def __init__(self, make):
        super().__init__(make)
        self.calls = []

    def __getitems__(self, indices):
        self.calls.append(indices)
        return list(map(self.make, indices))


class Recaptioned(Images):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"text": f"{item['text']} {torch.rand(()).item():f}"}


def batches(dataset, **options):
    return list(Loader(dataset, 4, shuffle=False, **{"workers": 0} | options))


def mixed(n):
    return {"pair": Pair(np.full((100, 90), n, np.float32), f"s{n}"), "list": [n, n / 2], "n": n}


def hugging_face():
    columns = {"x": [[n, n + 1] for n in range(11)], "label": [n % 2 for n in range(11)]}
    return data.saved(columns).select(range(10, -1, -1)).with_format("torch")


TENSORS = TensorDataset(torch.arange(22.0).view(11, 2), torch.arange(11))


@pytest.mark.parametrize(
    "make",
    [
        lambda: TENSORS,
        lambda: TensorDataset(torch.rand(9000, 11).bfloat16().T, torch.arange(11) > 4),
        lambda: Items(mixed),
        lambda: Batched(mixed),
        lambda: Subset(TENSORS, torch.tensor([9, 1, 1, -1, 4])),
        lambda: ConcatDataset([TENSORS, Subset(TENSORS, []), Subset(TENSORS, [3, 2])]),
        lambda: list(range(9)),
        hugging_face,
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_those_of_torch_s_loader(make, workers):
    dataset = make()
    expected = list(DataLoader(dataset, 4))
    assert repr(batches(dataset, workers=workers)) == repr(expected)


@pytest.mark.parametrize("kind", [Items, Batched])
@pytest.mark.parametrize("generator", DRAWS)
def test_a_rare_draw_is_seeded_as_if_every_item_drew(kind, generator):
    def make(index):
        return DRAWS[generator]() if index in (6, 7) else 0.0

    reader = reader_of(kind(make))
    for indices in ([0, 1], [5, 6, 7], [7, 2]):
        seeds = np.array(indices, np.uint64) + 50
        expected = [seed_generators(index + 50) or make(index) for index in indices]
        random.seed(), np.random.seed(), torch.seed()
        batch = reader.read(Request(np.array(indices), seeds, None), FreshBuffers())
        assert batch.tolist() == expected


def from_numpy_s_state(index):
    return np.random.default_rng([np.random.get_state()[1][0], index]).random()


def in_a_fork(index):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item() + index


def then_reseeded(index):
    value = random.random()
    random.seed(1)
    return value


@pytest.mark.parametrize("kind", [Items, Batched])
@pytest.mark.parametrize("make", [from_numpy_s_state, in_a_fork, then_reseeded])
def test_randomness_that_leaves_the_generator_as_it_was_repeats(kind, make):
    runs = []
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        runs.append(torch.cat(batches(kind(make))).tolist())
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 11


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, [0, 1]), lambda d: ConcatDataset([d])]
)
def test_workers_last_until_an_attribute_is_set(wrap):
    items = Items(lambda index: os.getpid(), 2)
    with Loader(wrap(items), 2, workers=1) as loader:
        assert torch.equal(*loader, *loader)
        items.make = lambda index: -1
        assert [batch.tolist() for batch in loader] == [[-1, -1]]


def test_a_changed_length_is_refused():
    loader = Loader(items := Items(int), 4, workers=0)
    items.length = 20
    with pytest.raises(UsageError, match=r"had 11 samples .* now has 20"):
        list(loader)


def test_each_item_is_read_once():
    read = []
    batches(Items(lambda index: read.append(index) or random.random() + np.random.rand()))
    assert read == list(range(11))


def test_an_inherited_getitems_does_not_hide_a_subclass_s_items():
    class Negated(Batched):
        def __getitem__(self, index):
            return -index

    assert batches(Negated(int))[0].tolist() == [0, -1, -2, -3]


def test_a_shorter_subclass_does_not_take_the_labels_of_other_samples(tars):
    class Odd(Images):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return super().__getitem__(2 * index + 1)

    assert batches(Odd(tars))[0]["label"].tolist() == [1, 3, 5, 7]
    with pytest.raises(UsageError, match="has no column 'label'"):
        batches(Odd(tars), group_by="label")


def test_getitems_gets_whole_batches():
    dataset = Batched(int)
    batches(dataset)
    assert dataset.calls == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


@pytest.mark.parametrize("kind", [Items, Batched])
def test_random_skips_are_counted_once(kind):
    def make(index):
        if random.random() < 0.4:
            raise SkipSample
        return index

    loaders = [Loader(kind(make), 11, workers=0, shuffle=False) for _ in range(2)]
    [first], [second] = loaders
    assert first.tolist() == second.tolist()
    replaced = sum(index != found for index, found in enumerate(first.tolist()))
    assert 0 < replaced <= loaders[0].stats.skipped == loaders[1].stats.skipped < 11


def test_a_subclass_s_own_items_are_loaded(tmp_path):
    dataset = Recaptioned(data.write_tars(tmp_path, [9], data.captioned), size=6, crop="random")
    first = batches(dataset)[0]
    assert first["text"][1].startswith(" caption 1 0.")
    assert first["texts"][1] == [" caption 1"]
    assert batches(dataset.select([1]))[0]["text"][0].startswith(" caption 1 0.")
    assert batches(Subset(dataset, [1]))[0]["text"][0].startswith(" caption 1 0.")
    check_conformance(dataset)


def test_a_subclass_may_give_tuples_and_be_longer(tars):
    class Twice(Images):
        def __len__(self):
            return 42

        def __getitem__(self, index):
            item = super().__getitem__(index % 21)
            return item["image"], item["label"]

    assert torch.cat([b[1] for b in batches(Twice(tars))]).tolist() == [*range(21)] * 2
    assert Twice(tars).by_key("23")[1] == 2


def test_torch_s_wrappers_of_our_datasets_keep_keys_and_tables(images, others):
    dataset = Subset(ConcatDataset([images, Subset(others, [4, 2])]), [22, 3, 21])
    [batch] = batches(dataset)
    assert batch["key"] == ["b0002", "0003", "b0004"]
    assert table_of(reader_of(dataset), ["key", "label"]).to_pydict() == {
        "key": batch["key"],
        "label": [2, 3, 4],
    }


def test_a_subclass_and_torch_s_wrappers_keep_read_ahead(tmp_path, bucket):
    url = bucket.upload(data.write_tars(tmp_path / "tars", [9], data.captioned))
    list(Images(url))  # the check sees only what is read from the cache
    _check_all_is_read_ahead(Recaptioned(url))
    _check_all_is_read_ahead(ConcatDataset([Subset(Images(url), [5]), Recaptioned(url)]))


def test_read_ahead_follows_a_subclass_s_random_frames(tmp_path, bucket):
    class Own(Trajectories):
        def __getitem__(self, index):
            return super().__getitem__(index)

    rows = data.frames([30])
    samples = {f"{n:02d}": {"png": row.pop("image")} for n, row in enumerate(rows)}
    columns = dict(zip(samples, rows, strict=True))
    data.write_release(tmp_path / "store", "walks", [samples], {"task": "none"}, columns)
    store = bucket.upload(tmp_path / "store")
    list(Images("walks", store=store))
    _check_all_is_read_ahead(Own("walks", store=store, action_stats=data.ACTION_STATS))


def test_tables_of_other_datasets():
    labelled = Items(int, 4)
    labelled.targets = [5, 6, 7, 8]
    both = ConcatDataset([Subset(labelled, [3, 0]), Subset(hugging_face(), [0, 1])])
    assert table_of(reader_of(both), ["key", "label"]).to_pydict() == {
        "key": ["0", "1", "2", "3"],
        "label": [8, 5, 0, 1],
    }
    with pytest.raises(UsageError, match=r"TensorDataset.* has no column 'label'"):
        table_of(reader_of(TENSORS), ["label"])


def test_a_state_checks_version_and_a_subset_s_indices():
    one, other = Items(int), Items(int)
    one.version, other.version = "a", "b"
    for saved, changed in ((one, other), (Subset(TENSORS, [1, 2]), Subset(TENSORS, [2, 1]))):
        state = Loader(saved, 1).state_dict()
        Loader(saved, 1).load_state_dict(state)
        with pytest.raises(UsageError, match="version"):
            Loader(changed, 1).load_state_dict(state)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Stream(), "a Stream, can only be iterated.*Give it __len__ and __getitem__"),
        (iter([1]), "can only be iterated"),
        (DataLoader(TENSORS), "the place of a DataLoader. Pass its `dataset`"),
        (None, "a NoneType, is not map-style"),
        ([], "has no samples"),
        ("pets", r"Open it first, as in Images\('pets'\)"),
        (Path("pets"), "Open it first"),
        ({"train": TENSORS}, "Pick one of its values"),
        (Images, "Images is a class"),
        (Subset(TENSORS, [11]), "has the index 11, but its dataset has 11 samples"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_map_style_dataset(dataset, message):
    with pytest.raises(UsageError, match=message):
        reader_of(dataset)


@pytest.mark.parametrize("kind", [Items, Batched])
def test_errors_name_the_sample(kind):
    with pytest.raises(ZeroDivisionError, match="raised this for the index 6"):
        batches(kind(lambda index: 1 / (index - 6)))
    with pytest.raises(UsageError, match=r"(?s)pass a collate_fn.*indices \[0, 1, 2, 3\]"):
        batches(kind(torch.zeros))
