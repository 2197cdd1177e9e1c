"""Promise 5 as a check that takes any dataset or mix: the same global batches, however loaded."""

import json
import pickle
import warnings
from itertools import islice
from unittest import mock

import numpy as np
import torch

from shardyard_loaders import Loader, Rollout, Windows
from shardyard_loaders.cache.node_cache import Cache
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.reader import Request, random_substitutes
from shardyard_loaders.mix import sources_of
from shardyard_loaders.workers.buffers import FreshBuffers

GLOBAL_BATCH = 4
EPOCHS = 2


def check_conformance(dataset, **options):
    """`options` go to each loader. Give it 9 to 30 samples, and no multiple of four."""
    for shuffle in (True, "blocks" if "weights" in options else False):
        settings = {"seed": 5, "shuffle": shuffle, "workers": 0} | options
        expected, states = _unbroken(dataset, settings)
        for world_size in (2, 4):
            assert_same_batches(_take(_ranks(dataset, world_size, settings), expected), expected)
        for backend, workers in (("threads", 3), ("processes", 2 if shuffle else 1)):
            ranks = _ranks(dataset, 1, settings | {"backend": backend, "workers": workers})
            assert_same_batches(_take(ranks, expected), expected)
        copy = pickle.loads(pickle.dumps(dataset))
        assert_same_batches(_take(_ranks(copy, 1, settings), expected), expected)
        for step, state in enumerate(states):
            ranks = _ranks(dataset, (1, 2, 4)[step % 3], settings)
            for loader in ranks:
                loader.load_state_dict(json.loads(state))
            assert_same_batches(_take(ranks, expected[step:]), expected[step:])
            assert all(loader.state_dict() == json.loads(states[-1]) for loader in ranks)
    if isinstance(dataset, Dataset) and not options:
        _check_as_a_sequence(dataset)


def check_restores(dataset, settings, layouts):
    """Restore at every step, taking turns with `layouts`: each a world size and loader options.

    Each layout's loaders are kept, so that their workers start only once.
    """
    expected, states = _unbroken(dataset, settings | {"workers": 0})
    jobs = [_ranks(dataset, world_size, settings | options) for world_size, options in layouts]
    try:
        for step, state in enumerate(states[:-1]):
            for loader in (ranks := jobs[step % len(jobs)]):
                loader.load_state_dict(json.loads(state))
            following = expected[step : step + 2]
            assert_same_batches(_take(ranks, following, close=False), following)
            assert all(r.state_dict() == json.loads(states[step + len(following)]) for r in ranks)
    finally:
        for loader in (loader for ranks in jobs for loader in ranks):
            loader.close()


def check_remote(open_remote, local, **options):
    """The batches of `local`. `open_remote` gives its remote twin, with nothing cached."""
    for shuffle, world_size, workers in ((True, 1, 2), ("blocks", 2, 0)):
        settings = {"seed": 5, "shuffle": shuffle, "workers": 0} | options
        expected, states = _unbroken(local, settings)
        remote = pickle.loads(pickle.dumps(open_remote()))
        for ours, theirs in zip(_readers(remote), _readers(local), strict=True):
            assert (ours.info.remote, ours.info.version) == (True, theirs.info.version)
        ranks = _ranks(remote, world_size, settings | {"workers": workers})
        for loader in ranks:
            loader.load_state_dict(json.loads(states[1]))
        assert_same_batches(_take(ranks, expected[1:]), expected[1:])
    if isinstance(remote, Dataset) and not options:
        _check_as_a_sequence(remote)
        _check_all_is_read_ahead(remote)


def _readers(data):
    return [reader_of(each.dataset) for each in sources_of(data).values()]


def _check_all_is_read_ahead(dataset):
    """A range that `ranges` leaves out is still read, but training then waits for it."""
    reader = reader_of(dataset)
    buckets = reader.buckets()
    rows = np.flatnonzero(buckets.ids == buckets.ids[0])[:3] if buckets else np.arange(3)
    request = Request(rows, rows.astype(np.uint64), random_substitutes(len(dataset)))
    with mock.patch.object(Cache, "read", autospec=True, side_effect=Cache.read) as read:
        reader.read(request, FreshBuffers())
    used = {call.args[1:3] for call in read.call_args_list}
    assert set() < used <= {each.address for each in reader.ranges(request)}


def assert_same_batches(found, expected):
    assert len(found) == len(expected)
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not isinstance(ours, dict):
            assert _same(ours, theirs), f"step {step} differs"
            continue
        assert ours.keys() == theirs.keys(), f"step {step}"
        for name in ours:
            assert _same(ours[name], theirs[name]), f"step {step}: '{name}' differs"


def join(batches, like=None):
    """The ranks' batches as one. A batch that is a list or a tuple has a field in each place.

    A field that is a list in `like` is joined row by row: a rank stacks rows of one shape.
    """
    first = batches[0]
    if isinstance(first, list | tuple):
        return type(first)(_join_field(parts, None) for parts in zip(*batches, strict=True))
    return _join_field(batches, like)


def _join_field(parts, like):
    first = parts[0]
    if isinstance(first, dict):
        assert all(part.keys() == first.keys() for part in parts)
        return {n: _join_field([p[n] for p in parts], (like or {}).get(n)) for n in first}
    if isinstance(first, str):  # the source of a mix
        assert set(parts) == {first}
        return first
    if all(map(torch.is_tensor, parts)) and not isinstance(like, list):
        return _cat(parts)
    return (tuple if isinstance(first, tuple) else list)(row for part in parts for row in part)


def endless(loader):
    while True:
        yield from loader


def _cat(tensors):
    """Each rank pads its sequences with zeros, and only to its own longest."""
    if tensors[0].ndim < 2:
        return torch.cat(tensors)
    steps = max(each.shape[1] for each in tensors)
    padding = (t.new_zeros(len(t), steps - t.shape[1], *t.shape[2:]) for t in tensors)
    return torch.cat([torch.cat(pair, 1) for pair in zip(tensors, padding, strict=True)])


def _same(ours, theirs):
    if torch.is_tensor(ours):
        return ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    if isinstance(ours, np.ndarray):
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(_same(ours[n], theirs[n]) for n in ours)
    return ours == theirs


def _ranks(dataset, world_size, settings):
    return [
        Loader(dataset, GLOBAL_BATCH // world_size, rank=rank, world_size=world_size, **settings)
        for rank in range(world_size)
    ]


def _take(ranks, expected, *, close=True):
    """As many global batches as are `expected`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A transform draws")
            steps = islice(zip(*map(endless, ranks), strict=True), len(expected))
            return [join(each, like) for each, like in zip(steps, expected, strict=True)]
    finally:
        for loader in ranks if close else ():
            loader.close()


def _unbroken(dataset, settings):
    """The batches of one rank, and its state before the first and after each."""
    [loader] = _ranks(dataset, 1, settings)
    batches, states = [], [json.dumps(loader.state_dict())]
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            batches.append(batch)
            states.append(json.dumps(loader.state_dict()))
    assert len(batches) == EPOCHS * len(loader) > EPOCHS
    return batches, states


def _check_as_a_sequence(dataset):
    in_order = [key for b in Loader(dataset, 4, shuffle=False, workers=0) for key in b["key"]]
    if reader_of(dataset).buckets():  # they come bucket after bucket
        in_order.sort(key=dataset.table(["key"])["key"].to_pylist().index)
    assert [item["key"] for item in dataset] == in_order
    assert [reader_of(dataset).origin(index).key for index in range(len(dataset))] == in_order
    assert len(set(in_order)) == len(dataset)
    if not isinstance(dataset, Windows | Rollout):  # they refuse negative indices
        assert dataset[-1]["key"] == in_order[-1]
    torch.manual_seed(1)
    first = dataset[2]
    torch.manual_seed(1)
    assert_same_batches([dataset[2]], [first])
    assert len(pickle.dumps(dataset)) < 10_000
