"""Checking the built shards as a whole, and assembling the manifest without writing it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

import pyarrow as pa

from shardyard_assets.checks import release_checks
from shardyard_assets.checks.user_checks import user_checks
from shardyard_assets.planning.plan import Plan
from shardyard_assets.recipes.interface import ANNOTATIONS
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import Check, Manifest, Split, View
from shardyard_store.releases.pointers import now
from shardyard_store.releases.released_shards import ReleasedShard
from shardyard_store.releases.sample_table import join_shards
from shardyard_store.releases.shards import Reject, Shard, ShardRecord
from shardyard_store.releases.store import StoredDataset

_LIBRARIES = ("shardyard", "imagecodecs", "numpy", "pillow", "pyarrow", "simplejpeg")


@dataclass(frozen=True)
class Candidate:
    """A release that is checked, but not yet written."""

    checks: list[Check]
    rejects: dict[str, list[Reject]]
    fingerprints: dict[str, str]
    manifest: Manifest | None
    """The release's manifest, or None if a check failed."""


def check_release(
    plan: Plan, stored: StoredDataset, records: Mapping[str, ShardRecord], absent: Mapping[str, str]
) -> Candidate:
    """Run the release's checks. `absent` gives the cause for each shard without a record."""
    dataset = plan.dataset
    shards: dict[str, list[Shard]] = {source.split: [] for source in dataset.splits}
    rejects: dict[str, list[Reject]] = {split: [] for split in shards}
    absent = dict(absent)
    for name, file in stored.incomplete([record.shard for record in records.values()]).items():
        absent[name] = f"Its file {file} is missing from the store. Build again."
    for planned in plan.shards:
        part = planned.part
        if record := records.get(part.id):
            shards[part.split].append(record.shard)
            origins = {each.key: each.origin for each in part.inputs} if record.rejects else {}
            rejects[part.split] += [_with_origin(each, origins) for each in record.rejects]

    samples = sum(record.shard.samples for record in records.values())
    checks = [release_checks.all_shards_present(len(plan.shards), absent)]
    manifest = None
    if not absent:
        splits = {
            s.split: Split(source=plan.parent or s.location, shards=shards[s.split])
            for s in dataset.splits
        }
        tables = {name: _sample_table(stored, split, plan.view) for name, split in splits.items()}
        checks += [
            release_checks.rejects_within_budget(rejects, samples, dataset.checks.max_rejected),
            release_checks.not_empty(splits, is_view=plan.view is not None),
            release_checks.keys_unique(tables),
            release_checks.leakage(tables, dataset.checks.leakage),
            release_checks.duplicates(tables, dataset.checks.duplicates),
            _not_shrunk(plan, stored, tables),
            release_checks.recipe_checks(dataset.recipe.check, tables),
            *user_checks(dataset.checks.custom, dataset.recipe.base, tables),
        ]
        if all(check.outcome != "failed" for check in checks):
            manifest = _manifest(plan, splits, tables, checks)
    fingerprints = {name: record.shard.fingerprint for name, record in records.items()}
    return Candidate(checks, rejects, fingerprints, manifest)


def _not_shrunk(plan: Plan, stored: StoredDataset, tables: Mapping[str, pa.Table]) -> Check:
    limit, before = plan.dataset.checks.max_shrink, {}
    if plan.latest and limit < 1:
        manifest = None
        with suppress(DamagedError):  # a damaged manifest must not stop its own replacement
            manifest = stored.manifest(plan.latest)
        if manifest is None:
            message = (
                f"The manifest of {plan.latest} is damaged or gone, so sizes are not compared."
            )
            return Check(name="not_shrunk", outcome="warned", message=message)
        before = {name: split.samples for name, split in manifest.splits.items()}
    now = {split: len(table) for split, table in tables.items()}
    return release_checks.not_shrunk(stored.name, before, now, limit)


def _with_origin(reject: Reject, origins: Mapping[str, str]) -> Reject:
    """Add the sample's current row to the reason. It may have moved since the shard was built."""
    origin = origins.get(reject.key)
    return reject.model_copy(update={"reason": f"{reject.reason} ({origin})"}) if origin else reject


def _sample_table(stored: StoredDataset, split: Split, view: View | None) -> pa.Table:
    base = view.base_dataset if view else None
    shards = [ReleasedShard(stored, shard, split.source, base) for shard in split.shards]
    return join_shards(stored.folder.map(ReleasedShard.stored_table, shards))


def _manifest(
    plan: Plan,
    splits: dict[str, Split],
    tables: Mapping[str, pa.Table],
    checks: list[Check],
) -> Manifest:
    dataset = plan.dataset
    finished = dict(dataset.recipe.finish(plan.summary, tables))
    manifest = Manifest(
        annotations=finished.pop(ANNOTATIONS, {}),
        dataset=dataset.name,
        version="",
        recipe=dataset.recipe_name,
        recipe_revision=dataset.recipe.revision,
        revision=dataset.revision,
        params=dataset.recipe.params.for_version(),
        tables=finished,
        splits=splits,
        joins=plan.joins,
        view=plan.view,
        format=2 if plan.view or plan.joins else 1,
        checks=checks,
        created=now(),
        libraries={name: metadata.version(name) for name in _LIBRARIES},
    )
    # Round-trip through JSON first, so that the version hashes exactly what a reader will load.
    data = json.dumps(manifest.model_dump(mode="json")).encode()
    manifest = Manifest.from_bytes(data, "the new manifest")
    return manifest.model_copy(update={"version": manifest.content_version()})
