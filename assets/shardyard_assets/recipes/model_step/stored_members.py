"""Telling from a tar's index alone whether a member of a sample has changed, and reading images."""

from collections.abc import Callable
from functools import partial
from typing import Any

from shardyard_assets.recipes.decoding.params import ASSUMED_MAX
from shardyard_assets.recipes.decoding.pixels import decode_source
from shardyard_store.formats.images.any_format import DecodeOptions
from shardyard_store.formats.images.decoding import Pixels
from shardyard_store.formats.records.input_hashes import image_hashes
from shardyard_store.formats.tar.members import find_image
from shardyard_store.hashing import hash_json
from shardyard_store.releases.released_shards import ReleasedShard, Sample, read_verified
from shardyard_store.releases.views import ROW


class MemberDigests:
    """Digests of the members of a shard of tars, or of a view of one, by the sample's row."""

    def __init__(self, shard: ReleasedShard) -> None:
        self._index = shard.tar_index(read_verified)
        self._checksum = shard.base.shard.checksum
        selection, table = shard.selection(read_verified), shard.stored_table(read_verified)
        self._rows = range(len(table)) if selection is None else selection[ROW].to_pylist()
        self.keys: list[str] = table["key"].to_pylist()
        sources = image_hashes(table)
        self._sources = [None] * len(table) if sources is None else sources.to_pylist()
        has_guesses = ASSUMED_MAX in table.column_names
        self._guesses = table[ASSUMED_MAX].to_pylist() if has_guesses else [None] * len(table)
        options = self._index.decode_options
        self._options = [options.pixel_range, options.accept_stray_bytes]

    def image(self, row: int) -> str:
        """The digest of the image's pixels.

        The hash of its source is not enough, since the parent may have resized or re-encoded it.
        """
        suffix = find_image(self._index.members(self._rows[row]))
        stored = suffix and self.member(row, suffix)
        return hash_json([self._sources[row], stored, self._options, self._guesses[row]])

    def member(self, row: int, suffix: str) -> list[Any] | None:
        """The size and the checksum of a member, or None if the sample lacks it."""
        index = self._index
        if (member := index.members(self._rows[row]).get(suffix)) is None:
            return None
        checksum = index.checksum(member) if index.has_checksums else self._checksum
        return [suffix, index.span(member)[1], checksum]


def fetch_image(sample: Sample) -> Callable[[], Pixels]:
    """Read a sample's image, and return a function that decodes it, as `decode_source` does."""
    assert sample.tar
    return partial(_decode, sample.members[sample.tar.image_name()], sample.tar.decode_options)


def _decode(data: bytes, options: DecodeOptions) -> Pixels:
    return decode_source(data, options).pixels
