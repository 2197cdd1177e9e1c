"""What a dataset's assets, checks and partitions are called in Dagster."""

from dataclasses import dataclass

import dagster as dg

from shardyard_assets.catalog import DatasetEntry
from shardyard_store.hashing import hash_json

PENDING = "pending"
"""The one partition of a dataset whose shards are not known yet."""

VERIFY_PREFIX = "verify_"
"""Of the jobs that only read a release."""

RAW_CHECKS = {
    "complete": "Every file that the source names is there.",
    "checksum_matches": "The files hold the content that the plan went by.",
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
        """Dagster refuses a step that has a job's name, as `build_build` would."""
        return f"{self.group}__{work}"

    @property
    def partitions(self) -> str:
        return f"{self.group}_shards"


def code_version(dataset: DatasetEntry) -> str:
    recipe = dataset.recipe
    parts = [
        dataset.recipe_name,
        recipe.revision,
        dataset.revision,
        recipe.params.for_fingerprint(),
    ]
    return hash_json(parts)[:12]
