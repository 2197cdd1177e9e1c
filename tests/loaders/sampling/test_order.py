import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_loaders.sampling.order import draw, draw_many, permute, permute_each
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.streams import Stream

KEYS = st.integers(0, 2**64 - 1)


def order(size, seed=0, epoch=0):
    return Stream("", Population(size), seed, True).at(epoch * size, np.arange(size))[0]


def test_draw_gives_the_published_values_of_splitmix64():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [draw(1234567, n) for n in range(3)] == expected


@given(KEYS, st.lists(st.integers(0, 2**63 - 1), min_size=1, max_size=5))
def test_draw_many_equals_draw(key, counters):
    assert draw_many(key, np.array(counters)).tolist() == [draw(key, n) for n in counters]


@pytest.mark.parametrize("size", sorted({2**k + d for k in range(1, 19) for d in (-1, 0, 1)}))
def test_sizes_around_powers_of_two_give_permutations(size):
    assert np.array_equal(np.sort(order(size)), np.arange(size))


@given(st.integers(1, 30_000), KEYS)
def test_any_size_and_key_give_a_permutation(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


@given(st.integers(1, 10**12), st.integers(0, 10**20), st.sets(st.integers(0, 40), min_size=1))
def test_a_position_gives_the_same_whatever_is_asked_with_it(size, position, offsets):
    stream, offsets = Stream("a", Population(size), 3, True), sorted(offsets)
    indices, seeds = stream.at(position, np.array(offsets))
    alone = [stream.at(position + offset, np.arange(1)) for offset in offsets]
    assert indices.tolist() == [index[0] for index, _ in alone]
    assert seeds.tolist() == [seed[0] for _, seed in alone]
    assert all(0 <= index < size for index in indices.tolist())


def test_neighbours_among_a_million_are_unrelated():
    indices = order(10**6)
    for groups in (indices % 16, indices // 62_500, indices // 1000 % 16):  # bits, shard, label
        for distance in (1, 2, 1000):
            pairs = np.bincount(groups[:-distance] * 16 + groups[distance:], minlength=256)
            shares = np.bincount(groups) / len(groups)
            expected = np.outer(shares, shares).ravel() * pairs.sum()
            chi_squared = ((pairs - expected) ** 2 / expected).sum()
            assert 140 < chi_squared < 330  # 225 degrees of freedom, so 225 with a deviation of 21
    assert abs(np.corrcoef(indices, np.arange(10**6))[0, 1]) < 0.005


def test_all_orders_of_four_samples_are_equally_likely():
    counts = Counter(tuple(order(4, epoch=epoch)) for epoch in range(2400))
    assert len(counts) == 24
    assert all(60 < count < 140 for count in counts.values())


@pytest.mark.parametrize("size", [50, 5000])
def test_seed_and_epoch_are_not_added(size):
    orders = [order(size, seed, epoch) for seed, epoch in ((1, 0), (0, 1), (0, 0), (1, 1))]
    assert len({tuple(each) for each in orders}) == 4


def test_each_place_has_a_seed_of_its_own_even_unshuffled():
    indices, seeds = Stream("", Population(100), 0, False).at(0, np.arange(300))
    assert indices.tolist() == [*range(100)] * 3
    assert len(set(seeds.tolist())) == 300


def test_a_trillion_samples_take_no_memory():
    tracemalloc.start()
    try:
        Stream("", Population(10**12), 0, True).at(9 * 10**11, np.arange(64))
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_the_order_is_the_one_that_saved_states_rely_on():
    assert order(10).tolist() == [2, 6, 9, 0, 8, 3, 1, 5, 7, 4]
    assert order(10**4, seed=1, epoch=2)[:5].tolist() == [2837, 6165, 3212, 3081, 7910]


@given(st.lists(st.integers(1, 700), min_size=1, max_size=6), st.integers(0, 2**60), st.data())
def test_many_permutations_at_once_equal_each_alone(sizes, key, data):
    own = np.repeat(sizes, sizes)
    keys = np.repeat(draw_many(key, np.arange(len(sizes))), sizes)
    positions = np.concatenate([np.arange(size) for size in sizes])
    values = permute_each(positions, own, keys, 30)
    for part in np.split(values, np.cumsum(sizes)[:-1]):
        assert sorted(part) == list(range(len(part)))
    rows = data.draw(st.lists(st.integers(0, len(own) - 1), min_size=1))
    assert np.array_equal(permute_each(positions[rows], own[rows], keys[rows], 30), values[rows])


@pytest.mark.parametrize("size", [3, 128, 129, 500])
def test_each_value_comes_first_equally_often(size):
    tries = 200 * size
    keys = draw_many(7, np.arange(tries))
    firsts = permute_each(np.zeros(tries, np.int64), np.full(tries, size), keys, tries)
    assert np.abs(np.bincount(firsts, minlength=size) - 200).max() < 4.5 * 200**0.5
