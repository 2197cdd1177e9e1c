"""A sample's metadata: its `json` member, and the fields of it that fit a column."""

from collections.abc import Collection
from typing import Any

from shardyard_store.errors import SampleError
from shardyard_store.io.nesting import parse_json, require_shallow

METADATA_SUFFIX = "json"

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
        return parse_json(member)
    except ValueError as error:
        raise SampleError(f"its json is not JSON ({error})") from None


def check_depth(value: object) -> None:
    """Raise SampleError if `value` is nested too deeply to be a field of a `json` member."""
    try:
        require_shallow([value])
    except ValueError as error:
        raise SampleError(f"its metadata cannot be kept: {error}") from None


def scalar_fields(metadata: object) -> dict[str, Scalar]:
    """Return the top-level fields that are neither lists nor objects."""
    fields = metadata.items() if isinstance(metadata, dict) else ()
    return {name: value for name, value in fields if not isinstance(value, dict | list)}
