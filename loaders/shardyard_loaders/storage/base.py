"""What datasets need of their storage, whatever its format."""

import os
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from shardyard_loaders.cache import Range, in_parallel
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import Pixels

Opened = TypeVar("Opened")

# Linux allows a process 65,530 mappings, and a mix has several storages.
_MOST_OPEN_SHARDS = 8192
_TURN_SECONDS = 5


class Origin(NamedTuple):
    key: str
    shard: str
    source: str


class Picture(Protocol):
    """An image that is found, but not yet decoded."""

    def decode(self, into: Pixels | None, at_least: tuple[int, int] | None) -> Pixels:
        """As `EncodedImage.decode`."""


class Named(Protocol):
    """What a message says of a sample."""

    @property
    def key(self) -> str: ...

    @property
    def shard(self) -> str:
        """The path of the file that holds it."""


class Sample(Named, Protocol):
    """One sample. Nothing of it is read until it is asked for."""

    key: str

    def names(self) -> Iterable[str]:
        """Its members' suffixes, or its columns."""

    def get(self, name: str) -> Any:
        """A member's bytes or a column's value, or None if it has none."""

    def image(self, name: str | None, exif: bool) -> Picture:
        """The image of that name or, with None, the usual one."""


def located(error: SampleError, sample: Named) -> SampleError:
    """A decoder's error, with the shard and the key put before its cause."""
    return SampleError(f"{sample.shard}, key '{sample.key}': {error}")


@dataclass(frozen=True)
class StorageInfo:
    """What is known of a storage without opening a shard."""

    title: str
    """The pinned REF or the path, for messages."""
    version: str
    arguments: dict[str, Any]
    """`data` and `split`, as plain JSON that opens this again."""
    roles: dict[str, str] = field(default_factory=dict)
    """The member or column, if there is one, that usually serves as `label` and as `text`."""
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    """The class names for each member or column of labels."""
    captions_by_line: bool = False
    """Whether a `txt` member is known to be a list of captions, not one text of several lines."""
    passed_over: int = 0
    folder: Path | None = None
    tables: Mapping[str, Any] = field(default_factory=dict)


class Storage(ABC, Generic[Opened]):
    """Samples by number, in shards that each process opens when it first needs them."""

    remote = False

    def __init__(self, description: StorageInfo, counts: Iterable[int]) -> None:
        self.description = description
        self._starts = [0, *accumulate(counts)]
        self._open_shards: dict[int, Opened] = {}
        self._turns: dict[tuple[int, int], threading.Lock] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_shards": {}, "_turns": {}}

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The members' suffixes, or the columns, found in any sample."""

    @property
    @abstractmethod
    def lists_all_names(self) -> bool:
        """False where there are too many to list."""

    @abstractmethod
    def image_name(self) -> str | None:
        """The usual place of the image; None if that varies by sample. Raises if there is none."""

    @abstractmethod
    def sample(self, index: int) -> Sample: ...

    @abstractmethod
    def source(self, index: int) -> str:
        """The file from which a sample first came."""

    @abstractmethod
    def table(self, columns: Sequence[str]) -> pa.Table:
        """Small columns, for all samples."""

    def origin(self, index: int) -> tuple[str, str, str]:
        """A sample's key, shard and source."""
        sample = self.sample(index)
        return sample.key, sample.shard, self.source(index)

    def ranges(
        self, indices: Sequence[int], names: Collection[str | None] | None
    ) -> Iterable[Range]:
        """The remote bytes of those members, or of all. The name None is the usual image."""
        return ()

    def open_all(self, indices: Iterable[int]) -> None:
        """Open these samples' shards, all at once. A remote one waits for its index."""
        if self.remote and len(self._open_shards) < len(self._starts) - 1:
            numbers = {bisect_right(self._starts, index) - 1 for index in indices}
            in_parallel(self._open_in_turn, [n for n in numbers if n not in self._open_shards])

    def _open_in_turn(self, number: int) -> None:
        # By process, since a fork would copy a lock that is held.
        turn = self._turns.setdefault((os.getpid(), number), threading.Lock())
        taken = turn.acquire(timeout=_TURN_SECONDS)
        try:
            self._shard(number)
        finally:
            if taken:
                turn.release()

    @abstractmethod
    def _open(self, shard: int) -> Opened: ...

    def _locate(self, index: int) -> tuple[Opened, int]:
        """Return a sample's open shard, and its row in that shard."""
        number = bisect_right(self._starts, index) - 1
        return self._shard(number), index - self._starts[number]

    def _position(self, index: int) -> tuple[int, int]:
        """Return the number of a sample's shard and its row there, without opening the shard."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _shard(self, number: int) -> Opened:
        if (shard := self._open_shards.get(number)) is None:
            shard = self._open(number)
            # Under a full shuffle no shard is a better one to keep than another.
            if len(self._open_shards) < _MOST_OPEN_SHARDS:
                self._open_shards[number] = shard
        return shard
