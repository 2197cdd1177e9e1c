"""Walking through whatever a collate function returns: containers and objects, at any depth."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from shardyard_loaders.datasets.deferred import Deferred, DeferredItem

_LEAVES = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})


def map_tensors(function: Callable[[Any], Any], value: Any, _within: tuple[int, ...] = ()) -> Any:
    """Replace each tensor, deferred or not, by `function(tensor)`.

    Whatever holds one is copied, with its type.
    """
    if isinstance(value, torch.Tensor | Deferred | DeferredItem):
        return function(value)
    if type(value) in _LEAVES or id(value) in _within:
        return value
    if type(value) is list and _LEAVES.issuperset(map(type, value)):
        return value
    parts, within = _parts(value), (*_within, id(value))
    if isinstance(value, PackedSequence):
        del parts[1]  # torch requires its `batch_sizes` to stay on the CPU
    return _with_parts(value, {n: map_tensors(function, p, within) for n, p in parts.items()})


def without_samples(one: Any, two: Any, _within: tuple[int, ...] = ()) -> Any:
    """Return the batch of no samples, given those of one sample and of that sample twice.

    Whatever grew from `one` to `two` shrinks by as much again. That finds the axis of the samples
    in any layout, and tells a list of samples from a list of fields.
    """
    if type(one) is not type(two) or id(one) in _within:
        return one
    if isinstance(one, torch.Tensor | np.ndarray):
        if one.shape == two.shape or one.ndim != two.ndim:
            return one
        return one[tuple(slice(_shrunk(a, b)) for a, b in zip(one.shape, two.shape, strict=True))]
    if type(one) is int:
        return _shrunk(one, two) if 0 < one < two else one
    if isinstance(one, list | tuple) and len(one) != len(two):
        return one[: _shrunk(len(one), len(two))]
    others, within = _parts(two), (*_within, id(one))
    parts = {n: without_samples(p, others.get(n), within) for n, p in _parts(one).items()}
    return _with_parts(one, parts)


def _shrunk(one: int, two: int) -> int:
    return max(0, min(one, 2 * one - two))


def _parts(value: Any) -> dict[Any, Any]:
    """Return a container's values or an object's attributes, by key, position or name."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | MutableSequence) and not isinstance(value, bytearray):
        return dict(enumerate(value))
    if isinstance(value, type | ModuleType | torch.nn.Module):  # these are shared, not batched
        return {}
    state: Any = object.__getstate__(value)  # a pair, if the object has slots
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """Return a copy of `value` with some of its parts replaced, or `value` if they are the same."""
    before = _parts(value)
    if not (changed := {name: part for name, part in parts.items() if part is not before[name]}):
        return value
    kind: Any = type(value)
    if isinstance(value, tuple):
        values = list((before | changed).values())
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind(before | changed)
    copied = copy.copy(value)
    for name, part in changed.items():
        if isinstance(copied, MutableMapping | MutableSequence):
            copied[name] = part
        else:
            object.__setattr__(copied, name, part)  # also in a frozen dataclass
    return copied
