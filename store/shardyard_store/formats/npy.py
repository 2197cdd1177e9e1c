"""Arrays in NumPy's `.npy` format, as tar members hold them."""

import io
import math
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from shardyard_store.errors import SampleError


def decode_npy(data: bytes) -> npt.NDArray[Any]:
    """Return the array as a read-only view of `data`. Raises SampleError if it is corrupt.

    Unlike `numpy.load`, this never allocates memory, so a false shape in the header is harmless.
    """
    file = io.BytesIO(data)
    try:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if math.prod(shape) * dtype.itemsize != len(data) - file.tell():
            raise ValueError(f"its size does not fit the shape {shape}")
        values = np.frombuffer(data, dtype, offset=file.tell())
        return values.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise SampleError(f"the array is truncated or corrupt ({error})") from error


@lru_cache(maxsize=64)
def pixels_header(shape: tuple[int, ...]) -> bytes:
    """The header that `numpy.save` writes for a uint8 array of this shape."""
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()
