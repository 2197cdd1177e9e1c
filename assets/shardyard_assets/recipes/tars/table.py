"""The sample table of one tar."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardyard_assets.recipes.decoding.params import with_guesses
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH, hash_members
from shardyard_assets.recipes.tars.checks import CheckedImage
from shardyard_store.errors import SampleError
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.metadata import (
    Scalar,
    find_metadata,
    parse_metadata,
    scalar_fields,
)
from shardyard_store.releases.sample_table import with_metadata

_COLUMNS = {
    "key": pa.string(),
    "source": pa.string(),
    "content_hash": pa.string(),
    "size": pa.int64(),
    MEDIA_HASH: pa.string(),
    "label": pa.int64(),
}
_DESCRIPTION = {"text": pa.string(), "width": pa.int32(), "height": pa.int32()}


def is_described(suffixes: Iterable[str]) -> bool:
    """Whether a tar has text or metadata. The table of any other is that of store format 1."""
    return any(suffix == "txt" or find_metadata([suffix]) for suffix in suffixes)


class TableBuilder:
    """Collects a row for each sample. Unless `strict`, what cannot be decoded is left null."""

    def __init__(self, source: str, *, strict: bool) -> None:
        self._source = source
        self._strict = strict
        self._rows: list[dict[str, Any]] = []
        self._guesses: list[int | None] = []
        self._metadata: list[Mapping[str, Scalar]] = []

    def add(self, key: str, members: Mapping[str, bytes], image: CheckedImage) -> None:
        """Append a sample. Raises SampleError for a malformed `json`."""
        self._metadata.append(self._fields(members))
        content_hash, media_hash = hash_members(members)
        row = {
            "key": key,
            "source": self._source,
            "content_hash": content_hash,
            "size": sum(map(len, members.values())),
            MEDIA_HASH: media_hash,
            "label": _label(members),
            **dict(zip(("height", "width"), image.shape, strict=False)),
        }
        with suppress(KeyError, ValueError):
            [row["text"]] = decode_captions(members["txt"], by_line=False)
        self._rows.append(row)
        self._guesses.append(image.assumed_max)

    def table(self, *, described: bool) -> pa.Table:
        columns = dict(_COLUMNS)
        for name, kind in _DESCRIPTION.items() if described else ():
            if any(name in row for row in self._rows):
                columns[name] = kind
        table = pa.Table.from_pylist(self._rows, pa.schema(columns))
        return with_metadata(with_guesses(table, self._guesses), self._metadata)

    def _fields(self, members: Mapping[str, bytes]) -> Mapping[str, Scalar]:
        try:
            suffix = find_metadata(members)
            return scalar_fields(parse_metadata(members[suffix])) if suffix else {}
        except SampleError:
            if self._strict:
                raise
            return {}


def _label(members: Mapping[str, bytes]) -> int | None:
    with suppress(KeyError, ValueError):
        if -(1 << 63) <= (number := int(members["cls"])) < 1 << 63:
            return number
    return None
