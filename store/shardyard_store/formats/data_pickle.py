"""Reading a pickle of tensors, arrays and plain values without running any code that it names.

Even torch's and NumPy's own rebuild functions are unsafe. A pickled tensor names a function that
unpickles further bytes with no check, and NumPy can be told to treat bytes as object pointers. So
substitutes are called instead, which create only numeric arrays and check their bounds.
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
    """Unpickle `file`, with tensors as NumPy arrays. Raises ValueError if unsafe or damaged."""
    try:
        return _unwrap(_Unpickler(file).load(), {})
    except _UnsafeError as error:
        raise ValueError(f"it holds {error}, which is not plain data, and was not run") from None
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise almost any error
        raise ValueError(f"it is truncated or damaged ({error})") from error


class _UnsafeError(Exception):
    """The pickle asks for something that is not plain data. The message says what."""


class _Dtype:
    """The substitute for `numpy.dtype`. It accepts only numbers and strings."""

    def __init__(self, code: str, *_: object) -> None:
        self.value = np.dtype(code)
        if self.value.kind not in "biufU":
            raise _UnsafeError(f"an array of {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    """The substitute for an array. NumPy pickles one as an empty array followed by its state."""

    def __init__(self, *_: object) -> None:
        self.value: Array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C").value


def _wrap(values: Array) -> _Array:
    """Wrap an array, so that the pickle cannot call the real array's `__setstate__`."""
    array = _Array()
    array.value = values
    return array


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None, /) -> _Array:
    flat = np.frombuffer(data, dtype.value)
    if order == "K":
        return _wrap(flat.reshape(shape).transpose(axes))
    return _wrap(flat.reshape(shape, order=order))


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.value).item()


def _storage(data: bytes) -> _Array:
    """Parse a storage in torch's legacy format: five pickles, an element count, then the values."""
    file = io.BytesIO(data)
    magic, _, system, (_, code, *_), _ = (_StorageUnpickler(file).load() for _ in range(5))
    if magic != _TORCH_MAGIC or not system["little_endian"] or code not in _STORAGES.values():
        raise ValueError("a tensor's header is not torch's")
    [count] = struct.unpack("<Q", file.read(8))
    return _wrap(np.frombuffer(data, code, count, file.tell()))


def _tensor(storage: _Array, offset: int, shape: Any, strides: Any, *more: Any) -> _Array:
    """The substitute for `_rebuild_tensor_v2`: a strided view of a storage, with bounds checks."""
    if any(more[2:]):
        raise _UnsafeError("a tensor whose negation is pending")
    values, size = storage.value, storage.value.itemsize
    if 0 in shape:
        return _wrap(np.empty(shape, values.dtype))
    last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if min(offset, last, *shape, *strides) < 0 or last >= values.size:
        raise ValueError("a tensor reaches beyond its storage")
    steps = [step * size for step in strides]
    return _wrap(np.ndarray(shape, values.dtype, values, offset * size, steps))


_SUBSTITUTES: dict[str, Callable[..., object]] = {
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
        if substitute := _SUBSTITUTES.get(full.replace("numpy._core.", "numpy.core.")):
            return partial(substitute)  # a new object, so a pickle that sets its state does no harm
        raise _UnsafeError(full)


class _StorageUnpickler(_Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return pid


def _unwrap(value: Any, memo: dict[int, Any]) -> Any:
    """Replace each `_Array` in `value` by its array. With `memo`, shared parts are done once."""
    if isinstance(value, _Array):
        return value.value
    if isinstance(value, _Dtype | partial):
        raise _UnsafeError("a type or a function")
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) not in memo:
        if isinstance(value, dict):
            memo[id(value)] = {name: _unwrap(each, memo) for name, each in value.items()}
        else:
            memo[id(value)] = type(value)(_unwrap(each, memo) for each in value)
    return memo[id(value)]
