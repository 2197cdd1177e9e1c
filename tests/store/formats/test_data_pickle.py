import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from shardyard_store.formats.data_pickle import load_data
from tests.scenes import Touches, legacy_record

PROTOCOLS = st.integers(2, 5)
SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=4)


def reloaded(value, protocol=4):
    return load_data(io.BytesIO(pickle.dumps(value, protocol)))


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@given(
    hnp.arrays(hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.floating_dtypes(), SHAPES),
    PROTOCOLS,
    st.data(),
)
def test_arrays(array, protocol, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    np.testing.assert_array_equal(reloaded([{"x": array}], protocol)[0]["x"], array, strict=True)


@given(
    hnp.arrays(st.sampled_from(["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]), SHAPES),
    PROTOCOLS,
)
def test_tensors_and_their_views(array, protocol):
    tensor = torch.from_numpy(array)
    views = (
        tensor,
        tensor.flatten()[1::2],
        tensor.transpose(0, -1),
        tensor.expand(2, *array.shape),
    )
    for found, view in zip(reloaded(views, protocol), views, strict=True):
        np.testing.assert_array_equal(found, view.numpy(), strict=True)


@given(PROTOCOLS)
def test_plain_values(protocol):
    value = OrderedDict(a=[1, None, (2.5, "é")], b=b"\xff", c=np.int64(3), d=np.str_("007"))
    assert reloaded(value, protocol) == value


def test_pickles_of_numpy_1():
    data = pickle.dumps(np.arange(3), 2).replace(b"numpy._core.", b"numpy.core.")
    assert load_data(io.BytesIO(data)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("inside_a_tensor", [False, True])
def test_code_is_refused_and_not_run(tmp_path, inside_a_tensor):
    value = Touches(tmp_path / "ran")
    if inside_a_tensor:
        value = Calls(torch.storage._load_from_bytes, pickle.dumps(value, 2))
    with pytest.raises(ValueError, match=r"io\.open, which is not plain data"):
        reloaded([{"x": value}])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value", [np.array([None]), torch.nn.ReLU(), np.ndarray, np.dtype("f4")], ids=repr
)
def test_other_objects_are_refused(value):
    with pytest.raises(ValueError, match="not plain data"):
        reloaded([value])


@pytest.mark.parametrize(
    ("size", "offset", "shape", "stride"), [(4, 2, 3, 1), (4, 0, 2, -1), (0, 0, 9, 1)]
)
def test_a_tensor_cannot_reach_beyond_its_storage(size, offset, shape, stride):
    rebuild, (storage, *_) = torch.zeros(size).__reduce_ex__(4)
    with pytest.raises(ValueError, match="beyond its storage"):
        reloaded(Calls(rebuild, storage, offset, (shape,), (stride,), False, {}))


@given(st.data())
def test_a_file_that_is_cut_anywhere_is_refused(data):
    whole = pickle.dumps([legacy_record(1)])
    with pytest.raises(ValueError, match="truncated or damaged"):
        load_data(io.BytesIO(whole[: data.draw(st.integers(0, 5000))]))
