"""Rows of an Arrow file by ranged reads, against Arrow's own reading of the whole."""

from contextlib import suppress
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.previews.arrow_ranges import ArrowRanges, RowsTooLargeError
from shardyard_store.errors import StoreError
from shardyard_store.io.opening import open_folder

ROWS = 20_000


def write(folder, table, rows_in_batch=None):
    with pa.ipc.new_file(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table, rows_in_batch)
    return open_folder(folder), "t.arrow", (folder / "t.arrow").stat().st_size


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value))
    return value


def varied(count):
    rows = range(count)
    return pa.table(
        {
            "text": [None if n % 7 == 0 else "é" * (n % 5) + str(n) for n in rows],
            "half": np.arange(count).astype(np.float32) / 2,
            "flag": [None if n % 11 == 0 else n % 3 == 0 for n in rows],
            "bytes": pa.array([b"%d" % n for n in rows], pa.large_binary()),
            "pair": pa.array([[n, n + 1] for n in rows], pa.list_(pa.uint32(), 2)),
            "nested": [[{"a": str(k), "b": -n} for k in range(n % 3)] for n in rows],
            "coded": pa.array([f"w{n % 4}" for n in rows]).dictionary_encode(),
        }
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    table = varied(ROWS)
    return table, write(tmp_path_factory.mktemp("arrow"), table)


@given(start=st.integers(0, ROWS - 1), count=st.integers(0, 20))
def test_rows_are_those_that_arrow_reads_at_a_part_of_the_cost(large, start, count):
    table, file = large
    rows = ArrowRanges(*file, budget=file[2] // 3)
    for name in table.column_names:
        expected = table[name].slice(start, count).to_pylist()
        assert plain(rows.column(name, start, start + count)) == expected


def test_a_read_over_the_budget_is_refused(large):
    with pytest.raises(RowsTooLargeError):
        ArrowRanges(*large[1], budget=128 << 10).column("nested", 0, ROWS)


def test_a_fraction_finds_its_row_among_thousands_of_batches(tmp_path):
    file = write(tmp_path, pa.table({"n": np.arange(8000)}), rows_in_batch=2)
    for row in (0, 4321, 7999):
        rows = ArrowRanges(*file, 1 << 20, Fraction(row, 8000))
        assert rows.column("n", rows.row_at_fraction, rows.row_at_fraction + 1) == [row]


@given(place=st.floats(0, 1, exclude_max=True), junk=st.binary(min_size=1, max_size=8))
def test_damage_gives_a_store_error_at_worst(tmp_path, place, junk):
    table = varied(30)
    file = write(tmp_path, table)
    with open(tmp_path / "t.arrow", "r+b") as damaged:
        damaged.seek(int(place * (file[2] - 8)))
        damaged.write(junk)
    with suppress(StoreError):
        rows = ArrowRanges(*file, 1 << 20)
        for name in table.column_names:
            assert len(rows.column(name, 0, 30)) <= 30
