"""The order of shuffle="blocks"."""

import json
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_loaders import Loader, Mix, Samples
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_loaders.sampling.shares import shares
from shardyard_loaders.sampling.streams import Stream
from shardyard_loaders.trace import next_step
from shardyard_store.errors import UsageError
from tests.loaders import data
from tests.loaders.conformance import join

SIZES, PLACES, SEEDS = st.integers(1, 20_000), st.integers(1, 70), st.integers(0, 10**6)


def stream(size, places, seed=0):
    return Stream("", Population(size), seed, "blocks", places)


def order(size, places, seed=0, epoch=0):
    return stream(size, places, seed).at(epoch * size, np.arange(size))[0]


def run_starts(indices, places):
    """Which positions do not go on from the same place in the batch before."""
    return np.concatenate([np.ones(places, bool), indices[places:] != indices[:-places] + 1])


@given(SIZES, PLACES, SEEDS)
def test_any_size_and_batch_give_a_permutation(size, places, seed):
    assert np.array_equal(np.sort(order(size, places, seed)), np.arange(size))


def test_more_runs_than_are_shuffled_by_sorting():
    assert np.array_equal(np.sort(order(2**18 + 1, 7)), np.arange(2**18 + 1))


@given(st.integers(1, 10**12), PLACES, st.integers(0, 10**20), st.sets(SIZES, min_size=1))
def test_a_position_gives_the_same_whatever_is_asked_with_it(size, places, position, offsets):
    offsets = sorted(offset % (3 * size) for offset in offsets)
    indices, _ = stream(size, places).at(position, np.array(offsets))
    alone = [stream(size, places).at(position + each, np.arange(1))[0][0] for each in offsets]
    assert indices.tolist() == alone


@given(SIZES, PLACES, SEEDS)
def test_there_are_hardly_more_runs_than_their_length_needs(size, places, seed):
    length = max(1, min(32, size // places // 16))
    assert stream(size, places).run_steps == length
    runs = run_starts(order(size, places, seed), places).sum()
    assert runs <= size // length + 2 * places + 2


def test_places_take_turns_to_begin_a_run():
    starts = run_starts(order(64 * 3200, 64), 64).reshape(-1, 64)
    assert np.percentile(starts.sum(axis=1), [1, 99]).tolist() == [2, 2]


def test_runs_begin_elsewhere_in_other_epochs():
    orders = [order(10**4, 4, epoch=epoch) for epoch in range(8)]
    phases = {np.bincount(each[run_starts(each, 4)] % 32).argmax() for each in orders}
    assert len(phases) > 4


def test_a_batch_of_sorted_classes_is_as_mixed_as_under_a_full_shuffle():
    labels = order(256_000, 64).reshape(-1, 64) // 2560
    classes = np.mean([len(set(batch)) for batch in labels.tolist()])
    assert classes == pytest.approx(100 * (1 - 0.99**64), abs=0.7)
    for place in labels.T[:4]:  # and no place keeps to a part of the data
        assert len(set(place)) > 60


def test_a_trillion_samples_take_no_memory():
    tracemalloc.start()
    try:
        stream(10**12, 4096).at(9 * 10**11, np.arange(64))
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_the_order_is_the_one_that_saved_states_rely_on():
    assert order(100, 2)[:10].tolist() == [41, 11, 42, 12, 43, 17, 80, 18, 81, 19]
    assert order(10**6, 3, seed=1, epoch=2)[:6].tolist() == [
        46317,
        694766,
        411183,
        46318,
        694767,
        411184,
    ]


@given(st.integers(200, 900), st.sampled_from([1, 2, 3, 6]), st.sampled_from([None, 400]), SEEDS)
def test_a_run_stays_with_one_rank(size, world_size, steps_per_epoch, seed):
    schedule = Schedule(("",), (Population(size),), None, 6, seed, "blocks", True, steps_per_epoch)
    own = [share for share, _ in shares(schedule, Cursor.epoch_start(0, [0]), 0, world_size)]
    going_on = [later.indices == share.indices + 1 for share, later in pairwise(own)]
    assert np.mean(going_on) > 1 - 1 / schedule.streams[0].run_steps - 0.12


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Enough samples for runs of three under a global batch of four."""
    return Samples(
        data.write_tars(tmp_path_factory.mktemp("many"), [150, 53], lambda n: {"a": b""})
    )


def global_keys(dataset, world_size, state=None, **options):
    options = {"shuffle": "blocks", "workers": 0, "world_size": world_size} | options
    ranks = [Loader(dataset, 4 // world_size, rank=n, **options) for n in range(world_size)]
    for loader in ranks if state else []:
        loader.load_state_dict(state)
    return [join(each)["key"] for each in zip(*ranks, strict=True)]


def test_each_sample_comes_once_on_any_ranks(many):
    expected = global_keys(many, 1, drop_last=False)
    assert sorted(key for batch in expected for key in batch) == sorted(n["key"] for n in many)
    assert global_keys(many, 4, drop_last=False) == expected
    assert global_keys(many, 2) == expected[:-1] != global_keys(many, 2, shuffle=True)


@pytest.mark.parametrize("kind", ["alone", "endless", "mix", "weights"])
def test_a_state_resumes_on_other_ranks_and_is_traced(many, others, kind):
    sources = {"mix": {"a": many, "b": others}, "weights": {"a": (many, 3), "b": (others, 1)}}
    dataset = Mix(sources[kind]) if kind in sources else many
    options = {"steps_per_epoch": 60} if kind == "endless" else {}
    expected = global_keys(dataset, 1, **options)
    loader = Loader(dataset, 4, shuffle="blocks", workers=0, **options)
    for step, _ in enumerate(loader, 1):
        if step % 7 == 1 and step < len(loader):
            state = json.loads(json.dumps(loader.state_dict()))
            assert global_keys(dataset, (2, 4)[step % 2], state, **options) == expected[step:]
            assert [each.key for each in next_step(state).samples] == expected[step]


def test_a_state_loads_only_on_the_same_global_batch_and_shuffle(many):
    state = Loader(many, 2, shuffle="blocks", rank=1, world_size=2).state_dict()
    with pytest.raises(UsageError, match="Make batch_size times world_size 4"):
        Loader(many, 2, shuffle="blocks", world_size=1).load_state_dict(state)
    with pytest.raises(UsageError, match="Pass shuffle='blocks'"):
        Loader(many, 4).load_state_dict(state)


def test_the_ranks_may_become_known_after_the_state_is_loaded(many, monkeypatch):
    state = Loader(many, 4, shuffle="blocks").state_dict()
    fitting, doubled = (Loader(many, size, shuffle="blocks", workers=0) for size in (2, 4))
    for loader in (fitting, doubled):
        loader.load_state_dict(state)
    with pytest.raises(UsageError, match="has one of 2"):
        next(iter(fitting))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert next(iter(fitting))["key"] == global_keys(many, 1)[0][:2]
    with pytest.raises(UsageError, match="has one of 8"):
        next(iter(doubled))
