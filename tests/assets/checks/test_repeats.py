"""The checks that compare samples give the same messages however the rows are divided."""

from collections import Counter
from itertools import combinations
from unittest.mock import Mock, patch

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_assets.checks import release_checks
from shardyard_assets.checks.repeats import find_repeats
from shardyard_assets.recipes.split_tables import SplitTable
from shardyard_assets.spilling import partitions

SAMPLE = st.fixed_dictionaries(
    {
        "key": st.integers(0, 25).map(str),
        "source": st.sampled_from(["a.tar", "b.tar", "c.tar"]),
        "content_hash": st.integers(0, 25).map(str),
        "media_hash": st.none() | st.integers(0, 25).map(str),
    }
)
SHARDS = st.lists(st.lists(SAMPLE, max_size=12), min_size=1, max_size=4)


def as_table(rows):
    names = ["key", "source", "content_hash"]
    names += ["media_hash"] if any(row["media_hash"] for row in rows) else []
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(names, pa.string())))


def content(row):
    return row["media_hash"] or row["content_hash"]


def groups(rows, value):
    counts = Counter(map(value, rows))
    return [[row for row in rows if value(row) == v] for v, count in counts.items() if count > 1]


def assert_lists(check, count, lines):
    assert (check.outcome == "passed") == (not lines)
    if lines:
        heading, *rest = check.message.splitlines()
        assert f" {count} " in f" {heading}"
        more = [f"and {len(lines) - 5} more"] if lines[5:] else []
        assert [line.strip() for line in rest if line.startswith(" ")] == lines[:5] + more


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(["train", "val", "test"]), SHARDS, min_size=1),
    st.sampled_from([300, 2000, 1 << 20]),
)
def test_the_messages_are_those_of_a_plain_search(shards, memory):
    splits = {
        name: SplitTable(list(map(len, own)), list(map(as_table, own)).__getitem__)
        for name, own in shards.items()
    }
    with patch.multiple(partitions, _MIN_MEMORY=memory, _WRITE_SIZE=1):
        found = find_repeats(splits, partitions.temporary_folder, contents=True)
    find = Mock(return_value=found)
    rows = {name: [row for shard in own for row in shard] for name, own in shards.items()}

    lines = [
        f"{split}: '{same[0]['key']}' is in {' and '.join(row['source'] for row in same)}"
        for split in rows
        for same in groups(rows[split], lambda row: row["key"])
    ]
    assert_lists(release_checks.keys_unique(splits, find), len(lines), lines)

    copies = [(split, same) for split in rows for same in groups(rows[split], content)]
    lines = [
        f"{split}: '{same[0]['key']}' equals '{same[1]['key']}'"
        + (f" and {len(same) - 2} more" if same[2:] else "")
        for split, same in copies
    ]
    count = sum(len(same) - 1 for _, same in copies)
    assert_lists(release_checks.duplicates(splits, find, "warn"), count, lines)

    lines = [
        f"'{row['key']}' in {first} equals '{same[0]['key']}' in {second}"
        for first, second in combinations(sorted(rows, key=lambda name: len(rows[name])), 2)
        for row in rows[first]
        if (same := [other for other in rows[second] if content(other) == content(row)])
    ]
    assert_lists(release_checks.leakage(splits, find, "warn"), len(lines), lines)
