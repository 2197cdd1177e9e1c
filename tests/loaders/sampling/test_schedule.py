"""The arithmetic of steps, ranks and resuming, on numbers alone."""

from dataclasses import replace
from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_loaders.sampling.shares import shares

BATCHES = st.integers(1, 12)


@st.composite
def schedules(draw, endless=None):
    sizes = draw(st.lists(st.integers(12, 60), min_size=1, max_size=3))
    weights = steps = None
    if draw(st.booleans()) if endless is None else endless:
        weights = draw(st.none() | st.tuples(*[st.floats(0.1, 9)] * len(sizes)))
        steps = draw(st.integers(1, 20) | (st.none() if weights else st.nothing()))
    flags = (draw(st.booleans()), draw(st.booleans()))
    seed = draw(st.integers(0, 9))
    return Schedule(
        tuple("abc"[: len(sizes)]),
        tuple(map(Population, sizes)),
        weights,
        draw(BATCHES),
        seed,
        *flags,
        steps,
    )


def epoch_start(schedule, epoch=0):
    return schedule.start_of(epoch, Cursor.epoch_start(0, [0] * len(schedule.spans)))


def endless_steps(schedule, cursor):
    while True:
        for step in schedule.steps(cursor):
            cursor = step.after
            yield step
        cursor = schedule.start_of(cursor.epoch + 1, cursor)


def positions(steps, source):
    taken = [step for step in steps if step.source == source]
    return [at for step in taken for at in range(step.position, step.position + step.samples)]


@given(schedules(endless=False), st.integers(0, 3))
def test_an_epoch_takes_each_source_once(schedule, epoch):
    steps = list(schedule.steps(epoch_start(schedule, epoch)))
    assert len(steps) == schedule.length
    assert [step.after.over for step in steps] == [False] * (len(steps) - 1) + [True]
    for source, size in enumerate(schedule.spans):
        kept = size - size % schedule.global_batch if schedule.drop_last else size
        assert positions(steps, source) == list(range(epoch * size, epoch * size + kept))


@given(schedules(), st.integers(1, 13))
def test_ranks_divide_each_global_batch_evenly_and_in_order(schedule, world_size):
    cursor = epoch_start(schedule, 1)
    ranks = [shares(schedule, cursor, rank, world_size) for rank in range(world_size)]
    for step, *parts in zip(schedule.steps(cursor), *ranks, strict=True):
        indices, seeds = schedule.streams[step.source].at(step.position, np.arange(step.samples))
        real = [share for share, _ in parts if not share.empty]
        assert np.array_equal(np.concatenate([share.indices for share in real]), indices)
        assert np.array_equal(np.concatenate([share.seeds for share in real]), seeds)
        counts = [0 if share.empty else len(share.indices) for share, _ in parts]
        assert max(counts) - min(counts) <= 1


@given(schedules(), st.data())
def test_resuming_anywhere_gives_the_rest(schedule, data):
    steps = list(islice(endless_steps(schedule, epoch_start(schedule)), 40))
    cut = data.draw(st.integers(1, 39))
    assert list(islice(endless_steps(schedule, steps[cut - 1].after), 40 - cut)) == steps[cut:]


@given(schedules(endless=True), st.integers(1, 30), BATCHES)
def test_another_batch_size_leaves_no_gap_in_endless_streams(schedule, cut, global_batch):
    before = list(islice(endless_steps(schedule, epoch_start(schedule)), cut))
    changed = replace(schedule, global_batch=global_batch)
    after = list(islice(endless_steps(changed, before[-1].after), 40))
    assert {step.samples for step in after} == {global_batch}
    for source in range(len(schedule.spans)):
        taken = positions(before + after, source)
        assert taken == list(range(len(taken)))


@given(schedules(endless=False), st.data(), BATCHES)
def test_another_batch_size_finishes_the_epoch(schedule, data, global_batch):
    schedule = replace(schedule, drop_last=False)
    before = list(schedule.steps(epoch_start(schedule)))[
        : data.draw(st.integers(1, schedule.length))
    ]
    after = list(replace(schedule, global_batch=global_batch).steps(before[-1].after))
    for source, size in enumerate(schedule.spans):
        assert positions(before + after, source) == list(range(size))


@given(schedules(), st.integers(1, 4))
def test_jumping_to_an_epoch_equals_reaching_it(schedule, epoch):
    steps = list(
        islice(endless_steps(schedule, epoch_start(schedule)), (epoch + 1) * schedule.length)
    )
    assert list(schedule.steps(epoch_start(schedule, epoch))) == steps[-schedule.length :]
    assert schedule.start_of(epoch - 1, steps[-1].after) == epoch_start(schedule, epoch - 1)


@given(schedules(endless=True), st.integers(1, 20))
def test_steps_per_epoch_only_cuts_the_stream(schedule, steps_per_epoch):
    cuts = (schedule, replace(schedule, steps_per_epoch=steps_per_epoch))
    one, other = ([s[:3] for s in islice(endless_steps(c, epoch_start(c)), 50)] for c in cuts)
    assert one == other
