"""The manifest, which describes one release, and the documents that are stored beside it."""

from typing import Any, Literal

from shardyard_store.hashing import hash_json
from shardyard_store.releases.documents import Document, Frozen
from shardyard_store.releases.shards import Reject, Shard, shard_checksum

VERSION_LENGTH = 12


class Check(Frozen):
    """The outcome of one check."""

    name: str
    outcome: Literal["passed", "warned", "failed"]
    message: str


class Split(Frozen):
    source: str
    """The source's location, or the parent's REF. It does not affect the version."""
    shards: list[Shard]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def rejected(self) -> int:
        return sum(shard.rejected for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


class Manifest(Document):
    omitted_if_empty = ("annotations",)

    dataset: str
    version: str
    recipe: str
    recipe_revision: int
    revision: int | str
    params: dict[str, Any]
    tables: dict[str, Any]
    """Release-wide tables, such as class names."""
    splits: dict[str, Split]
    checks: list[Check]
    created: str
    libraries: dict[str, str]
    annotations: dict[str, Any] = {}
    """Descriptions that do not affect the version, such as the levels of a grid's channels."""

    def inconsistency(self) -> str:
        intact = self.version == self.content_version()
        return "" if intact else "its content does not hash to its version"

    def content_version(self) -> str:
        """Compute the version from the content, which gives the same result on any machine."""
        shards = {
            name: [
                [s.id, s.checksum, shard_checksum(s.files, s.details), s.samples, s.rejected]
                for s in split.shards
            ]
            for name, split in self.splits.items()
        }
        recipe = [self.recipe, self.recipe_revision, self.revision, self.params]
        return hash_json([self.format, recipe, self.tables, shards])[:VERSION_LENGTH]


class Rejects(Document):
    """A release's rejected samples by split, in their own file to keep the manifest small."""

    sealed = True

    splits: dict[str, list[Reject]]


class LastBuild(Document):
    """The outcome of a dataset's most recent build, whether or not it was published."""

    sealed = True

    finished: str
    version: str | None
    """The version that was built, or None if a check failed."""
    checks: list[Check]
    fingerprints: dict[str, str]
    """Each shard's fingerprint, by shard id."""
    rejects: dict[str, list[Reject]]
    basis: dict[str, str] = {}
    """Hashes of the build's inputs and settings. Empty if some shard could not be built."""
    planned_on: str | None = None
    """The version that `latest` pointed at when the build was planned."""
