"""The batcher keeps the order, and decodes while the model runs."""

import threading
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step import batches
from shardyard_assets.recipes.model_step.samples import ModelInput, SampleSource
from shardyard_store.errors import SampleError


class Echo:
    def __init__(self, on_run=lambda: None):
        self.batches, self._on_run = [], on_run

    def prepare(self, inputs):
        return inputs

    def group(self, inputs):
        return inputs["kind"]

    def run(self, keys, samples):
        self._on_run()
        self.batches.append([each["kind"] for each in samples])
        return [{"key": key, "weight": np.zeros(100, np.uint8)} for key in keys]


def decode(kind):
    if kind == "broken":
        raise SampleError("it is broken")
    return {"kind": kind}


def results(kinds, model, batch_size, decode=decode):
    def earlier(sample):
        return (lambda: {"key": sample.origin.key}) if sample.digest == "carried" else None

    samples = [
        ModelInput(SampleSource(str(n), "", ""), kind, partial(partial, decode, kind))
        for n, kind in enumerate(kinds)
    ]
    job = ShardJob([], {}, Path(), lambda count: None)
    return job, list(batches.Batcher(job, lambda: model, batch_size).results(samples, earlier))


@given(st.lists(st.sampled_from(["a", "b", "c", "carried", "broken"])), st.integers(1, 5))
def test_every_sample_gets_its_own_result_in_order(kinds, batch_size):
    job, found = results(kinds, model := Echo(), batch_size)
    good = [str(n) for n, kind in enumerate(kinds) if kind != "broken"]
    assert [(sample.origin.key, result["key"]) for sample, result in found] == [
        (k, k) for k in good
    ]
    assert len(job.rejects) == kinds.count("broken")
    assert job.computed == sum(map(len, model.batches)) == len(good) - kinds.count("carried")
    assert all(len(set(batch)) == 1 for batch in model.batches)
    assert len(model.batches) == sum(-(-kinds.count(kind) // batch_size) for kind in "abc")


def test_a_rare_shape_does_not_hold_back_all_results(monkeypatch):
    monkeypatch.setattr(batches, "_MAX_HELD_BYTES", 300)
    results(["rare"] + ["usual"] * 10, model := Echo(), 2)
    assert model.batches.index(["rare"]) == 2


def test_the_next_batch_is_decoded_while_the_model_runs():
    running, decoded = threading.Event(), threading.Event()

    def decode_late(kind):
        if kind == "second":
            assert running.wait(60)
            decoded.set()
        return {"kind": kind}

    def run():
        running.set()
        assert decoded.wait(60)

    assert len(results(["first", "second"], Echo(run), 1, decode_late)[1]) == 2
