"""The interface between a dataset of images or samples and its storage, whatever the format."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from shardyard_loaders.cache import Range
from shardyard_loaders.storage.index_cache import Stamp
from shardyard_loaders.storage.open_shards import Sharded
from shardyard_loaders.storage.released_split import ReleasedSplit
from shardyard_store.formats.images.decoding import Pixels

T = TypeVar("T")


class SampleOrigin(NamedTuple):
    """Where a sample is stored, and the source file that it came from."""

    key: str
    shard: str
    source: str


class LazyImage(Protocol):
    """An image that has been located, but not yet decoded."""

    def decode(self, into: Pixels | None, at_least: tuple[int, int] | None) -> Pixels:
        """Decode the image; see `EncodedImage.decode` for the arguments."""


class Named(Protocol):
    """Anything that identifies a sample in an error message."""

    @property
    def key(self) -> str: ...

    @property
    def shard(self) -> str:
        """The path or URL of the file that holds the sample."""


class LazySample(Named, Protocol):
    """One sample, whose members or columns are read on demand."""

    key: str

    def names(self) -> Iterable[str]:
        """Return the suffixes of the sample's members, or the names of its columns."""

    def get(self, name: str) -> Any:
        """Return a member's bytes or a column's value, or None if the sample has none."""

    def image_name(self) -> str:
        """Return the name of the default image. Raises SampleError if there is none."""

    def image(self, name: str | None, exif: bool) -> LazyImage:
        """Return the member or column `name` as an image; with None, the default image."""


@dataclass(frozen=True)
class StorageInfo:
    """What is known about a storage without opening a shard."""

    title: str
    """The pinned REF or the path, for messages."""
    version: str
    arguments: dict[str, Any]
    """`data` and `split` as JSON values, with which the storage can be opened again."""
    roles: dict[str, str] = field(default_factory=dict)
    """The members or columns that serve as `label` and `text` by default, if there are any."""
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    """The class names for each member or column of labels."""
    captions_by_line: bool = False
    """Whether a `txt` member is known to be a list of captions, not one text of several lines."""
    passed_over: int = 0
    """How many tar members belong to no sample."""
    folder: Path | None = None
    """The folder of local data that is read in place."""
    tables: Mapping[str, Any] = field(default_factory=dict)
    """The release-wide tables, if the storage is a release."""
    images_checked: bool = False
    """Whether a build has decoded every sample's default image."""


class Storage(Sharded[T]):
    """Random access to samples in shards."""

    split: ReleasedSplit | None = None
    """Set for a release. If that is a view, the storage holds all samples of its base shards."""

    def __init__(self, description: StorageInfo, starts: Sequence[int]) -> None:
        super().__init__(starts)
        self.description = description

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The member suffixes or the columns that occur in any sample."""

    @property
    @abstractmethod
    def lists_all_names(self) -> bool:
        """Whether `names` is complete. It is cut off if there are too many."""

    @abstractmethod
    def image_name(self) -> str | None:
        """Return the default image's name, or None if it varies. Raises if there are no images."""

    @abstractmethod
    def sample(self, index: int) -> LazySample: ...

    @abstractmethod
    def source(self, index: int) -> str:
        """Return the source file that a sample came from."""

    @abstractmethod
    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """Describe each sample by `key`, and by those of `columns` that exist; None means all."""

    @abstractmethod
    def stamps(self) -> Sequence[Stamp]:
        """Return a stamp for each shard, which changes whenever its samples do."""

    def origin(self, index: int) -> SampleOrigin:
        """Return a sample's key, shard and source."""
        sample = self.sample(index)
        return SampleOrigin(sample.key, sample.shard, self.source(index))

    def ranges(
        self, indices: Sequence[int], names: Collection[str | None] | None
    ) -> Iterable[Range]:
        """Return the remote byte ranges that hold these samples' members `names`.

        If `names` is None, all members are meant. Within `names`, None means the default image.
        """
        return ()
