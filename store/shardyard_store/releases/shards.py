"""How manifests and shard records describe a shard."""

from typing import Any

from pydantic.dataclasses import dataclass

from shardyard_store.hashing import hash_json
from shardyard_store.releases.documents import Document, Frozen

SAMPLE_TABLE = "samples.arrow"
ROWS_FILE = "rows.arrow"
"""The samples that a view selects: their rows in the base shard, and the view's own columns."""


class StoredFile(Frozen):
    size: int
    sha256: str


@dataclass(frozen=True, slots=True)  # a model would be several times as large
class Reject:
    """A sample that is in the source but not in the release."""

    key: str
    source: str
    reason: str
    traceback: str = ""
    """Set if the user's code raised an exception."""


class Shard(Frozen):
    """A shard as a manifest lists it."""

    id: str
    fingerprint: str
    checksum: str
    samples: int
    rejected: int
    files: dict[str, StoredFile]
    details: dict[str, Any] = {}
    """Extra values from the recipe, for the shard's readers."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def base(self) -> "Shard | None":
        """For a shard of a view, the shard that it selects rows of."""
        is_view = ROWS_FILE in self.files and "base" in self.details
        return Shard(fingerprint="", **self.details["base"]) if is_view else None

    @property
    def mark(self) -> str:
        """The name of the shard's folder, and of the damage mark that `verify` may set on it."""
        return f"{self.id}.{self.checksum[:16]}"

    @property
    def folder(self) -> str:
        """The shard's folder. It is named by content, so one name never gets different bytes."""
        return f"shards/{self.mark}"


class ShardRecord(Document):
    """The record of a built shard. It is written last: a shard exists once its record does."""

    sealed = True

    shard: Shard
    made_from: dict[str, Any]
    """The components of the fingerprint, from which a plan explains what has changed."""
    rejects: list[Reject]
    seconds: float
    patch: int = 0
    """The recipe's patch level when the shard was built."""

    def inconsistency(self) -> str:
        shard = self.shard
        intact = shard.checksum == shard_checksum(shard.files, shard.details)
        return "" if intact else "its files do not hash to its checksum"


def shard_checksum(files: dict[str, StoredFile], details: dict[str, Any]) -> str:
    return hash_json([{name: [f.size, f.sha256] for name, f in files.items()}, details])
