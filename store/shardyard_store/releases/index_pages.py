"""A copy of a shard's index in pages, so that a reader can fetch one sample's row with one request.

In the Arrow file itself, a row is spread over many buffers, and no part has a checksum. A page is
64 rows as a gzipped Arrow stream, padded with zeros to a size that follows from the manifest.

The copy only saves time, so no manifest lists it. Where a page is missing, damaged or too large
for its place, the reader fetches the whole index.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from shardyard_store.formats.records.index import RECORD_INDEX
from shardyard_store.formats.tar.index import INDEX_FILE, slice_index
from shardyard_store.releases.shards import ROWS_FILE, Shard

PAGE_ROWS = 64

_MIN_INDEX_BYTES = 64 << 10
_SCHEMA_BYTES = 1024
_GZIP = 31
_PAGE = b"page"


@dataclass(frozen=True)
class IndexPages:
    """The pages of one of a shard's Arrow files."""

    index: str
    """The name of that file."""
    sha256: str
    count: int
    page_size: int

    @classmethod
    def of(cls, shard: Shard) -> "IndexPages | None":
        """Describe a shard's pages, or return None if it has no index that is worth paging."""
        for name in (INDEX_FILE, RECORD_INDEX, ROWS_FILE):
            if (file := shard.files.get(name)) and file.size >= _MIN_INDEX_BYTES and shard.samples:
                size = file.size * min(PAGE_ROWS, shard.samples) // shard.samples + _SCHEMA_BYTES
                return cls(name, file.sha256, -(-shard.samples // PAGE_ROWS), size)
        return None

    @property
    def file(self) -> str:
        return self.index.replace(".arrow", ".pages")

    def encode(self, index: pa.Table) -> Iterator[bytes]:
        for number in range(self.count):
            cut = slice_index if self.index == INDEX_FILE else pa.Table.slice
            page = cut(index, number * PAGE_ROWS, PAGE_ROWS)
            metadata = (page.schema.metadata or {}) | {_PAGE: self._name(number)}
            page, sink = page.replace_schema_metadata(metadata), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, page.schema) as writer:
                writer.write_table(page.combine_chunks())
            data = zlib.compress(sink.getvalue(), 1, _GZIP)
            yield (data if len(data) <= self.page_size else b"").ljust(self.page_size, b"\0")

    def decode(self, number: int, data: bytes) -> pa.Table | None:
        """Return a page's rows, or None unless `data` is that page of this index, intact."""
        with suppress(zlib.error, pa.ArrowException):
            page = pa.ipc.open_stream(zlib.decompress(data, _GZIP)).read_all()
            if (page.schema.metadata or {}).get(_PAGE) == self._name(number):
                return page
        return None

    def _name(self, number: int) -> bytes:
        return f"{self.sha256[:16]}/{number}".encode()
