"""A long list of shards, which is stored beside its manifest and read a shard at a time.

`HASH.jsonl` has a line for each shard. `HASH.arrow` has a row for each: its samples, and the size
and CRC-32 of its line. The manifest holds the hashes of both files, and the list's totals.
"""

import json
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa

from shardyard_store.errors import MissingError
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE
from shardyard_store.hashing import hash_bytes, hash_file
from shardyard_store.io.arrow import integers, table_to_bytes
from shardyard_store.io.folder import Folder
from shardyard_store.releases.documents import DamagedError, Frozen
from shardyard_store.releases.shards import Shard, StoredFile

MAX_INLINE_SHARDS = 1024
"""The most shards of a split that a new manifest lists itself."""
MULTILINE_CAPTIONS = "multiline_captions"
"""The detail of an `images` shard in which a `txt` member is one caption of several lines."""

_SHARDS_PER_READ = 4096
_ADVICE = (
    "If `shardyard gc` has collected its release, pin a version that is still there. Otherwise "
    "restore it from a backup, or run `shardyard build` on the source as it was."
)


class Contents(Frozen):
    """What a reader must know of all shards that hold samples, before it opens one."""

    sizes: dict[str, int]
    """The total size of each file that every shard has."""
    tars: bool
    """Whether every shard has an index, and holds or names the tar that it describes."""
    suffixes: list[str]
    multiline_captions: bool
    passed_over: int

    @classmethod
    def of(cls, shards: Iterable[Shard]) -> "Contents":
        sizes: dict[str, int] | None = None
        suffixes: dict[str, None] = {}
        tars, multiline, passed_over = True, False, 0
        for shard in shards:
            files, details = shard.files, shard.details
            before = dict.fromkeys(files, 0) if sizes is None else sizes
            sizes = {name: n + files[name].size for name, n in before.items() if name in files}
            tars &= INDEX_FILE in files and (TAR_FILE in files or "tar" in details)
            if tars:  # other shards' details are their recipe's own
                suffixes |= dict.fromkeys(details.get("suffixes", ()))
                multiline |= bool(details.get(MULTILINE_CAPTIONS))
                passed_over += details.get("passed_over", 0)
        return cls(
            sizes=sizes or {},
            tars=tars,
            suffixes=list(suffixes),
            multiline_captions=multiline,
            passed_over=passed_over,
        )


class Totals(Frozen):
    """All that is known of a split's shards without reading their list."""

    shards: int
    samples: int
    rejected: int
    size: int
    left_out: dict[str, int]
    contents: Contents
    """What the shards with samples hold; for a view, what their base shards hold."""
    schemas: list[int]
    """For a view, the number of one shard for each way in which its columns are typed."""

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> "Totals":
        counts: Counter[str] = Counter()
        left_out: Counter[str] = Counter()
        schemas: dict[str, int] = {}

        def holders() -> Iterator[Shard]:  # one pass, since `shards` may be read from a store
            for number, shard in enumerate(shards):
                counts.update(samples=shard.samples, rejected=shard.rejected, size=shard.size)
                if base := shard.base:
                    left_out.update(shard.details["left_out"])
                    if shard.samples:
                        schemas.setdefault(shard.details["schema"], number)
                if shard.samples:
                    yield base or shard

        contents = Contents.of(holders())
        return cls(
            shards=len(shards),
            samples=counts["samples"],
            rejected=counts["rejected"],
            size=counts["size"],
            left_out=dict(left_out.most_common()),
            contents=contents,
            schemas=list(schemas.values()),
        )


class ListHead(Frozen):
    """What a manifest holds in place of a long list."""

    lines: StoredFile
    index: StoredFile
    totals: Totals


class Starts(NamedTuple):
    """The index of each shard's first sample, and at the end the number of samples."""

    own: Sequence[int]
    base: Sequence[int]
    """Each shard's start among the samples of a view's base shards; otherwise equal to `own`."""


ReadLine = Callable[[int, int, int, int], bytes]
"""Reads and verifies a line, given its number, offset, size and CRC-32."""


class ShardList(Sequence[Shard]):
    """A stored list. It holds no shard: indexing reads one, and iterating streams them all."""

    def __init__(self, head: ListHead, folder: Folder | None = None, prefix: str = "") -> None:
        self.head = head
        self.lines_file = f"{prefix}/lists/{head.lines.sha256}.jsonl"
        self.index_file = f"{prefix}/lists/{head.index.sha256}.arrow"
        self._bound = folder

    @classmethod
    def write(cls, shards: Sequence[Shard], folder: Folder, prefix: str) -> "ShardList":
        """Store a list under a dataset's `prefix`."""
        columns = {"samples": array("q"), "base_samples": array("q"), "size": array("I")}
        columns["crc32"] = array("I")
        with folder.scratch() as scratch:
            with open(draft := scratch / "lines", "wb") as file:
                for shard in shards:
                    text = json.dumps(shard.model_dump(mode="json"), separators=(",", ":"))
                    file.write(line := f"{text}\n".encode())
                    row = (shard.samples, _base_samples(shard), len(line), zlib.crc32(line))
                    for column, value in zip(columns.values(), row, strict=True):
                        column.append(value)
            index = table_to_bytes(pa.table({name: np.array(c) for name, c in columns.items()}))
            head = ListHead(
                lines=StoredFile(size=draft.stat().st_size, sha256=hash_file(draft)),
                index=StoredFile(size=len(index), sha256=hash_bytes(index)),
                totals=totals_of(shards),
            )
            written = cls(head, folder, prefix)
            folder.adopt(draft, written.lines_file)
        folder.write(written.index_file, index)
        return written

    def __len__(self) -> int:
        return self.head.totals.shards

    @overload
    def __getitem__(self, at: int) -> Shard: ...

    @overload
    def __getitem__(self, at: slice) -> list[Shard]: ...

    def __getitem__(self, at: int | slice) -> Shard | list[Shard]:
        numbers = range(len(self))[at]
        if isinstance(numbers, int):
            return next(self._read(numbers, numbers + 1))
        if numbers.step == 1:
            return list(self._stream(numbers.start, numbers.stop))
        return self._folder.map(self.__getitem__, numbers)

    def __iter__(self) -> Iterator[Shard]:
        return self._stream(0, len(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def read_through(self, read: ReadLine, number: int) -> Shard:
        """Read one shard in the caller's own way, such as through a cache."""
        offsets, checksums, _ = self._index
        size = offsets[number + 1] - offsets[number]
        return Shard(**json.loads(read(number, offsets[number], size, checksums[number])))

    @property
    def starts(self) -> Starts:
        return self._index[2]

    @property
    def _folder(self) -> Folder:
        assert self._bound, "a manifest with stored lists is read by `StoredDataset.manifest`"
        return self._bound

    @cached_property
    def _index(self) -> tuple[Sequence[int], Sequence[int], Starts]:
        """Each line's offset and checksum, and each shard's first sample."""
        expected = self.head.index

        def is_valid(data: bytes) -> bool:
            return hash_bytes(data) == expected.sha256

        data = self._fetch(self.index_file, 0, expected.size, is_valid)
        batch = pa.ipc.open_file(data).get_batch(0)
        own, base = (integers(batch[name])[: len(self)] for name in ("samples", "base_samples"))
        sizes, checksums = (integers(batch[name], "I")[: len(self)] for name in ("size", "crc32"))
        first = _running_sums(own)
        starts = Starts(first, _running_sums(base) if self.head.totals.schemas else first)
        return _running_sums(sizes), array("I", bytes(checksums)), starts

    def _stream(self, first: int, end: int) -> Iterator[Shard]:
        for start in range(first, end, _SHARDS_PER_READ):
            yield from self._read(start, min(start + _SHARDS_PER_READ, end))

    def _read(self, first: int, end: int) -> Iterator[Shard]:
        offsets, checksums, _ = self._index
        start = offsets[first]

        def lines(data: bytes) -> Iterator[bytes]:
            return (data[a - start : b - start] for a, b in pairwise(offsets[first : end + 1]))

        def is_valid(data: bytes) -> bool:
            return list(map(zlib.crc32, lines(data))) == list(checksums[first:end])

        data = self._fetch(self.lines_file, start, offsets[end] - start, is_valid)
        return (Shard(**json.loads(line)) for line in lines(data))

    def _fetch(self, name: str, offset: int, size: int, is_valid: Callable[[bytes], bool]) -> bytes:
        folder = self._folder
        for _ in range(folder.read_attempts):
            try:
                if is_valid(data := folder.read_range(name, offset, size)):
                    return data
            except MissingError:
                raise DamagedError(folder.where(name), "it is gone", _ADVICE) from None
        raise DamagedError(folder.where(name), "its checksum does not match", _ADVICE)


def totals_of(shards: Sequence[Shard]) -> Totals:
    return shards.head.totals if isinstance(shards, ShardList) else Totals.of(shards)


def starts_of(shards: Sequence[Shard]) -> Starts:
    if isinstance(shards, ShardList):
        return shards.starts
    own, base = [shard.samples for shard in shards], list(map(_base_samples, shards))
    return Starts(list(_running_sums(own)), list(_running_sums(base)))


def _base_samples(shard: Shard) -> int:
    return shard.samples and (shard.base or shard).samples


def _running_sums(values: Any) -> Sequence[int]:
    """Sums from 0 on, in an array: forked workers share it, as it holds no Python objects."""
    return array("q", bytes(8) + np.cumsum(values, dtype=np.int64).tobytes())
