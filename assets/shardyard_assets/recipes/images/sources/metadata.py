"""A sample's metadata, on its way from the source to the `json` member of its shard.

A listing's is a dict in the field `metadata`. Any other stays in its file, since it
may be large: the input's `locator` finds it, and the field `metadata_hash` is its fingerprint.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

from shardyard_assets.inputs.listing import Input, SourceFile
from shardyard_assets.inputs.source_cache import require_unchanged
from shardyard_assets.recipes.images.sources.labels import MISSING_VALUE
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.formats.tar.metadata import check_depth, parse_metadata

INLINE, HASH = "metadata", "metadata_hash"
MAX_ARRAY_VALUES = 16_384
"""The most values of an array that is kept. It admits an embedding, but not a mask or an image."""

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,19}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})")
_LOCAL_NUMBER = re.compile(r"[-+]?(\d+|\d{1,3}([.,\s]\d{3})+)([.,]\d+)?")
_BOOLEANS = {"true": True, "false": False}


def as_json(value: Any) -> Any:
    """Convert a cell to JSON's types. Raises TypeError for what has none, such as an image."""
    check_depth(value)
    return _converted(value)


def _converted(value: Any) -> Any:
    if isinstance(value, Enum):
        return _converted(value.value)
    if hasattr(value, "tolist") and hasattr(value, "reshape"):  # NumPy's and torch's
        if len(value.reshape(-1)) > MAX_ARRAY_VALUES:
            raise TypeError("the array is too large")
        return _converted(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return None if value != value else value  # NaN is pandas' missing value, and not JSON
    if isinstance(value, Mapping):
        return {str(name): _converted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_converted, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_converted, value), key=repr)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else _converted(float(value))
    if isinstance(value, os.PathLike | UUID):
        return str(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


def type_restorer(
    rows: Iterable[Mapping[str, Any]], names: Sequence[str]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function that converts a row's cells in the columns with only numbers, or only booleans.

    A whole column decides, so that `1.10` stays text beside `1.10.2`, and `7` beside `007`.
    """
    kinds: dict[str, set[type]] = {name: set() for name in names}
    for row in rows if names else ():
        for name, found in kinds.items():
            if str not in found and (value := _parse_cell(row.get(name) or "")) is not None:
                found.update(() if MISSING_VALUE.fullmatch(row[name]) else [type(value)])
    typed = {name for name, x in kinds.items() if x and (x <= {int, float} or x == {bool})}

    def restore(row: Mapping[str, Any]) -> dict[str, Any]:
        cells = {name: row.get(name) or None for name in names}
        return {**row, **cells, **{name: _parse_cell(cells[name] or "") for name in typed}}

    return restore


def local_numbers(rows: Iterable[Mapping[str, Any]], names: Sequence[str]) -> dict[str, str]:
    """An example from each column of numbers that stays text for cells such as `1,5` or `1 000`."""
    examples = dict.fromkeys(names, "")
    for row in rows:
        for name in [x for x in examples if row.get(x) and not MISSING_VALUE.fullmatch(row[x])]:
            if not _LOCAL_NUMBER.fullmatch(row[name]):
                del examples[name]
            elif not examples[name] and re.search(r"[^-+.0-9]", row[name]):
                examples[name] = row[name]
        if not examples:
            break
    return {name: cell for name, cell in examples.items() if cell}


@lru_cache(4096)
def _parse_cell(cell: str) -> object:
    if not cell:
        return None
    if _WHOLE.fullmatch(cell):
        return int(cell)
    if _FRACTION.fullmatch(cell) or cell.lower() in ("inf", "-inf"):
        return float(cell)
    return None if MISSING_VALUE.fullmatch(cell) else _BOOLEANS.get(cell.lower(), cell)


class _Merged(dict[str, Any]):
    """Metadata that remembers the rows it was merged from, so that another can be added."""

    rows: list[Mapping[str, Any]]


def merged_metadata(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the rows about one image. A column in which they differ lists each row's value."""
    merged = _Merged()
    rows = merged.rows = [*(first.rows if isinstance(first, _Merged) else [first]), second]
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        filled = [value for value in values if value is not None] or [None]
        merged[name] = filled[0] if all(value == filled[0] for value in filled) else values
    return merged


def with_stored_metadata(sample: Input, file: SourceFile, where: Sequence[Any]) -> Input:
    """Give `sample` the metadata in `file` that `where` describes: its offset, size and hash."""
    offset, size, digest = where
    member = Input("", "", file, span=(offset, size), digest=digest)
    return sample._replace(fields={**sample.fields, HASH: digest}, locator=member)


def with_metadata_file(sample: Input, file: SourceFile, version: str) -> Input:
    """Give `sample` all of `file` as its metadata. `version` changes whenever the file does."""
    return sample._replace(fields={**sample.fields, HASH: version}, locator=Input("", "", file))


def other_fields(entry: Mapping[str, Any], *used: str) -> dict[str, Any]:
    """The field that keeps a JSON object's members, but for the `used` ones, as metadata."""
    others = {name: _converted(value) for name, value in entry.items() if name not in used}
    return {INLINE: others} if others else {}


def has_metadata(fields: Mapping[str, Any]) -> bool:
    return INLINE in fields or HASH in fields


def read_metadata(sample: Input, job: ShardJob) -> tuple[bytes, Any]:
    """Return a sample's `json` member and its value. Raises SampleError if it is malformed."""
    value = sample.fields.get(INLINE)
    if HASH in sample.fields:
        member = job.read(sample.locator)
        if not sample.locator.digest:
            require_unchanged(sample.locator.file, sample.fields[HASH])
        stored = parse_metadata(member)
        if value is None:
            return member, stored
        value = stored | value
    return encode_metadata(value), value


def encode_metadata(value: object) -> bytes:
    """Write a `json` member, which is the same whatever the order of the source's columns."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return text.encode(errors="backslashreplace")  # half of a surrogate pair becomes its escape
