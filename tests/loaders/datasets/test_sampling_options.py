"""`weights`, `group_by`, `repeats` and `exclude`, as a user gives them."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardyard_loaders import Images, Loader, Mix, SkipSample
from shardyard_store import ShardyardError
from tests.helpers import REPOSITORY, Project, write_image
from tests.loaders.data import flat_keys, keys, labelled, write_tars

THIRDS = [n % 3 for n in range(21)]


def load(dataset, batch_size=4, **options):
    return Loader(dataset, batch_size, workers=0, **options)


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """Eighteen cats and two dogs."""
    project = Project(tmp_path_factory.mktemp("pets")).with_pets(each=2)
    for number in range(16):
        write_image(project.data / f"train/cat/more{number}.jpg", seed=100 + number)
    project.build()
    return Images("pets", store=project.store, size=4)


def test_balanced_weights_draw_each_label_equally_often(pets):
    batches = load(pets, 20, weights="balanced", steps_per_epoch=40)
    labels = torch.cat([batch["label"] for batch in batches])
    assert 340 < labels.sum() < 460  # 400, deviation 14
    assert len(load(pets, weights="balanced")) == 5


def test_a_column_can_give_the_weights_and_the_groups(pets):
    assert {key[:3] for key in flat_keys(load(pets, weights="label"))} == {"dog"}
    batches = list(load(pets, group_by="label", drop_last=False))
    assert sorted((len(b["key"]), *set(b["label"].tolist())) for b in batches) == [
        (2, 0),
        (2, 1),
        *[(4, 0)] * 4,
    ]


def test_every_kind_of_array_gives_the_same_order(images):
    numbers = [np.array(THIRDS), torch.tensor(THIRDS).bfloat16(), tuple(THIRDS), iter(THIRDS)]
    numbers += [pa.chunked_array([THIRDS[:5], THIRDS[5:]]), list(torch.tensor(THIRDS))]
    expected = keys(load(images, weights=THIRDS))
    for weights in [*numbers, [n * 1e307 for n in THIRDS]]:
        assert keys(load(images, weights=weights)) == expected
    expected = keys(load(images, group_by=THIRDS))
    texts = [["x", None, "a"][n] for n in THIRDS]
    others = [texts, pa.array(texts).dictionary_encode(), np.array([(n, 5) for n in THIRDS])]
    for ids in [*numbers[:3], *others, [[0.0, np.nan, -3][n] for n in THIRDS]]:
        assert keys(load(images, group_by=ids)) == expected


def test_groups_that_give_no_batch_are_named(images, monkeypatch):
    ids = ["wide"] * 3 + ["square"] * 12 + ["tall"] * 6
    with pytest.warns(UserWarning, match=r"3 samples are never.*batch of 4: group wide \(3\)\."):
        loader = load(images, group_by=ids)
    monkeypatch.setenv("RANK", "0")  # trainers start their ranks after the loader is made
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match=r"batch of 8: group wide \(3\); group tall \(6\)"):
        assert len(loader) == 1


@pytest.mark.filterwarnings("error")
def test_a_bucketed_dataset_groups_by_itself_and_also_by_a_group(tmp_path):
    write_tars(tmp_path, [19], lambda n: labelled(n, *((16, 8) if n < 16 else (8, 16))))
    dataset = Images(tmp_path, buckets=[(4, 8), (6, 6), (8, 4)])
    with pytest.warns(UserWarning, match=r"bucket 8x4 \(3\)\. Pass drop_last=False"):
        assert [batch["image"].shape for batch in load(dataset)] == [(4, 3, 4, 8)] * 4
    batches = list(load(dataset, group_by=np.arange(19) % 2, drop_last=False))
    assert sorted(len(batch["key"]) for batch in batches) == [1, 2, 4, 4, 4, 4]
    assert all(len({(int(k) % 2, int(k) < 16) for k in b["key"]}) == 1 for b in batches)


def test_no_substitute_is_excluded_or_of_another_group(images):
    def skip_first(item):
        if int(item["key"]) < 9:
            raise SkipSample
        return item

    excluded = [f"{n:04d}" for n in range(9, 18)]
    loader = load(images.map(skip_first), group_by=THIRDS, exclude=excluded, drop_last=False)
    assert sorted(map(set, keys(loader)), key=min) == [{f"00{n}"} for n in (18, 18, 19, 19, 20, 20)]
    assert loader.stats.skipped >= 9  # an excluded sample may get one of them first


def test_a_state_loads_with_and_without_exclusions(images):
    loader = load(images)
    next(batches := iter(loader))
    state, rest = loader.state_dict(), flat_keys(batches)
    without = load(images, exclude={rest[2], rest[9]})
    without.load_state_dict(state)
    assert without.state_dict() == state
    found = flat_keys(without)
    assert [n for n in range(16) if found[n] != rest[n]] == [2, 9]
    assert not {rest[2], rest[9]} & set(found)


def test_a_mix_takes_options_by_source(images, others):
    mix = Mix({"a": images, "b": others, "again": others})

    def seen(**options):
        loader = load(mix, drop_last=False, **options)
        return Counter((batch["source"], key) for batch in loader for key in batch["key"])

    everything = seen().keys()
    gone = {("a", "0003"), ("b", "b0001"), ("again", "b0001")}
    assert everything - seen(exclude=["0003", "b0001"]).keys() == gone
    assert everything - seen(exclude={"b": ["b0001"]}).keys() == {("b", "b0001")}
    drawn = seen(weights={"b": [1] + [0] * 9}, group_by={"a": THIRDS})
    assert (drawn["b", "b0000"], len(drawn)) == (10, 21 + 1 + 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 20 + [-1]}, "weights is -1 at index 20, for the key '0020'.*negative"),
        ({"weights": [1, np.nan] + [1] * 19}, "weights is nan at index 1.*finite"),
        ({"weights": [np.inf] * 21}, "weights is inf at index 0"),
        ({"weights": [None] + [1] * 20}, "weights is None at index 0"),
        ({"weights": [0] * 21}, "weights are all zero.*positive weight"),
        ({"weights": [1] * 20}, "weights has 20 values.*21 samples.*one for each"),
        ({"weights": ["1"] * 21}, "weights must be numbers"),
        ({"weights": np.ones((21, 2))}, "weights must be numbers"),
        ({"weights": [1, "a"]}, "weights cannot be read as an array"),
        ({"weights": 2}, "weights is a int"),
        ({"weights": {0: 1.0}}, "weights is a dict"),
        ({"weights": "balance"}, "weights: .* no column 'balance'"),
        ({"weights": [1] * 21, "shuffle": False}, "no meaning with shuffle=False"),
        ({"group_by": "kye"}, "group_by: .* no column 'kye'. Did you mean 'key'"),
        ({"group_by": [0]}, "group_by has 1 values"),
        ({"group_by": "key"}, "largest group has 1 samples.*Lower batch_size.*drop_last=False"),
        ({"exclude": ["0001", "21"]}, "exclude: .* no key '21'"),
        ({"exclude": "0001"}, "exclude must be a list of keys"),
        ({"exclude": [1]}, r"exclude takes keys as text.*str\(index\)"),
        ({"exclude": [f"{n:04d}" for n in range(21)]}, "no sample in the dataset.*select"),
        ({"exclude": ["0000"], "group_by": "key", "drop_last": False}, "in the group 0000"),
    ],
)
def test_bad_input_names_the_argument_and_the_cure(images, options, message):
    with pytest.raises(ShardyardError, match=message):
        load(images, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 31}, "give weights by source"),
        ({"group_by": {"c": []}}, "group_by names 'c', which is no source"),
        ({"weights": {"b": [1]}}, "weights of 'b' has 1 values"),
        ({"exclude": ["c0"]}, "no source of the Mix has the key 'c0'"),
        ({"group_by": {"a": THIRDS}}, r"one of its groups.*Mix\(per='batch'\)"),
    ],
)
def test_bad_input_for_a_mix(images, others, options, message):
    with pytest.raises(ShardyardError, match=message):
        load(Mix({"a": images, "b": others}, per="sample"), **options)


def test_balanced_weights_need_labels():
    with pytest.raises(ShardyardError, match=r"weights='balanced': .* no column 'label'.*an array"):
        load(list(range(9)), weights="balanced")


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ({"weights": THIRDS}, {"weights": THIRDS[::-1]}, "other ones.*Pass the same weights"),
        ({"weights": THIRDS}, {}, "with weights, but this loader has none"),
        ({}, {"weights": THIRDS}, "without weights.*Leave weights out"),
        ({"group_by": THIRDS}, {"group_by": sorted(THIRDS)}, "other ones.*Pass the same group_by"),
        ({"group_by": "key", "drop_last": False}, {}, "Pass group_by='key'"),
        ({}, {"group_by": THIRDS}, "without groups or buckets"),
        ({"group_by": THIRDS}, {"group_by": THIRDS, "drop_last": False}, "Pass drop_last=True"),
        ({"group_by": THIRDS}, {"group_by": THIRDS, "batch_size": 3}, "times world_size 4"),
        ({"repeats": 2}, {}, "Pass repeats=2"),
    ],
)
def test_a_state_of_other_sampling_is_refused(images, then, now, message):
    with pytest.raises(ShardyardError, match=message):
        load(images, **now).load_state_dict(load(images, **then).state_dict())


def test_weights_and_repeats_go_on_with_another_batch_size(images):
    options = {"weights": THIRDS, "repeats": 2, "drop_last": False}
    first, second = load(images, 3, **options), load(images, 5, **options)
    before = flat_keys(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert before + flat_keys(second) == flat_keys(load(images, 42, **options))


def test_only_a_state_that_format_1_cannot_express_has_format_2(images, others):
    frozen = json.loads(next((REPOSITORY / "tests/frozen").glob("format-1/states/*")).read_text())
    plain = load(images, exclude=["0001"], collate_fn=list, repeats=1).state_dict()
    assert (plain["format"], plain.keys()) == (1, frozen["state"].keys())
    assert plain["sources"][0].keys() == frozen["state"]["sources"][0].keys()
    for options in ({"weights": THIRDS}, {"group_by": THIRDS}, {"repeats": 2}):
        assert load(images, **options).state_dict()["format"] == 2
    assert load(Mix({"a": images, "b": others}, per="sample")).state_dict()["format"] == 2
    large = load(range(10**6), weights=np.arange(10**6), group_by=np.arange(10**6) % 1000)
    assert len(json.dumps(large.state_dict())) < 600
