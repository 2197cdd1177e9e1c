import json
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_loaders import Images, Loader
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.datasets.reader import Identity
from shardyard_loaders.datasets.reopening import reopen
from shardyard_loaders.datasets.tables import take
from shardyard_store.errors import UsageError
from tests.loaders import data
from tests.loaders.conformance import check_conformance, check_remote

CHOSEN = [2, 7, 19]
MASK = [n in CHOSEN for n in range(21)]


def with_noise(item):
    return item | {"noise": torch.rand(2)}


def labels(dataset):
    return [n for b in Loader(dataset, 4, shuffle=False, workers=0) for n in b["label"].tolist()]


@pytest.mark.parametrize(
    "rows",
    [
        [19, 2, 7],
        {19, 2, 7},
        np.array([7, 19, 2], np.uint8),
        torch.tensor(CHOSEN),
        list(torch.tensor(CHOSEN)),
        ["0019", "0002", "0007"],
        np.array(["0019", "0002", "0007"]),
        pa.chunked_array([["0019"], ["0002", "0007"]]),
        MASK,
        np.array(MASK),
        torch.tensor(MASK),
        pa.array([each or None for each in MASK]),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_every_form_of_rows_gives_one_dataset(images, rows):
    dataset = images.select(rows)
    assert labels(dataset) == dataset.table(["label"])["label"].to_pylist() == CHOSEN
    assert dataset.version == images.select(CHOSEN).version


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "chooses none of the 21 samples"),
        ([False] * 21, "chooses none"),
        ([True] * 20, "has 20 values, but .* has 21 samples"),
        ([3, 21], "the index 21, but .* from 0 to 20"),
        ([-1], "the index -1"),
        ([3, 4, 3], "has 3 twice.*`weights`"),
        (["0003", "0003"], "has '0003' twice"),
        (["0003", "3", "4"], "has no key '3', nor 1 more of them. Its keys look like '0000'"),
        ("0003", "must be a list or array"),
        (3, "must be a list or array"),
        ([1.0], "must be a list or array"),
        ([1, None], "must be a list or array"),
        ([1, "0003"], "must be a list or array"),
        (np.zeros((21, 1), bool), "must be a list or array"),
        (lambda item: True, "must be a list or array"),
    ],
)
def test_bad_rows(images, rows, message):
    with pytest.raises(UsageError, match=f"select: .*{message}"):
        images.select(rows)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data())
def test_wrappers_nest_in_any_order(images, drawn):
    dataset, expected = images, [(n, n) for n in range(21)]
    for is_map in drawn.draw(st.lists(st.booleans(), max_size=4)):
        if is_map:
            dataset = dataset.map(lambda item: item | {"label": item["label"] + 100})
            expected = [(n, label + 100) for n, label in expected]
        else:
            rows = drawn.draw(st.sets(st.integers(0, len(expected) - 1), min_size=1))
            dataset, expected = dataset.select(rows), [expected[row] for row in sorted(rows)]
    keys = [f"{n:04d}" for n, _ in expected]
    assert labels(dataset) == [label for _, label in expected]
    assert dataset.table(["key"])["key"].to_pylist() == keys
    assert dataset.by_key(keys[-1])["label"] == expected[-1][1]
    identity = Identity(*json.loads(json.dumps(reader_of(dataset).info.identity)))
    reopened = reopen(identity, dataset.version, len(dataset), None)
    assert reopened.info.version == dataset.version
    assert [reopened.origin(index).key for index in range(len(dataset))] == keys


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(sum), st.data(), st.booleans())
def test_take_across_chunks(sizes, drawn, ascending):
    values = iter(range(100, 200))
    column = pa.chunked_array([[next(values) for _ in range(n)] for n in sizes], pa.int64())
    rows = drawn.draw(st.lists(st.integers(0, sum(sizes) - 1)))
    rows = np.array(sorted(rows) if ascending else rows, np.uint32)
    assert take(column, rows).to_pylist() == [100 + row for row in rows.tolist()]


def test_a_state_loads_only_on_the_same_rows(images):
    state = Loader(images.select([1, 2, 3]), 1).state_dict()
    Loader(images.select(["0003", "0002", "0001"]), 1).load_state_dict(state)
    with pytest.raises(UsageError, match="was saved on version"):
        Loader(images.select([1, 2, 4]), 1).load_state_dict(state)


def test_substitutes_are_selected_rows(tmp_path):
    data.write_tars(tmp_path, [40], lambda n: data.labelled(n) | ({} if n % 4 else {"png": b"no"}))
    loader = Loader(Images(tmp_path).select(range(0, 40, 2)), 20, workers=0, on_error="skip")
    [batch] = loader
    assert set(batch["label"].tolist()) == set(range(2, 40, 4))
    assert loader.stats.skipped == 10


def test_a_selection_keeps_its_parent_s_attributes(tmp_path):
    data.write_tars(tmp_path, [3])
    (tmp_path / "classnames.txt").write_text("a\nb\nc\n")
    assert Images(tmp_path).select([1]).map(dict).classes == ["a", "b", "c"]


def test_exact_and_read_ahead(tars, bucket, tmp_path, monkeypatch):
    def wrapped(place):
        images = Images(place, size=6, crop="random")
        chosen = images.select(pc.greater(images.table(["label"])["label"], 3))
        return chosen.map(with_noise).select(range(1, 15))

    url = bucket.upload(tars)

    def with_empty_cache():
        monkeypatch.setenv("SHARDYARD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        return wrapped(url)

    check_remote(with_empty_cache, wrapped(tars))
    check_conformance(wrapped(tars))
