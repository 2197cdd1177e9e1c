"""Combining one value from each sample into one field of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def collate(name: str, values: Sequence[Any], keys: Sequence[str], buffers: Buffers) -> Any:
    """Stack numbers, arrays and tensors. Return any other values as a list."""
    kinds = set(map(type, values))
    if kinds <= _DTYPES.keys():
        widest = float if float in kinds else int if int in kinds else bool
        return torch.tensor(values, dtype=_DTYPES[widest], device="cpu")
    if not all(map(_is_numeric, values)):
        return list(values)
    tensors = [as_tensor(value) for value in values]
    first = tensors[0]
    for key, tensor in zip(keys, tensors, strict=True):
        if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
            raise UsageError(
                f"'{name}' is {describe(first)} for the key '{keys[0]}', but {describe(tensor)} "
                f"for '{key}', so they cannot be stacked. Pad them to one shape, or give lists."
            )
    return torch.stack(tensors, out=buffers.empty((len(tensors), *first.shape), first.dtype))


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    # torch rejects read-only memory, negative strides and a non-native byte order.
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor)
