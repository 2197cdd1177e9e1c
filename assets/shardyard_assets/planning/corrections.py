"""Finding the shards that a fix to their recipe changes, although their fingerprints match."""

from collections.abc import Sequence
from typing import Any

from shardyard_assets.inputs.listing import Input
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.recipes.interface import Recipe
from shardyard_store.releases.shards import ShardRecord


def correction(
    recipe: Recipe[Any],
    inputs: Sequence[Input],
    record: ShardRecord,
    access: SourceAccess,
    *,
    may_read: bool = True,
) -> str:
    """Why the recipe's later patches make a shard stale, or '' if they do not change it.

    A recipe may have to read the source to tell, so its answer is cached. Without `may_read`, a
    shard that has no cached answer counts as stale.
    """
    if record.patch >= recipe.patch:
        return ""
    shard = record.shard
    identity = ["correction", shard.fingerprint, shard.checksum, record.patch, recipe.patch]
    if (found := access.summaries.get(identity)) is None:
        if not may_read:
            return "it is not checked against the recipe's corrections"
        try:
            reason = recipe.correction(inputs, record, access)
        except PendingError as error:
            return str(error)
        found = access.summaries.put(identity, {"reason": reason})
    return str(found["reason"])
