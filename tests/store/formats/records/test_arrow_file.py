import io
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from shardyard_store.errors import StoreError
from shardyard_store.formats.records import arrow_file as records
from shardyard_store.formats.records.arrow_file import RecordFile, RecordWriter
from shardyard_store.formats.records.fields import FieldError

DTYPES = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes()


@st.composite
def columns(draw):
    """A strategy for the values of one field."""
    dtype, rank = draw(DTYPES | hnp.floating_dtypes()), draw(st.integers(0, 3))
    shapes = hnp.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
    arrays = hnp.arrays(dtype, shapes).map(np.transpose)
    return draw(st.sampled_from([arrays, arrays, st.text(), st.binary(), st.lists(st.text())]))


def write(path, rows):
    with open(path, "wb") as file:
        writer = RecordWriter(file)
        for number, row in enumerate(rows):
            writer.add(f"k{number}", row)
        writer.finish()
    return writer


@given(st.data(), st.sampled_from([1, 600, 1 << 20]))
def test_any_records_read_back_across_batches(tmp_path_factory, data, batch_bytes):
    kinds = data.draw(st.dictionaries(st.sampled_from("abcé"), columns()))
    rows = data.draw(st.lists(st.fixed_dictionaries(kinds), max_size=10))
    path = tmp_path_factory.mktemp("records") / "r.arrow"
    with mock.patch.object(records, "_BATCH_BYTES", batch_bytes):
        writer = write(path, rows)
    pa.ipc.open_file(path).read_all().validate(full=True)
    file = RecordFile(path)
    assert file.keys() == [f"k{n}" for n in range(len(rows))]
    assert file.fields() == writer.fields
    for number, row in enumerate(rows):
        for name, value in row.items():
            found = file.get(name, number)
            if isinstance(value, np.ndarray):
                assert (found.dtype.name, found.shape) == (value.dtype.name, value.shape)
                np.testing.assert_array_equal(found, value)
            else:
                assert found == value


def test_only_lengths_that_vary_are_ragged(tmp_path):
    rows = [{"fixed": np.zeros((2, 3)), "ragged": np.zeros((n, 3))} for n in (2, 0)]
    fields = write(tmp_path / "r.arrow", rows).fields
    assert (fields["fixed"].shape, fields["ragged"].shape) == ((2, 3), (None, 3))


def test_python_values_and_tensors(tmp_path):
    row = {"key": "k0", "b": True, "l": [[1, 2]], "t": torch.ones(2, requires_grad=True)}
    write(tmp_path / "r.arrow", [row | {"names": np.array(["x", "y"])}])
    file = RecordFile(tmp_path / "r.arrow")
    assert file.get("b", 0) is np.True_
    assert (file.get("l", 0).tolist(), file.get("names", 0)) == ([[1, 2]], ["x", "y"])
    assert file.get("t", 0).dtype == np.float32


def test_a_buffer_that_its_maker_reuses_is_copied(tmp_path):
    def reusing(buffer):
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    write(tmp_path / "r.arrow", reusing(np.zeros(1)))
    assert [RecordFile(tmp_path / "r.arrow").get("x", n)[0] for n in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"a": 1},
        1j,
        2**70,
        "\ud800",
        ["a", 1],
        [[1], [1, 2]],
        np.ma.array([1], mask=[True]),
        np.array(["2020"], "M8[Y]"),
        torch.ones(1, dtype=torch.bfloat16),
    ],
    ids=ascii,
)
def test_what_cannot_be_stored_is_refused_by_key_and_field(value):
    with pytest.raises(FieldError, match="the field 'x' of 'k'"):
        RecordWriter(io.BytesIO()).add("k", {"x": value})


def test_a_record_cannot_rename_its_sample():
    with pytest.raises(FieldError, match="is not 'key'"):
        RecordWriter(io.BytesIO()).add("k", {"key": "other"})


def test_a_cut_file_and_a_foreign_one_are_refused(tmp_path):
    write(path := tmp_path / "r.arrow", [{"x": 1}])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(StoreError, match=r"r\.arrow"):
        RecordFile(path)
    table = pa.table({"key": ["a"]})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(StoreError, match="not one of Shardyard's records"):
        RecordFile(path)
