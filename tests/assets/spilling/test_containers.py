import pickle
import tempfile
from collections import Counter
from operator import itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.inputs.listing import Input, SourceFile
from shardyard_assets.spilling.containers import (
    SpillDict,
    SpillList,
    column,
    distinct,
    is_spilled,
    repeated,
    spill_sorted,
)
from shardyard_store.errors import StoreError
from tests.assets.spilling.limits import spilling_after

names = st.text("ab\0é\udc80\U0001f600", max_size=2)
pairs = st.lists(st.tuples(names, st.integers()), max_size=60)


@given(st.lists(st.lists(st.integers(), max_size=9), max_size=6), st.slices(40), st.slices(20))
def test_a_list_and_its_slices_act_as_lists(pieces, outer, inner):
    with spilling_after(5):
        rows, expected, slices = SpillList(), [], []
        for number, piece in enumerate(pieces):
            slices.append(rows.add(piece))
            rows.append(number)
            expected += [*piece, number]
    assert is_spilled(rows) == (len(expected) >= 5)
    assert list(map(list, slices)) == pieces
    assert [rows[n] for n in range(-len(rows), len(rows))] == 2 * expected
    assert list(rows[outer][inner]) == expected[outer][inner]
    copy = pickle.loads(pickle.dumps(rows[outer]))
    assert (type(copy), copy) == (list, expected[outer])
    with pytest.raises(IndexError):
        rows[len(expected)]


files = st.builds(SourceFile, names, st.integers(), st.just(1), st.just(2))


@given(st.lists(st.tuples(names, st.none() | files), max_size=12), st.slices(12))
def test_named_tuples_come_back_whole_or_by_column(cells, part):
    inputs = [Input(key, "", file) for key, file in cells]
    with spilling_after(4):
        found = SpillList(inputs)[part]
    assert repr(list(found)) == repr(inputs[part])
    assert repr(list(column(found, "file"))) == repr([each.file for each in inputs[part]])


@given(pairs, pairs, names)
def test_a_dict_acts_as_a_dict(first, second, probe):
    with spilling_after(4):
        found = SpillDict(first)
        for key, value in second:
            found[key] = value
    expected = dict(first + second)
    assert (list(found.items()), len(found)) == (list(expected.items()), len(expected))
    assert found.get(probe) == expected.get(probe)


@given(pairs)
def test_sorting_is_pythons_and_stable(rows):
    with spilling_after(4):
        assert list(spill_sorted(iter(rows), itemgetter(0))) == sorted(rows, key=itemgetter(0))
        assert list(spill_sorted(SpillList(sorted(rows)))) == sorted(rows)


@given(st.lists(names, max_size=40))
def test_repeats_are_found_and_dropped(values):
    with spilling_after(4):
        assert set(repeated(iter(values))) == {x for x, n in Counter(values).items() if n > 1}
        assert list(distinct(SpillList(values))) == list(dict.fromkeys(values))


def test_a_full_temporary_folder_is_explained(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", 0))  # noqa: SIM115
    with spilling_after(4), pytest.raises(StoreError, match=r"No space left.*Set TMPDIR"):
        SpillList(range(10))
