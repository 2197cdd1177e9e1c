"""The oldest format that can express a release.

A reader ignores the fields and tables that it does not know. So a release in which one of those
changes the meaning of the samples must state a format that this reader refuses. The format is no
part of the version.
"""

from shardyard_store.formats.records.fields import BFLOAT16, LACKING, fields_from_json
from shardyard_store.releases.manifest import Manifest
from shardyard_store.releases.shard_list import totals_of

_TABLES_OF_FORMAT_2 = {"grid": {"dtype", "step"}, "posteriors": {"buckets", LACKING}}


def oldest_format(manifest: Manifest) -> int:
    has_new_fields = manifest.view or manifest.joins or manifest.lists
    return 2 if has_new_fields or _needs_new_reader(manifest) else 1


def _needs_new_reader(manifest: Manifest) -> bool:
    """Whether a reader of format 1 would fail on the samples, or give other ones."""
    if manifest.recipe == "features":
        fields = fields_from_json(manifest.tables.get("fields", {}))
        return any(field.dtype == BFLOAT16 for field in fields.values())
    if manifest.recipe == "images":
        splits = manifest.splits.values()
        return any(totals_of(split.shards).contents.multiline_captions for split in splits)
    return not _TABLES_OF_FORMAT_2.get(manifest.recipe, set()).isdisjoint(manifest.tables)
