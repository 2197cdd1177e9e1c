"""How a view is stored: each shard lists rows of one shard of its base, and holds no sample.

The base is the release whose files hold the samples. A view of a view has its parent's base, so
a reader never follows more than one link.
"""

from collections.abc import Container, Mapping
from typing import Any

import pyarrow as pa

from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import Split
from shardyard_store.releases.release import Release
from shardyard_store.releases.sample_table import METADATA_PREFIX
from shardyard_store.releases.shards import ROWS_FILE as ROWS_FILE
from shardyard_store.releases.shards import Shard
from shardyard_store.releases.store import StoredDataset

ROW = "$row"
"""The column that gives a row of the base shard, as uint32 in ascending order."""
LEFT_OUT_FILE = "left-out.arrow"
"""The samples that were left out: `ROW`, `cause` and, with `dedupe`, `duplicate_of`."""


ROLE_MEMBERS = {"label": "cls", "text": "txt"}
"""The columns of a view that replace a sample's annotation, each with its member in a tar."""
_SUPERSEDED = {"text": "captions", "label": "labels"}
"""A view's `text` and `label` also replace the parent's lists of them."""


def caption_fields(text: str) -> dict[str, list[str]]:
    """A view's `text` as the fields of a record. `tokens` holds a JSON value for each caption."""
    return {"captions": [text], "tokens": ["null"]}


def superseded_fields(view_columns: Container[str], fields: Container[str]) -> list[str]:
    """The `fields` of records that describe the captions which a view replaces by its `text`."""
    if "text" not in view_columns or "captions" not in fields:
        return []
    return [name for name in caption_fields("") if name in fields]


def with_view_columns(
    table: pa.Table, own: pa.Table, rows: pa.ChunkedArray | None = None
) -> pa.Table:
    """Take `rows` of the base's table, or all, and add or replace the view's `own` columns."""
    gone = {name.lower() for name in own.column_names}  # SQL ignores the case of a name
    gone |= {_SUPERSEDED[name] for name in _SUPERSEDED if name in gone}
    names = [n for n in table.column_names if n.lower().removeprefix(METADATA_PREFIX) not in gone]
    kept = table.select(names) if rows is None else table.select(names).take(rows)
    return pa.table(kept.columns + own.columns, kept.column_names + own.column_names)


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
