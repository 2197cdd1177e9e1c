"""What Dagster's page of a release shows."""

from typing import Any

import dagster as dg

from shardyard_store.release import Release


def release_metadata(release: Release, previous: str | None) -> dict[str, Any]:
    """`previous` is the version that was `latest` when the build planned."""
    splits = release.manifest.splits
    rows = [
        f"| {name} | {s.samples:,} | {s.rejected:,} | {len(s.shards):,} | {s.size:,} |"
        for name, s in splits.items()
    ]
    header = ["| split | samples | rejected | shards | bytes |", "|---|--:|--:|--:|--:|"]
    return {
        "ref": release.ref,
        "dagster/row_count": sum(split.samples for split in splits.values()),
        "rejected": sum(split.rejected for split in splits.values()),
        "splits": dg.MetadataValue.md("\n".join(header + rows)),
        "store": dg.MetadataValue.path(release.dataset.folder.location),
    }
