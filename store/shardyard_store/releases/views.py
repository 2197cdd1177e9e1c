"""How a view is stored: each shard lists rows of one shard of its base, and holds no sample.

The base is the release whose files hold the samples. A view of a view has its parent's base, so
a reader never follows more than one link.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import Split
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import ROWS_FILE as ROWS_FILE
from shardyard_store.releases.shards import Shard
from shardyard_store.releases.store import StoredDataset

ROW = "$row"
"""The column that gives a row of the base shard, as uint32 in ascending order."""
LEFT_OUT_FILE = "left-out.arrow"
"""The samples that were left out: `ROW`, `cause` and, with `dedupe`, `duplicate_of`."""


def shard_details(base: Shard, rows: pa.Table, left_out: Mapping[str, int]) -> dict[str, Any]:
    """Return the `details` of a view's shard. They describe the base shard in full.

    A reader therefore needs no other manifest, and the view's version covers the base's bytes.
    `schema` tells which shards type their `rows` alike, so that a reader need open only one.
    """
    schema = [[f.name, str(f.type), rows[f.name].null_count > 0] for f in rows.schema]
    return {
        "base": base.model_dump(exclude={"fingerprint"}),
        "left_out": dict(left_out),
        "schema": hash_json(schema)[:12],
    }


def base_shard(shard: Shard) -> Shard:
    """Return the shard that a view's shard selects rows of."""
    return shard.base or shard


def base_release(release: Release) -> Release:
    """Return a stand-in for a view's base, which the readers of the base's recipe can open.

    It has the view's tables and split names. Each split lists the base shard of each of the
    view's shards that is not empty. A release that is no view is its own base.
    """
    if (view := release.manifest.view) is None:
        return release
    name, _, version = view.base.partition("@")
    splits = {
        split: Split(
            source=view.splits[split].base_source,
            shards=[base_shard(shard) for shard in each.shards if shard.samples],
        )
        for split, each in release.manifest.splits.items()
    }
    changes = {"dataset": name, "version": version, "recipe": view.recipe, "view": None}
    manifest = release.manifest.model_copy(update=changes | {"splits": splits, "joins": {}})
    return Release(StoredDataset(release.dataset.folder, name), manifest)
