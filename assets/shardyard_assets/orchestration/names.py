"""The names of a dataset's assets, checks, steps and partitions in Dagster."""

from dataclasses import dataclass

import dagster as dg

from shardyard_assets.catalog import DatasetEntry
from shardyard_store.hashing import hash_json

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
    "reads_back": "The shard's files open, and hold the samples of its table.",
    "samples_accepted": "No sample is rejected. Rejects within `max_rejected` are a warning.",
}


@dataclass(frozen=True)
class Names:
    dataset: str

    @property
    def group(self) -> str:
        return self.dataset.replace("-", "_")

    @property
    def raw(self) -> dg.AssetKey:
        return dg.AssetKey([self.dataset, "raw"])

    @property
    def shards(self) -> dg.AssetKey:
        return dg.AssetKey([self.dataset, "shards"])

    @property
    def release(self) -> dg.AssetKey:
        return dg.AssetKey([self.dataset, "release"])

    def step(self, work: str) -> str:
        """A step's name. It has '__' because Dagster refuses a step with the same name as a job."""
        return f"{self.group}__{work}"

    @property
    def partitions(self) -> str:
        return f"{self.group}_shards"


def code_version(dataset: DatasetEntry) -> str:
    """A hash of the recipe, its parameters and revisions, for Dagster's `code_version`."""
    recipe = dataset.recipe
    parts = [
        dataset.recipe_name,
        recipe.revision,
        dataset.revision,
        recipe.params.for_fingerprint(),
    ]
    return hash_json(parts)[:12]
