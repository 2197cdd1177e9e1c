import hashlib

from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.boundaries import stable_runs

samples = st.dictionaries(st.text(min_size=1, max_size=6), st.integers(0, 50), max_size=80)
limits = st.tuples(st.integers(1, 20), st.integers(1, 300))


def runs_of(sizes, max_count, max_size):
    keys = sorted(sizes)
    return [keys[run] for run in stable_runs(keys, [sizes[k] for k in keys], max_count, max_size)]


def by_the_rule(keys, sizes, max_count, max_size):
    if len(keys) <= 1 or (len(keys) <= max_count and sum(map(sizes.get, keys)) <= max_size):
        return [keys] if keys else []
    cut = keys.index(min(keys[1:], key=lambda key: hashlib.sha256(key.encode()).digest()))
    halves = (keys[:cut], keys[cut:])
    return [run for half in halves for run in by_the_rule(half, sizes, max_count, max_size)]


@given(samples, limits)
def test_runs_follow_the_rule(sizes, limit):
    assert runs_of(sizes, *limit) == by_the_rule(sorted(sizes), sizes, *limit)


@given(samples, st.text(min_size=1, max_size=6), st.integers(1, 20))
def test_a_new_key_makes_at_most_three_new_runs(sizes, key, max_count):
    before = runs_of(sizes, max_count, 10**9)
    after = runs_of(sizes | {key: 1}, max_count, 10**9)
    assert sum(run not in before for run in after) <= 3


def test_a_new_key_usually_disturbs_one_run():
    sizes = {f"{number:05d}": 1 for number in range(3000)}
    before = runs_of(sizes, 100, 10**9)
    new = [
        sum(run not in before for run in runs_of(sizes | {f"{number:05d}x": 1}, 100, 10**9))
        for number in range(0, 3000, 60)
    ]
    assert sum(new) / len(new) < 1.2
