"""Indexing a remote tar with few range requests, which fetch little besides the headers.

Each header says where the next one is, so a plain scan waits for one reply after another. The tar
is therefore divided into segments, whose headers are prefetched in parallel. The scan that makes
the index then finds most of its reads already done. If a prefetch mistakes a member's content for a
header, it only wastes requests.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import pairwise

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.scan import (
    BLOCK,
    DamagedTarError,
    Read,
    ScannedTar,
    members,
    scan_with,
)

Reads = dict[tuple[int, int], bytes]
"""The bytes that were read, by offset and size."""
ParallelMap = Callable[[Callable[[tuple[int, int]], Reads], Iterable[tuple[int, int]]], list[Reads]]

_MIN_GAP_TO_SKIP = 32 << 10
_MIN_REQUEST, _MAX_REQUEST = 4 * BLOCK, 4 << 20
_MIN_SEGMENT = 4 << 20
_MAX_PREFETCHED_READS = _MIN_SEGMENT // BLOCK


def scan_by_ranges(
    fetch: Read, length: int, where: str, segment_count: int, parallel_map: ParallelMap
) -> ScannedTar:
    """Index a tar as `scan_tar` does, prefetching up to `segment_count` segments in parallel."""
    prefetched: Reads = {}
    if (segment_count := min(segment_count, length // _MIN_SEGMENT)) > 1:
        starts = [
            length // BLOCK * number // segment_count * BLOCK for number in range(segment_count)
        ]
        segments = pairwise([*starts, length])
        for found in parallel_map(partial(_prefetch_headers, fetch, length, where), segments):
            prefetched |= found
    reader = _ReadAhead(fetch, length)
    return scan_with(lambda *span: prefetched.get(span) or reader.read(*span), length, where)


class _ReadAhead:
    """Reads ahead by the length of the last run of headers between two large members.

    A large member is thus skipped with one request, and small ones are read in growing requests.
    """

    def __init__(self, fetch: Read, end: int) -> None:
        self._fetch = fetch
        self._end = end
        self._data, self._start = b"", 0
        self._run_start = self._read_end = self._last_run = 0

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset - self._read_end < _MIN_GAP_TO_SKIP:
            self._last_run, self._run_start = self._read_end - self._run_start, offset
        self._read_end = offset + size
        if not self._start <= offset <= self._read_end <= self._start + len(self._data):
            span = max(self._last_run + BLOCK, offset - self._run_start, _MIN_REQUEST)
            ahead = min(span, _MAX_REQUEST, self._end - offset)
            self._data, self._start = self._fetch(offset, max(size, ahead)), offset
        return self._data[offset - self._start : self._read_end - self._start]


class _SegmentDone(Exception):
    """Ends the prefetching of a segment."""


def _prefetch_headers(fetch: Read, length: int, where: str, segment: tuple[int, int]) -> Reads:
    start, end = segment
    prefetched: Reads = {}
    reader = _ReadAhead(fetch, end)

    def read(offset: int, size: int) -> bytes:
        if offset >= end or len(prefetched) >= _MAX_PREFETCHED_READS:
            raise _SegmentDone
        data = prefetched[offset, size] = reader.read(offset, size)
        return data

    if (first := _find_header(fetch, start, start + (end - start) // 16)) is not None:
        with suppress(_SegmentDone, DamagedTarError, SourceError):
            for _ in members(read, length, where, first):
                pass
    return prefetched


def _find_header(fetch: Read, start: int, end: int) -> int | None:
    """Return the offset of the first block in a range that looks like a header, if any does."""
    size = _MIN_GAP_TO_SKIP // 2
    while start < end:
        data = fetch(start, size)
        for at in range(0, len(data), BLOCK):
            if data[at + 257 : at + 262] == b"ustar":
                return start + at
        start, size = start + size, min(2 * size, (end - start - size) // BLOCK * BLOCK + BLOCK)
    return None
