"""Combining samples into a batch: as Shardyard's datasets do, or as torch's DataLoader does."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate  # torch's manual documents it

from shardyard_loaders.datasets.deferred import DeferredItem
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_listed: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The arrays of ragged fields that are in use, by `id`."""


def keep_listed(value: object) -> None:
    """Have `collate_items` list this array, even in a batch whose shapes happen to agree."""
    if isinstance(value, torch.Tensor | np.ndarray):
        _listed[id(value)] = value


def collate_items(items: Sequence[Any], buffers: Buffers) -> Any:
    """Collate dicts field by field, and dicts within them too. Other items go to torch.

    Numbers, and arrays of one shape, are stacked. Everything else is listed, with None for an item
    that lacks the field.
    """
    if not all(isinstance(item, Mapping) for item in items):
        return collate_as_torch(items, buffers)
    keys = [item.get("key", row) for row, item in enumerate(items)]
    return _collate_dicts(items, keys, buffers)


def _collate_dicts(
    items: Sequence[Mapping[str, Any]], keys: Sequence[str], buffers: Buffers
) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name in {name: None for item in items for name in item}:
        values: list[Any] = [item.get(name) for item in items]
        if all(isinstance(value, Mapping) for value in values):
            batch[name] = _collate_dicts(values, keys, buffers)
        elif len({getattr(value, "shape", ()) for value in values}) > 1 or all(
            id(value) in _listed for value in values
        ):
            batch[name] = values
        else:
            batch[name] = collate(name, values, keys, buffers)
    return batch


def collate_as_torch(items: Sequence[Any], buffers: Buffers) -> Any:
    """Give the result of torch's `default_collate`, with its tensors allocated from `buffers`."""
    rules: Any = torch_collate.default_collate_fn_map | {torch.Tensor: partial(_stack, buffers)}
    try:
        return torch_collate.collate(items, collate_fn_map=rules)
    except (RuntimeError, TypeError, KeyError) as error:
        raise UsageError(
            f"torch cannot collate the dataset's items ({type(error).__name__}: {error}). Make "
            "them tensors of one shape, or pass a collate_fn to the loader."
        ) from error


def is_plain(value: object) -> bool:
    """Whether this is a dense tensor on the CPU, which can be copied into a buffer without loss."""
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and value.is_cpu
        and not (value.is_nested or value.is_quantized or value.requires_grad)
    )


def _stack(buffers: Buffers, tensors: Sequence[torch.Tensor], *, collate_fn_map: Any) -> Any:
    first = tensors[0]
    if is_plain(first):
        kinds = {(type(each), each.dtype, each.requires_grad) for each in tensors}
        if len(kinds) == 1:
            out = buffers.empty((len(tensors), *first.shape), first.dtype)
            return torch.stack(tuple(tensors), out=out)
    return torch_collate.default_collate_fn_map[torch.Tensor](tensors)


def collate(name: str, values: Sequence[Any], keys: Sequence[str], buffers: Buffers) -> Any:
    """Make one field of a batch. Stack numbers, arrays and tensors, and return a list of others."""
    kinds = set(map(type, values))
    if kinds <= _DTYPES.keys():
        widest = float if float in kinds else int if int in kinds else bool
        return torch.tensor(values, dtype=_DTYPES[widest], device="cpu")
    if kinds == {DeferredItem}:
        return values[0].batch.concatenate([value.batch for value in values], buffers)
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
