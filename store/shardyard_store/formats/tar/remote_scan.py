"""Indexes a tar by requests for ranges: few of them, and little beside its headers.

Each header says where the next one lies, so a plain scan waits for one reply after another. Scouts
therefore start at several places at once, and note the headers that they meet. The scan that makes
the index then finds most of what it reads among their notes. A scout that takes a member's content
for a header only wastes its requests.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import pairwise

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.scan import BLOCK, Damage, Read, ScannedTar, members, scan_with

Notes = dict[tuple[int, int], bytes]
AtOnce = Callable[[Callable[[tuple[int, int]], Notes], Iterable[tuple[int, int]]], list[Notes]]

_WORTH_SKIPPING = 32 << 10
_SMALLEST_REQUEST, _LARGEST_REQUEST = 4 * BLOCK, 4 << 20
_SHORTEST_STRETCH = 4 << 20
_MOST_NOTES = _SHORTEST_STRETCH // BLOCK


def scan_by_ranges(
    fetch: Read, length: int, where: str, scouts: int, at_once: AtOnce
) -> ScannedTar:
    """As `scan_tar`. `at_once` is a `map` that runs its calls in parallel."""
    notes: Notes = {}
    if (scouts := min(scouts, length // _SHORTEST_STRETCH)) > 1:
        starts = [length // BLOCK * number // scouts * BLOCK for number in range(scouts)]
        for found in at_once(partial(_scout, fetch, length, where), pairwise([*starts, length])):
            notes |= found
    window = _Window(fetch, length)
    return scan_with(lambda *span: notes.get(span) or window.read(*span), length, where)


class _Window:
    """Reads ahead by as much as the headers between two large members last spanned.

    So it skips large members at one request each, and takes small ones in ever longer requests.
    """

    def __init__(self, fetch: Read, end: int) -> None:
        self._fetch = fetch
        self._end = end
        self._data, self._start = b"", 0
        self._landed = self._reached = self._last_span = 0

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset - self._reached < _WORTH_SKIPPING:
            self._last_span, self._landed = self._reached - self._landed, offset
        self._reached = offset + size
        if not self._start <= offset <= self._reached <= self._start + len(self._data):
            span = max(self._last_span + BLOCK, offset - self._landed, _SMALLEST_REQUEST)
            ahead = min(span, _LARGEST_REQUEST, self._end - offset)
            self._data, self._start = self._fetch(offset, max(size, ahead)), offset
        return self._data[offset - self._start : self._reached - self._start]


class _Done(Exception):
    pass


def _scout(fetch: Read, length: int, where: str, stretch: tuple[int, int]) -> Notes:
    start, end = stretch
    notes: Notes = {}
    window = _Window(fetch, end)

    def read(offset: int, size: int) -> bytes:
        if offset >= end or len(notes) >= _MOST_NOTES:
            raise _Done
        data = notes[offset, size] = window.read(offset, size)
        return data

    if (first := _find_header(fetch, start, start + (end - start) // 16)) is not None:
        with suppress(_Done, Damage, SourceError):
            for _ in members(read, length, where, first):
                pass
    return notes


def _find_header(fetch: Read, start: int, end: int) -> int | None:
    size = _WORTH_SKIPPING // 2
    while start < end:
        data = fetch(start, size)
        for at in range(0, len(data), BLOCK):
            if data[at + 257 : at + 262] == b"ustar":
                return start + at
        start, size = start + size, min(2 * size, (end - start - size) // BLOCK * BLOCK + BLOCK)
    return None
