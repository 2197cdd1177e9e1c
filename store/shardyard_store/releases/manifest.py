"""The manifest: all that a reader needs to know about one release."""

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
    """Where the source lay, or the REF of the parent. It is no part of the version."""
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

    def fault(self) -> str:
        intact = self.version == self.content_version()
        return "" if intact else "its content does not hash to its version"

    def content_version(self) -> str:
        """The version that this content has on any machine, at any time."""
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
    """A release's rejected samples by split. They lie beside the manifest, which stays small."""

    sealed = True

    splits: dict[str, list[Reject]]


class LastBuild(Document):
    """How the newest build of a dataset ended, published or not."""

    sealed = True

    finished: str
    version: str | None
    """None if a check failed."""
    checks: list[Check]
    fingerprints: dict[str, str]
    """By shard id."""
    rejects: dict[str, list[Reject]]
    basis: dict[str, str] = {}
    """Hashes of its inputs and settings. Empty unless every shard was there to be checked."""
    planned_on: str | None = None
    """Where `latest` pointed."""
