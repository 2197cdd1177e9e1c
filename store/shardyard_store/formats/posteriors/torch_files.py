"""Reading files written by `torch.save`, without running any code that they name."""

import argparse
import io
import pickle
import re
import threading
import warnings
from functools import cache
from typing import Any

import numpy as np

from shardyard_store.errors import SampleError, UsageError

_safe_globals_lock = threading.Lock()
"""Guards torch's list of safe globals, which the whole process shares."""


def load_plain(data: bytes) -> Any:
    """Load a file of tensors, NumPy values, namespaces and plain Python values.

    Raises SampleError if it holds anything else, or is damaged.
    """
    import torch

    if torch.__version__ < "2.6":
        raise UsageError(
            f"torch {torch.__version__} cannot load a .pt file safely. Install torch 2.6 or later."
        )
    try:
        with _safe_globals_lock, warnings.catch_warnings(action="ignore"):
            # `safe_globals` removes its names on exit, so leave out those that the user has
            # allowed.
            known = torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([x for x in _safe_globals() if x not in known]):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can raise almost any error
        refused = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            name = refused[1] or refused[2]
            raise SampleError(
                f"it holds {name}, which is not plain data, and was not run"
            ) from None
        raise SampleError(
            "it is truncated or damaged, or was not written by torch.save with its defaults"
        ) from error


def as_json(value: Any) -> Any:
    """Convert a result of `load_plain` to JSON values.

    Arrays become lists, namespaces become dicts, and any other type that JSON lacks becomes a
    string.
    """
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, set):
        return sorted(map(as_json, value), key=str)
    return value if value is None or isinstance(value, str | int | float) else str(value)


@cache
def _safe_globals() -> list[Any]:
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    for value in (np.empty(0), np.float32(0)):
        rebuild: Any = value.__reduce__()[0]
        # NumPy 2 moved this function, and a file may name it by either path.
        allowed += [
            (rebuild, f"numpy.{c}.multiarray.{rebuild.__name__}") for c in ("core", "_core")
        ]
    return allowed
