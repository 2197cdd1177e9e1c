import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from shardyard_loaders.sampling.order import draw
from shardyard_loaders.sampling.proportions import Proportions, draw_without_replacement

WEIGHTS = st.lists(st.floats(0.01, 100) | st.integers(1, 9), min_size=1, max_size=9)


@given(WEIGHTS, st.integers(1, 64), st.integers(0, 10**12))
def test_each_step_rounds_each_share_and_the_remainders_are_carried_over(weights, size, start):
    proportions = Proportions(weights, size)
    exact = [Fraction(each) * size / sum(map(Fraction, weights)) for each in weights]
    for step in range(start, start + 20):
        counts = proportions.between(step, step + 1)
        assert sum(counts) == size
        assert all(math.floor(e) <= n <= math.ceil(e) for n, e in zip(counts, exact, strict=True))
        totals = zip(proportions.between(0, step), exact, strict=True)
        assert max(abs(n - step * e) for n, e in totals) <= (1 if len(weights) <= 4 else 2)


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=9), st.integers(1, 5))
def test_whole_weights_come_out_exactly(sizes, passes):
    assert Proportions(sizes, 1).between(0, passes * sum(sizes)) == [passes * n for n in sizes]


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=6), st.integers(0, 99), st.data())
def test_counting_draws_equals_making_them(left, key, data):
    steps = data.draw(st.integers(0, sum(left)))
    urn = [source for source, count in enumerate(left) for _ in range(count)]
    in_order = urn[:steps]
    drawn = [urn.pop(draw(key, 7 + step) % len(urn)) for step in range(steps)]
    for own, taken in ((key, drawn), (None, in_order)):
        expected = list(map(taken.count, range(len(left))))
        assert draw_without_replacement(left, own, 7, steps) == expected
