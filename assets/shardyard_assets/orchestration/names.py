"""The names of a dataset's assets, checks, steps and partitions in Dagster."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import dagster as dg

from shardyard_store.errors import UsageError
from shardyard_store.releases.store import NAME_PATTERN

PENDING = "pending"
"""The one partition of a dataset whose shards are not known yet."""

VERIFY_PREFIX = "verify_"
"""The prefix of the names of verify jobs, which only read a release."""

RAW_CHECKS = {
    "complete": "Every file that the source lists exists.",
    "checksum_matches": "The files have the checksums that the plan expected.",
}
SHARD_CHECKS = {
    "schema": "The sample table passes its pandera schema.",
    "reads_back": "The files open and hold the samples of their table. `verify` finds no damage.",
    "samples_accepted": "No sample is rejected. Rejects within `max_rejected` are a warning.",
}
PARTITION_CHECKS = ("reads_back", "samples_accepted")
"""The checks that have a result for each partition. Each costs an event, so the others have one."""


@dataclass(frozen=True)
class Names:
    dataset: str
    prefix: tuple[str, ...] = ()
    """The key prefix. It is in every name, so that two catalogs may have datasets of one name."""
    renamed: Mapping[dg.AssetKey, dg.AssetKey] = field(default_factory=dict, hash=False)
    """The keys that a team has given to the catalog's assets, by their default keys."""

    def of(self, dataset: str) -> "Names":
        """The names of another dataset of the same catalog."""
        return replace(self, dataset=dataset)

    @property
    def qualified(self) -> str:
        return "/".join([*self.prefix, self.dataset])

    @property
    def group(self) -> str:
        return re.sub("[-/]", "_", self.qualified)

    @property
    def source(self) -> dg.AssetKey:
        return self._key("source")

    @property
    def raw(self) -> dg.AssetKey:
        return self._key("raw")

    @property
    def shards(self) -> dg.AssetKey:
        return self._key("shards")

    @property
    def release(self) -> dg.AssetKey:
        return self._key("release")

    def _key(self, asset: str) -> dg.AssetKey:
        key = dg.AssetKey([*self.prefix, self.dataset, asset])
        return self.renamed.get(key, key)

    def step(self, work: str) -> str:
        """A step's name. It has '__' because Dagster refuses a step with the same name as a job."""
        return f"{self.group}__{work}"

    @property
    def partitions(self) -> str:
        return f"{self.group}_shards"


def checked_prefix(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The parts of a key prefix, which is given as `a/b` or as a list."""
    listed = [given] if isinstance(given, str) else given or ()
    parts = tuple(part for each in listed if each for part in each.strip("/").split("/"))
    if not all(map(NAME_PATTERN.fullmatch, parts)):
        raise UsageError(
            f"The key prefix {given!r} is not allowed: each part is made of ASCII letters, digits, "
            "'_' and '-', and starts with neither."
        )
    return parts
