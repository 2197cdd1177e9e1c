"""A sample's metadata: its `json` member, and the fields of it that fit a column."""

import json
from collections.abc import Collection
from typing import Any

from shardyard_store.errors import SampleError

METADATA_SUFFIX = "json"
MAX_DEPTH = 100
"""The most levels of lists and objects. Python's own limit varies with the depth of the call."""

Scalar = bool | int | float | str | None


def find_metadata(suffixes: Collection[str]) -> str | None:
    """Return the suffix of a sample's metadata: `json`, or else its only one like `meta.json`."""
    if METADATA_SUFFIX in suffixes:
        return METADATA_SUFFIX
    found = [suffix for suffix in suffixes if suffix.endswith(f".{METADATA_SUFFIX}")]
    return found[0] if len(found) == 1 else None


def parse_metadata(member: bytes | str) -> Any:
    """Parse a `json` member. Raises SampleError if it is malformed, or nested too deeply."""
    try:
        value = json.loads(member)
    except RecursionError:
        raise _too_deep_error() from None
    except ValueError as error:
        raise SampleError(f"its json is not JSON ({error})") from None
    require_shallow(value)
    return value


def require_shallow(value: object) -> None:
    """Raise SampleError if lists and dicts are nested more than `MAX_DEPTH` deep in `value`."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, so that a Python value that holds itself twice does not double each level.
        nested = {id(each): each for each in level if isinstance(each, dict | list | tuple)}
        if not nested:
            return
        level = [
            inner
            for each in nested.values()
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
    raise _too_deep_error()


def scalar_fields(metadata: object) -> dict[str, Scalar]:
    """Return the top-level fields that are neither lists nor objects."""
    fields = metadata.items() if isinstance(metadata, dict) else ()
    return {name: value for name, value in fields if not isinstance(value, dict | list)}


def _too_deep_error() -> SampleError:
    return SampleError(f"its json is nested deeper than the limit of {MAX_DEPTH} levels")
