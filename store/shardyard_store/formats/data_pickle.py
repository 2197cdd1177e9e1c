"""Reading a pickle of tensors, arrays and plain values, without running anything that it names.

Not even torch's and NumPy's own rebuilding functions are called. A pickled tensor names one that
unpickles more bytes unchecked, and NumPy can be asked to take bytes for object pointers. Stand-ins
take their places, and make only numeric arrays over checked bounds.
"""

import io
import pickle
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
}


def load_data(file: BinaryIO) -> Any:
    """The pickled value, with its tensors as NumPy arrays. Raises ValueError with the cause."""
    try:
        return _resolved(_Unpickler(file).load(), {})
    except _Refused as error:
        raise ValueError(f"it holds {error}, which is not plain data, and was not run") from None
    except OSError:
        raise
    except Exception as error:  # damage surfaces as almost any error
        raise ValueError(f"it is truncated or damaged ({error})") from error


class _Refused(Exception):
    """Its text names what was asked for."""


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.value = np.dtype(code)
        if self.value.kind not in "biufU":
            raise _Refused(f"an array of {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    """NumPy pickles an array as an empty one, and then its content."""

    def __init__(self, *_: object) -> None:
        self.value: Array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C").value


def _holding(values: Array) -> _Array:
    """Wrapped, because a pickle may set the state of whatever it is handed."""
    array = _Array()
    array.value = values
    return array


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None, /) -> _Array:
    flat = np.frombuffer(data, dtype.value)
    if order == "K":
        return _holding(flat.reshape(shape).transpose(axes))
    return _holding(flat.reshape(shape, order=order))


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.value).item()


def _storage(data: bytes) -> _Array:
    """torch's first format: five pickles, then a count and the values."""
    file = io.BytesIO(data)
    magic, _, system, (_, code, *_), _ = (_StorageUnpickler(file).load() for _ in range(5))
    if magic != _TORCH_MAGIC or not system["little_endian"] or code not in _STORAGES.values():
        raise ValueError("a tensor's header is not torch's")
    [count] = struct.unpack("<Q", file.read(8))
    return _holding(np.frombuffer(data, code, count, file.tell()))


def _tensor(storage: _Array, offset: int, shape: Any, strides: Any, *more: Any) -> _Array:
    if any(more[2:]):
        raise _Refused("a tensor whose negation is pending")
    values, size = storage.value, storage.value.itemsize
    if 0 in shape:
        return _holding(np.empty(shape, values.dtype))
    last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if min(offset, last, *shape, *strides) < 0 or last >= values.size:
        raise ValueError("a tensor reaches beyond its storage")
    steps = [step * size for step in strides]
    return _holding(np.ndarray(shape, values.dtype, values, offset * size, steps))


_STAND_INS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": dict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
    "__builtin__.bytes": lambda: b"",
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        full = f"{module}.{name}"
        if stand_in := _STAND_INS.get(full.replace("numpy._core.", "numpy.core.")):
            return partial(stand_in)  # a throwaway, so that setting its state harms nothing
        raise _Refused(full)


class _StorageUnpickler(_Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return pid


def _resolved(value: Any, done: dict[int, Any]) -> Any:
    """`value` with arrays for their stand-ins. A part that comes many times is walked once."""
    if isinstance(value, _Array):
        return value.value
    if isinstance(value, _Dtype | partial):
        raise _Refused("a type or a function")
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {name: _resolved(each, done) for name, each in value.items()}
        else:
            done[id(value)] = type(value)(_resolved(each, done) for each in value)
    return done[id(value)]
