"""What a split's source is listed into, before any shard is built."""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.inputs.remote_file import RemoteFile
from shardyard_assets.settings import SplitSettings
from shardyard_store.io.locate import resolve_location
from shardyard_store.io.secrets import without_secrets
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.shards import Shard
from shardyard_store.releases.store import StoredDataset


@dataclass(frozen=True)
class SplitSource:
    split: str
    source: str = field(repr=False)
    """As the catalog gives it, with `{split}` filled in."""
    base: Path
    """The catalog's folder."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    parent: str | None = None
    """The REF that `from:` gives in place of a source."""
    settings: SplitSettings = field(default_factory=SplitSettings, repr=False)
    """The split's own keys, as the recipe's `Split`."""

    @property
    def location(self) -> str:
        """An absolute path, or a URL without credentials."""
        if self.parent:
            return self.parent
        if "://" in self.source:
            return without_secrets(self.source)
        return resolve_location(self.source, self.base)


@dataclass(frozen=True)
class ParentShard:
    """A shard of the release that a dataset is made `from:`."""

    shard: Shard
    stored: StoredDataset
    source: str
    """Where its split's source lay. A `tars` release's bytes are still there."""
    place: int
    """Its number in its split. Sorting by it keeps the parent's order of samples."""

    def on_disk(self, name: str) -> AbstractContextManager[Path]:
        """One of its files, checked against its hash. A remote one is fetched for the block."""
        return CheckedFile.of_shard(self.stored, self.shard, name).on_disk()


# A dataset may have millions of the next two, and tuples are the quickest to make and to pickle.
class SourceFile(NamedTuple):
    """A file as it was when it was listed."""

    path: str
    size: int
    modified: int
    changed: int
    """The inode's change time, which gives away a rewrite that kept size and modification time."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "SourceFile":
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(0, "Not a regular file", os.fspath(path))
        return cls(os.fspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Input(NamedTuple):
    """One piece of a source: an image with its label, say, or a whole tar."""

    key: str
    """The source's own id for it, unique in its split."""
    source: str
    """Its name relative to the source, so that moving the source changes nothing."""
    file: SourceFile | None = None
    fields: Mapping[str, Any] = {}
    """What else goes into the shard, as JSON values. It is part of the fingerprint."""
    span: tuple[int, int] | None = None
    """Offset and size, if only a part of `file` is meant. Then `digest` must be given."""
    digest: str = ""
    """The hash of its content. For a whole file, leave it to the build."""
    problem: str = ""
    """Why it must be rejected, if listing already shows that."""
    origin: str = ""
    """The row that names it, for messages. Rows shift, so this is no part of the fingerprint."""
    remote: RemoteFile | None = None
    """In place of `file`, until the build has downloaded it."""
    parent: ParentShard | None = None
    """In place of `file`, in a dataset that is made `from:` another."""
    place: Any = None
    """In place of `file`, where a scanning recipe finds it. It is no part of the fingerprint."""

    @property
    def size(self) -> int:
        if self.parent:
            return self.parent.shard.size
        if self.remote:
            return self.remote.size or 0
        return self.span[1] if self.span else self.file.size if self.file else 0


@dataclass(frozen=True)
class Listing:
    inputs: list[Input]
    passed_over: list[str] = field(default_factory=list)
    """Files that are no samples. They are counted, so that none goes missing unseen."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the source says of itself, such as its class names. The recipe's `merge` gets them."""
    warnings: Sequence[str] = ()
    assumed_encodings: Mapping[str, str] = field(default_factory=dict)
    """The files that are not Unicode; see `SourceText.assumed`. A build warns once for them all."""
