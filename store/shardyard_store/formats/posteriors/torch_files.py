"""Files written by `torch.save`, read without running anything that they name."""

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

_allowing = threading.Lock()
"""torch keeps its list of allowed names for the whole process."""


def load_plain(data: bytes) -> Any:
    """Tensors, NumPy values, namespaces and Python's plain values. Raises SampleError."""
    import torch

    if torch.__version__ < "2.6":
        raise UsageError(
            f"torch {torch.__version__} cannot load a .pt file safely. Install torch 2.6 or later."
        )
    try:
        with _allowing, warnings.catch_warnings(action="ignore"):
            # Leaving the block withdraws the names, also those that the user had allowed before.
            known = torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([x for x in _allowed() if x not in known]):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # damage surfaces as almost any error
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
    """What `load_plain` gave, with lists for arrays, dicts for namespaces and text for the rest."""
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
def _allowed() -> list[Any]:
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    for value in (np.empty(0), np.float32(0)):
        rebuild: Any = value.__reduce__()[0]
        # Files name it as the NumPy that wrote them did, and NumPy 2 moved it.
        allowed += [
            (rebuild, f"numpy.{c}.multiarray.{rebuild.__name__}") for c in ("core", "_core")
        ]
    return allowed
