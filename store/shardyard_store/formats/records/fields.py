"""The types that a record's fields may have, and the check that records agree on them."""

import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import ShardyardError

TEXT, BYTES, BFLOAT16 = "str", "bytes", "bfloat16"
LACKING = "lacking_fields"
"""The release's table that lists, for a split that has not all of its `fields`, the others."""

_TYPES_HINT = "A field holds a number, an array, a tensor, text, a list of texts or bytes."


class FieldError(ShardyardError):
    """A record holds a value that cannot be stored, or its fields disagree with another's."""


class Field(NamedTuple):
    dtype: str
    """A NumPy dtype's name, `TEXT`, `BYTES` or `BFLOAT16`."""
    shape: tuple[int | None, ...]
    """The shape, empty for a scalar. None stands for a length that varies between records."""

    @property
    def stacks(self) -> bool:
        """Whether the values can be stacked into one tensor: they are numeric, and of one shape."""
        return self.dtype not in (TEXT, BYTES) and None not in self.shape

    def __str__(self) -> str:
        if self.dtype == TEXT:
            return "a list of texts" if self.shape else "text"
        return f"a {len(self.shape)}-D array of {self.dtype}" if self.shape else self.dtype


Fields = dict[str, Field]


class BFloat16(NamedTuple):
    """An array to be stored as bfloat16. NumPy lacks that type, so it is read as float32."""

    bits: npt.NDArray[np.uint16]

    @classmethod
    def of(cls, values: npt.NDArray[Any]) -> "BFloat16":
        """Round finite values to the nearest, and a tie to even."""
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        return cls(((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16))

    def widened(self) -> npt.NDArray[np.float32]:
        return (self.bits.astype(np.uint32) << 16).view(np.float32)


def stored_value(value: object) -> tuple[Field, Any]:
    """Return the value's type, and a copy of the value in the form in which it is written.

    Raises ValueError, with a message that reads on from the field's name.
    """
    if isinstance(value, BFloat16):
        return Field(BFLOAT16, value.bits.shape), value.bits
    if isinstance(value, str):
        return Field(TEXT, ()), value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return Field(BYTES, ()), bytes(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO" and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return Field(TEXT, (None,)), [each.encode() for each in value]
    if isinstance(value, np.ma.MaskedArray):
        raise ValueError("it is a masked array. Fill it, or give its mask as another field.")
    # The value cannot be a tensor unless torch is imported already, so never import it here.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        try:
            value = value.numpy(force=True)
        except TypeError:
            raise ValueError(f"it is a {value.dtype} tensor. Make it dense, in float32.") from None
    try:
        array = np.array(value, order="C")
    except (ValueError, TypeError, RuntimeError):
        raise ValueError("its parts make no single array. Join them, or pad them.") from None
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        kind = f"an array of {array.dtype}" if array.ndim else f"{value!r:.60}"
        raise ValueError(f"it is {kind}. {_TYPES_HINT}")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Field(array.dtype.name, array.shape), array


def join_fields(first: Fields, second: Fields, first_name: str, second_name: str) -> Fields:
    """Merge the fields of two records or shards, with None for each length that differs.

    Raises FieldError, which names the two as `first_name` and `second_name`, if they differ in
    anything else.
    """
    if first == second:
        return first
    for name in (*first, *second):
        if name not in first or name not in second:
            has, lacks = (first_name, second_name) if name in first else (second_name, first_name)
            raise FieldError(
                f"The field '{name}' is in {has}, but not in {lacks}. "
                "Give every record the same fields."
            )
    joined = {}
    for name, one in first.items():
        other = second[name]
        if one.dtype != other.dtype or len(one.shape) != len(other.shape):
            hint = ""
            if Field(TEXT, (None,)) in (one, other):
                hint = " An empty list counts as one of texts: write np.array(values, dtype=...)."
            raise FieldError(
                f"The field '{name}' is {one} in {first_name}, but {other} in {second_name}. "
                f"Give it one type in every record.{hint}"
            )
        lengths = zip(one.shape, other.shape, strict=True)
        joined[name] = Field(one.dtype, tuple(a if a == b else None for a, b in lengths))
    return joined


def fields_to_json(fields: Fields) -> dict[str, Any]:
    return {name: {"dtype": f.dtype, "shape": list(f.shape)} for name, f in fields.items()}


def released_fields(tables: Mapping[str, Any], shard_id: str) -> Fields:
    """The fields of a release's shard, given the release's tables."""
    lacking = tables.get(LACKING, {}).get(shard_id.rpartition("-")[0], ())
    fields = fields_from_json(tables.get("fields", {}))
    return {name: field for name, field in fields.items() if name not in lacking}


def fields_from_json(value: Mapping[str, Any] | str) -> Fields:
    described = json.loads(value) if isinstance(value, str) else value
    return {name: Field(f["dtype"], tuple(f["shape"])) for name, f in described.items()}
