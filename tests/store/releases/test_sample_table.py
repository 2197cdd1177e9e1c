from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.io.arrow import map_table
from shardyard_store.releases.sample_table import join_shards, sample_rows, with_metadata

FROZEN = Path(__file__).parents[2] / "frozen/format-1/store/datasets"


def shard(*rows, **own):
    keys = [str(number) for number in range(len(rows))]
    return sample_rows(with_metadata(pa.table({"key": pa.array(keys, pa.string())} | own), rows))


@pytest.mark.parametrize(
    ("name", "first", "absent"),
    [
        ("pets", ["key", "label", "width", "height"], "text"),
        ("web", ["key", "label", "source"], "width"),
        ("words", ["key", "source"], "fields"),
        ("moves", ["key", "label", "text"], "latent_mean"),
        ("ocean", ["key", "source"], "label"),
    ],
)
def test_the_shards_of_format_1(name, first, absent):
    stored = list(map(map_table, FROZEN.glob(f"{name}/shards/*/samples.arrow")))
    table = join_shards(map(sample_rows, stored))
    assert len(table) == sum(map(len, stored)) > 0
    assert table.column_names[: len(first)] == first
    assert absent not in table.column_names
    assert {*stored[0].column_names} <= {*sample_rows(stored[0], all_columns=True).column_names}


def test_text_is_the_first_caption():
    table = shard({}, {}, {}, captions=[["a", "b"], [], None])
    assert table["text"].to_pylist() == ["a", None, None]


def test_names_that_clash_with_ours_are_prefixed_and_stay_apart():
    row = {"key": "k", "json_key": 1, "WIDTH": 2, "split": 3, "source": 4, "size": 5, "json_x": 6}
    assert shard(row, source=["a.jpg"]).to_pylist() == [
        {"key": "0", "source": "a.jpg", "json_key": "k", "json_json_key": 1, "json_WIDTH": 2}
        | {"json_split": 3, "json_source": 4, "size": 5, "json_x": 6}
    ]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, None], pa.int64(), [1, None]),
        ([1, float("nan")], pa.int64(), [1, None]),
        ([2**60, 0.5], pa.float64(), [2.0**60, 0.5]),
        ([1, "n/a", 0.5], pa.string(), ["1", "n/a", "0.5"]),
        ([True, 2], pa.string(), ["true", "2"]),
        ([2**64, 1], pa.string(), ["18446744073709551616", "1"]),
        (["\ud83d", "é"], pa.string(), ["\\ud83d", "é"]),
        ([None, None], pa.null(), [None, None]),
    ],
)
def test_mixed_types_within_a_shard_and_between_shards(values, kind, expected):
    rows = [{"x": value} for value in values]
    for table in (shard(*rows), join_shards([shard(), *map(shard, rows)])):
        assert (table["x"].type, table["x"].to_pylist()) == (kind, expected)


SCALARS = st.none() | st.booleans() | st.integers(-999, 999) | st.floats() | st.text(max_size=3)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), SCALARS), max_size=8), st.integers(0, 8))
def test_the_table_does_not_depend_on_where_shards_are_cut(rows, cut):
    whole, joined = shard(*rows), join_shards([shard(*rows[:cut]), shard(*rows[cut:])])
    assert joined.select(whole.column_names).drop(["key"]) == whole.drop(["key"])


def test_only_the_most_frequent_fields_become_columns():
    table = shard(*({"score": n, f"only_{n}": n} for n in range(300)))
    assert (table.num_columns, table["score"].to_pylist()) == (257, list(range(300)))
