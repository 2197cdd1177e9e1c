"""The types that describe a split's source and its inputs, before any shard is built."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.inputs.remote_file import RemoteFile
from shardyard_assets.settings import SplitSettings
from shardyard_store.io.locate import resolve_location
from shardyard_store.io.secrets import without_secrets
from shardyard_store.releases.released_shards import ReleasedShard


@dataclass(frozen=True)
class SplitSource:
    split: str
    source: str = field(repr=False)
    """The source as written in the catalog, with `{split}` filled in."""
    base: Path
    """The catalog's folder."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    parent: str | None = None
    """The REF given by `from:`, for a dataset that has a parent instead of a source."""
    settings: SplitSettings = field(default_factory=SplitSettings, repr=False)
    """The split's own catalog keys, as an instance of the recipe's `Split`."""

    @property
    def location(self) -> str:
        """An absolute path, or a URL without credentials."""
        if self.parent:
            return self.parent
        if "://" in self.source:
            return without_secrets(self.source)
        return resolve_location(self.source, self.base)


@dataclass(frozen=True)
class ParentShard(ReleasedShard):
    """A shard of the release that a dataset is made `from:`."""

    position: int = 0
    """The shard's index in its split. Sorting by it keeps the parent's order of samples."""


# SourceFile and Input are tuples, the fastest to create and pickle, since there may be millions.
class SourceFile(NamedTuple):
    """A file's path, size and times at the moment it was listed."""

    path: str
    size: int
    modified: int
    changed: int
    """The inode's change time, which reveals a rewrite that kept size and modification time."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "SourceFile":
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(0, "Not a regular file", os.fspath(path))
        return cls(os.fspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Input(NamedTuple):
    """One unit of a source, such as an image with its label, or a whole tar."""

    key: str
    """The input's id, unique within its split."""
    source: str
    """The input's name relative to the source, so that moving the source changes nothing."""
    file: SourceFile | None = None
    fields: Mapping[str, Any] = {}
    """Other data for the shard, such as a label, as JSON values. Part of the fingerprint."""
    span: tuple[int, int] | None = None
    """Offset and size, if the input is only a part of `file`. Then `digest` is required."""
    digest: str = ""
    """The hash of the content. For a whole file, leave it empty and the build computes it."""
    problem: str = ""
    """The reason to reject it, if listing found one. Its wording is part of the fingerprint."""
    origin: str = ""
    """The row that lists it, for messages. Rows move, so it is not part of the fingerprint."""
    remote: RemoteFile | None = None
    """Set instead of `file` until the build has downloaded it."""
    parent: ParentShard | None = None
    """Set instead of `file` in a dataset that is made `from:` another."""
    locator: Any = None
    """Where the recipe finds data that `file` and `span` do not give. Not in the fingerprint."""

    @property
    def size(self) -> int:
        if self.parent:
            return self.parent.base.shard.size
        if self.remote:
            return self.remote.size or 0
        return self.span[1] if self.span else self.file.size if self.file else 0


@dataclass(frozen=True)
class Listing:
    inputs: Sequence[Input]
    """A list; or a `SpillList`, if there is an input for each sample."""
    passed_over: Sequence[str] = field(default_factory=list)
    """Files that are not samples. The build reports them, so that none is dropped silently."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Metadata about the whole split, such as its class names, for the recipe's `merge`."""
    warnings: Sequence[str] = ()


WARN_IF_ALL = "warn_if_all"
"""The fact that holds a warning which is given only if every split's listing has it."""
