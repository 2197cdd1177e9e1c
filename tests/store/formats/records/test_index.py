import zlib
from itertools import pairwise
from unittest import mock

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.formats.records import arrow_file as records
from shardyard_store.formats.records.index import IndexedRecords, count_ranges, index_records
from shardyard_store.io.arrow import table_to_bytes
from tests.store.formats.records.test_arrow_file import columns, write


def indexed(path, rows, mapped=False):
    """The index as it is stored, and a reader that verifies each range's checksum."""
    write(path, rows)
    content = path.read_bytes()
    index = pa.ipc.open_file(table_to_bytes(index_records(path))).read_all()

    def read(number, offset, size, crc):
        data = content[offset : offset + size]
        assert zlib.crc32(data) == crc
        return data

    return index, IndexedRecords("r.arrow", index, memoryview(content) if mapped else read)


@given(st.data(), st.sampled_from([1, 600, 1 << 20]), st.booleans())
def test_any_records_read_back_by_their_ranges(tmp_path_factory, data, batch_bytes, mapped):
    kinds = data.draw(st.dictionaries(st.sampled_from("abcé"), columns()))
    rows = data.draw(st.lists(st.fixed_dictionaries(kinds), max_size=10))
    with mock.patch.object(records, "_BATCH_BYTES", batch_bytes):
        index, file = indexed(tmp_path_factory.mktemp("records") / "r.arrow", rows, mapped)
    assert file.keys() == [f"k{n}" for n in range(len(rows))]
    for number, row in enumerate(rows):
        for name, value in row.items():
            found = file.get(name, number)
            if isinstance(value, np.ndarray):
                assert (found.dtype.name, found.shape) == (value.dtype.name, value.shape)
                np.testing.assert_array_equal(found, value)
            else:
                assert found == value
    ranges = sorted(each for row in range(len(rows)) for each in file.ranges(row, kinds))
    assert all(0 <= number < count_ranges(index) for number, *_ in ranges)
    for (number, offset, size, _), (later, next_offset, *_) in pairwise(ranges):
        assert number < later
        assert offset + size <= next_offset


def test_small_fields_need_no_range_and_the_index_stays_small(tmp_path):
    row = {"latent": np.ones(2000, np.float32), "captions": ["a walk"], "label": 3}
    index, file = indexed(tmp_path / "r.arrow", [row] * 100)
    assert [size for _, _, size, _ in file.ranges(7, row)] == [8000]
    assert index.nbytes < 100 * 100


def test_the_one_field_of_tiny_records_is_not_copied(tmp_path):
    _, file = indexed(tmp_path / "r.arrow", [{"x": np.ones(32, np.float32)}] * 9)
    assert len(list(file.ranges(0, ["x"]))) == 1


def test_the_fields_of_a_wide_record_lie_together(tmp_path):
    row = {name: np.ones(5000, np.float32) for name in "abcdef"}
    _, file = indexed(tmp_path / "r.arrow", [row] * 3)
    ranges = list(file.ranges(1, row))
    assert [number for number, *_ in ranges] == list(range(6, 12))
    assert ranges[-1][1] - ranges[0][1] < 5 * 20_100
