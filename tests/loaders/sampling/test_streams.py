"""Weights, repeats, groups, exclusions and mixes per sample, on numbers alone."""

import hashlib
from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_loaders.sampling.shares import shares
from shardyard_store.errors import UsageError

SHUFFLES = st.sampled_from([True, False, "blocks"])
GROUPS = st.lists(st.integers(1, 200), min_size=1, max_size=5).flatmap(
    lambda sizes: st.randoms(use_true_random=True).map(
        lambda random: np.array(random.sample(range(len(sizes)), sum(sizes), counts=sizes))
    )
)


def schedule_of(*populations, batch=4, shuffle=True, drop_last=False, weights=None, **options):
    names = tuple("abcdefgh"[: len(populations)])
    steps = options.pop("steps_per_epoch", None)
    return Schedule(names, populations, weights, batch, 3, shuffle, drop_last, steps, **options)


def start(schedule, epoch=0):
    return schedule.start_of(epoch, Cursor.epoch_start(0, [0] * len(schedule.names)))


def epoch_of(schedule, epoch=0):
    return [share for share, _ in shares(schedule, start(schedule, epoch), 0, 1)]


def flat(batches, field="indices"):
    return np.concatenate([getattr(share, field) for share in batches])


@st.composite
def schedules(draw):
    """Any combination of options that has a meaning."""
    per, shuffle = draw(st.sampled_from(["batch", "batch", "sample"])), draw(SHUFFLES)
    random, populations = np.random.default_rng(draw(st.integers(0, 99))), []
    for size in draw(st.lists(st.integers(20, 60), min_size=1, max_size=3)):
        weights = random.random(size) if shuffle and draw(st.booleans()) else None
        groups = np.arange(size) % 7 // 3 if per == "batch" and draw(st.booleans()) else None
        excluded = np.arange(draw(st.integers(0, 5)))
        populations.append(Population(size, weights, groups, excluded))
    return schedule_of(
        *populations,
        batch=draw(st.integers(1, 8)),
        shuffle=shuffle,
        drop_last=draw(st.booleans()),
        weights=draw(st.none() | st.tuples(*[st.floats(0.1, 9)] * len(populations))),
        steps_per_epoch=draw(st.none() | st.integers(1, 20)),
        repeats=draw(st.integers(1, 3)),
        per=per,
    )


def cursors(schedule):
    cursor = start(schedule)
    while True:
        for step in schedule.steps(cursor):
            yield (cursor := step.after)
        cursor = schedule.start_of(cursor.epoch + 1, cursor)


def rows(share):
    sources = [share.source] * len(share.seeds) if share.sources is None else share.sources
    return [] if share.empty else list(zip(sources, share.indices, share.seeds, strict=True))


@given(schedules(), st.integers(2, 9), st.data())
def test_any_ranks_resume_anywhere_with_the_same_global_batches(schedule, world_size, data):
    whole = list(shares(schedule, start(schedule, 1), 0, 1))
    assert len(whole) == schedule.length
    cut = data.draw(st.integers(0, len(whole) - 1))
    cursor = whole[cut - 1][1] if cut else start(schedule, 1)
    ranks = [shares(replace(schedule), cursor, rank, world_size) for rank in range(world_size)]
    for (expected, _), *parts in zip(whole[cut:], *ranks, strict=True):
        assert [row for share, _ in parts for row in rows(share)] == rows(expected)
        assert {share.group for share, _ in parts} == {expected.group}


@given(schedules(), st.integers(0, 70), st.integers(1, 70))
def test_advancing_and_rewinding_equal_taking_the_steps(schedule, first, steps):
    taken = [start(schedule), *islice(cursors(schedule), first + steps)]
    assert schedule.advance(taken[first], steps) == taken[-1]
    expected = taken[first]
    if expected.over:
        expected = schedule.start_of(expected.epoch + 1, expected)
    assert schedule.rewind(taken[-1], steps) == expected
    with pytest.raises(UsageError, match=f"only {first + steps} steps"):
        schedule.rewind(taken[-1], first + steps + 1)


def test_rewinding_past_a_change_of_the_batch_size_is_refused():
    small = schedule_of(Population(100), batch=2)
    large = replace(small, global_batch=4)
    cursor = large.advance(small.advance(start(small), 5), 3)
    with pytest.raises(UsageError, match="once had another global batch"):
        large.rewind(cursor, 6)


@pytest.mark.parametrize("size", [300, 100_000])
def test_jumping_to_an_epoch_of_an_unweighted_mix_replays_no_step(size):
    populations = [Population(size + 7 * n) for n in range(8)]
    schedule = schedule_of(*populations, batch=16, steps_per_epoch=1000)
    [expected] = islice(cursors(schedule), 8999, 9000)
    with mock.patch.object(Schedule, "_choose_source", side_effect=AssertionError):
        assert start(schedule, 9).positions == expected.positions


@given(st.integers(1, 300), st.integers(1, 4), SHUFFLES, st.booleans())
def test_repeats_come_running_with_other_seeds(size, repeats, shuffle, weighted):
    weights = np.arange(1.0, size + 1) if weighted and shuffle else None
    population = Population(size, weights, excluded=np.arange(min(2, size - 1)))
    batches = epoch_of(schedule_of(population, shuffle=shuffle, repeats=repeats))
    indices = flat(batches).reshape(size, repeats)
    assert (indices == indices[:, :1]).all()
    assert len(set(flat(batches, "seeds"))) == size * repeats
    if weights is None:
        assert set(indices[:, 0]) == set(range(min(2, size - 1), size))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("grouped", [False, True])
def test_samples_are_drawn_in_proportion_to_their_weights(shuffle, grouped):
    size, kinds = 30_000, np.arange(30_000) % 4
    groups = np.arange(size) % 8 // 3 if grouped else None
    schedule = schedule_of(
        Population(size, np.array([1.0, 0, 2, 5])[kinds], groups), shuffle=shuffle
    )
    batches = epoch_of(schedule)
    indices = flat(batches)
    assert len(indices) == size
    found = np.bincount(kinds[indices]) / size
    assert found.tolist() == pytest.approx([1 / 8, 0, 2 / 8, 5 / 8], abs=0.02)
    assert found[1] == 0
    assert not np.array_equal(indices, flat(epoch_of(schedule, 1)))
    if grouped:
        assert all(len(set(groups[share.indices])) == 1 for share in batches)


def test_equal_weights_draw_with_replacement():
    indices = flat(epoch_of(schedule_of(Population(20_000, np.ones(20_000)), batch=100)))
    assert len(set(indices)) / 20_000 == pytest.approx(1 - np.exp(-1), abs=0.01)


@pytest.mark.parametrize("repeats", [1, 2])
def test_blocks_keep_neighbours_in_one_slot_under_weights_and_repeats(repeats):
    population = Population(9600, 1 + np.arange(9600) % 2.0)
    indices = flat(epoch_of(schedule_of(population, shuffle="blocks", repeats=repeats)))
    assert np.mean(np.abs(indices[4:] - indices[:-4]) <= 3) > 0.95


@given(GROUPS, st.integers(1, 9), SHUFFLES, st.integers(1, 3))
def test_a_batch_holds_one_group_and_each_sample_comes_once(groups, batch, shuffle, repeats):
    population = Population(len(groups), groups=groups)
    batches = epoch_of(schedule_of(population, batch=batch, shuffle=shuffle, repeats=repeats))
    assert all(len(set(groups[share.indices])) == 1 for share in batches)
    assert Counter(flat(batches).tolist()) == dict.fromkeys(range(len(groups)), repeats)
    assert len(batches) == sum(-(-size * repeats // batch) for size in np.bincount(groups))
    assert len(set(flat(batches, "seeds"))) == len(groups) * repeats


@given(GROUPS, st.integers(1, 9), SHUFFLES)
def test_dropping_leaves_out_only_each_groups_remainder(groups, batch, shuffle):
    sizes = np.bincount(groups)
    assume(sizes.max() >= batch)
    population = Population(len(groups), groups=groups)
    batches = epoch_of(schedule_of(population, batch=batch, shuffle=shuffle, drop_last=True))
    assert {len(share.indices) for share in batches} == {batch}
    kept = np.bincount(groups[np.unique(flat(batches))], minlength=len(sizes))
    assert kept.tolist() == (sizes - sizes % batch).tolist()


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_groups_are_interleaved_and_other_samples_are_left_out_in_each_epoch(shuffle):
    groups = np.repeat([0, 1, 2], [403, 402, 83])
    schedule = schedule_of(Population(888, groups=groups), shuffle=shuffle, drop_last=True)
    epochs = [epoch_of(schedule, epoch) for epoch in range(5)]
    assert len({frozenset(range(888)) - set(flat(each).tolist()) for each in epochs}) == 5
    turns = [tuple(share.group for share in each) for each in epochs]
    assert len(set(turns)) == 5
    changes = np.mean([a != b for each in turns for a, b in pairwise(each)])
    assert changes == pytest.approx(1 - (100**2 + 100**2 + 20**2) / 220**2, abs=0.06)


def test_an_endless_stream_that_keeps_remainders_fills_their_batches():
    groups = np.repeat([0, 1], [9, 1])
    batches = epoch_of(schedule_of(Population(10, groups=groups), steps_per_epoch=4))
    assert {len(share.indices) for share in batches} == {4}
    assert set(flat(batches)) == set(range(10))
    assert all(len(set(groups[share.indices])) == 1 for share in batches)


@given(GROUPS, st.booleans(), st.data())
def test_an_excluded_sample_alone_is_replaced_and_within_its_group(groups, weighted, data):
    size = len(groups)
    keepers = np.unique(groups, return_index=True)[1]
    excluded = np.setdiff1d(list(data.draw(st.sets(st.integers(0, size - 1)))), keepers).astype(int)
    weights = np.isin(np.arange(size), keepers) + np.arange(size) % 3.0 if weighted else None
    whole, without = (Population(size, weights, groups, each) for each in (None, excluded))
    before, after = (flat(epoch_of(schedule_of(each))) for each in (whole, without))
    assert np.array_equal(before != after, np.isin(before, excluded))
    assert np.array_equal(groups[before], groups[after])
    assert not np.isin(after, excluded).any()
    assert weights is None or weights[after].all()
    for seed in range(20):  # the substitutes of samples that cannot be decoded
        old, new = whole.substitute(0, seed, 0), without.substitute(0, seed, 0)
        assert (old != new, groups[old], new in excluded) == (old in excluded, groups[new], False)


def test_substitutes_are_uniform_even_if_nearly_all_are_excluded():
    population = Population(10_000, excluded=np.setdiff1d(np.arange(10_000), [0, 17, 9999]))
    drawn = Counter(population.substitute(0, seed, 0) for seed in range(900))
    assert drawn.keys() == {0, 17, 9999}
    assert min(drawn.values()) > 250


@given(st.lists(st.integers(1, 80), min_size=1, max_size=5), st.integers(1, 9), st.integers(1, 3))
def test_a_mix_per_sample_without_weights_gives_each_sample_once(sizes, batch, repeats):
    schedule = schedule_of(*map(Population, sizes), batch=batch, repeats=repeats, per="sample")
    batches = epoch_of(schedule, 2)
    assert {len(share.indices) for share in batches[:-1]} <= {batch}
    pairs = list(zip(flat(batches, "sources").tolist(), flat(batches).tolist(), strict=True))
    expected = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    assert sorted(pairs[::repeats]) == expected
    assert pairs == [pair for pair in pairs[::repeats] for _ in range(repeats)]


def test_a_mix_per_sample_spreads_its_proportions_over_the_ranks():
    populations = Population(50), Population(7), Population(90)
    schedule = schedule_of(
        *populations, batch=8, weights=(0.25, 0.3, 0.45), steps_per_epoch=50, per="sample"
    )
    batches = epoch_of(schedule)
    counts = np.array([np.bincount(share.sources) for share in batches])
    assert (counts.min(axis=0).tolist(), counts.max(axis=0).tolist()) == ([2, 2, 3], [2, 3, 4])
    assert counts.sum(axis=0).tolist() == [100, 120, 180]
    assert all(set(half) == {0, 1, 2} for s in batches for half in s.sources.reshape(2, 4).tolist())
    small = flat(batches)[flat(batches, "sources") == 1][:119].reshape(-1, 7)
    assert (np.sort(small) == np.arange(7)).all()


def test_the_orders_are_those_that_saved_states_rely_on():
    size = 20_000
    weights, groups = 1.0 + np.arange(size) % 5, np.arange(size) % 3
    populations = [
        Population(size, weights),
        Population(size, groups=groups),
        Population(size, groups=np.arange(size) // 100),
        Population(size, weights, groups, excluded=np.arange(size // 2)),
    ]
    schedules = [
        *(
            schedule_of(each, shuffle=s, repeats=3)
            for each in populations
            for s in (True, "blocks")
        ),
        schedule_of(populations[0], Population(9), weights=(0.3, 0.7), per="sample"),
        schedule_of(populations[0], Population(9000), per="sample"),
    ]
    digest = hashlib.sha256()
    for schedule in schedules:
        for share, _ in islice(shares(schedule, start(schedule, 1), 0, 1), 50):
            digest.update(repr([share.indices.tolist(), share.seeds.tolist()]).encode())
    assert digest.hexdigest()[:16] == "2a204118cdc34be4"
