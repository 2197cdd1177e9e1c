"""Checking the built shards as a whole, and assembling the manifest without writing it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import metadata
from typing import Any

import pyarrow as pa

from shardyard_assets.checks import release_checks
from shardyard_assets.checks.repeats import find_repeats
from shardyard_assets.checks.reuse import LastResults, is_built_in
from shardyard_assets.checks.user_checks import user_checks
from shardyard_assets.planning.plan import Plan
from shardyard_assets.recipes.interface import ANNOTATIONS
from shardyard_assets.recipes.registry import code_of
from shardyard_assets.recipes.split_tables import SplitTables
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import Check, Manifest, Split, View
from shardyard_store.releases.pointers import now
from shardyard_store.releases.released_shards import ReleasedShard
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
    reusable: dict[str, str] = field(default_factory=dict)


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
    manifest, reusable = None, {}
    if not absent:
        splits = {
            s.split: Split(source=plan.parent or s.location, shards=shards[s.split])
            for s in dataset.splits
        }
        last = LastResults(stored, splits)
        with _tables(stored, splits, plan.view) as tables:
            checks += [
                release_checks.rejects_within_budget(rejects, samples, dataset.checks.max_rejected),
                release_checks.not_empty(splits, is_view=plan.view is not None),
                *_repeat_checks(plan, stored, tables, last),
                _not_shrunk(plan, stored, splits),
                _recipe_checks(plan, tables, last),
                *user_checks(dataset.checks.custom, dataset.recipe.base, tables),
            ]
            if all(check.outcome != "failed" for check in checks):
                manifest = _with_shards(_without_shards(plan, tables, checks, last), splits)
        reusable = last.reusable
    fingerprints = {name: record.shard.fingerprint for name, record in records.items()}
    return Candidate(checks, rejects, fingerprints, manifest, reusable)


def _tables(stored: StoredDataset, splits: Mapping[str, Split], view: View | None) -> SplitTables:
    base = view.base_dataset if view else None
    shards = {
        name: [ReleasedShard(stored, shard, split.source, base) for shard in split.shards]
        for name, split in splits.items()
    }
    return SplitTables(stored.folder, shards)


def _repeat_checks(
    plan: Plan, stored: StoredDataset, tables: SplitTables, last: LastResults
) -> list[Check]:
    leakage, duplicates = plan.dataset.checks.leakage, plan.dataset.checks.duplicates
    splits = tables.by_shard()
    contents = duplicates != "off" or (leakage != "off" and len(splits) > 1)
    find = cache(partial(find_repeats, splits, stored.folder.scratch, contents=contents))
    return [
        last.check("keys_unique", None, partial(release_checks.keys_unique, splits, find)),
        last.check("leakage", leakage, partial(release_checks.leakage, splits, find, leakage)),
        last.check(
            "duplicates", duplicates, partial(release_checks.duplicates, splits, find, duplicates)
        ),
    ]


def _recipe_checks(plan: Plan, tables: SplitTables, last: LastResults) -> Check:
    check = plan.dataset.recipe.check
    run = partial(release_checks.recipe_checks, check, _as_given_to(check, tables))
    return last.check("recipe_checks", _settings(plan), run) if is_built_in(check) else run()


def _as_given_to(method: Callable[..., Any], tables: SplitTables) -> Mapping[str, pa.Table]:
    return tables if is_built_in(method) else dict(tables)


def _settings(plan: Plan) -> list[Any]:
    """All that a built-in `check` or `finish` reads besides the shards."""
    dataset, recipe = plan.dataset, plan.dataset.recipe
    # A parameter may be a threshold, and may count only if it is stated.
    params = recipe.params.model_dump(mode="json", exclude_unset=True)
    code = code_of(dataset.recipe_name, recipe)
    return [dataset.recipe_name, recipe.revision, recipe.patch, code, params, plan.summary]


def _not_shrunk(plan: Plan, stored: StoredDataset, splits: Mapping[str, Split]) -> Check:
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
    now = {name: split.samples for name, split in splits.items()}
    return release_checks.not_shrunk(stored.name, before, now, limit)


def _with_origin(reject: Reject, origins: Mapping[str, str]) -> Reject:
    """Add the sample's current row to the reason. It may have moved since the shard was built."""
    origin = origins.get(reject.key)
    return replace(reject, reason=f"{reject.reason} ({origin})") if origin else reject


def _without_shards(
    plan: Plan, tables: SplitTables, checks: list[Check], last: LastResults
) -> Manifest:
    dataset, settings, uses = plan.dataset, _settings(plan), tables.uses
    finish = dataset.recipe.finish
    if earlier := last.finished(settings) if is_built_in(finish) else None:
        finished = earlier.tables | {ANNOTATIONS: earlier.annotations}
    else:
        finished = dict(finish(plan.summary, _as_given_to(finish, tables)))
    manifest = Manifest(
        annotations=finished.pop(ANNOTATIONS, {}),
        dataset=dataset.name,
        version="",
        recipe=dataset.recipe_name,
        recipe_revision=dataset.recipe.revision,
        revision=dataset.revision,
        params=dataset.recipe.params.for_version(),
        tables=finished,
        splits={},
        joins=plan.joins,
        view=plan.view,
        checks=checks,
        created=now(),
        libraries={name: metadata.version(name) for name in _LIBRARIES},
    )
    # Round-trip through JSON first, so that the version hashes exactly what a reader will load.
    manifest = Manifest.from_bytes(manifest.to_bytes(), "the new manifest")
    # A `finish` that reads no table costs nothing, and may have to clean up.
    if earlier or (is_built_in(finish) and tables.uses > uses):
        last.remember_finished(settings, manifest)
    return manifest


def _with_shards(manifest: Manifest, splits: Mapping[str, Split]) -> Manifest:
    as_loaded = {
        name: Split(source=split.source, shards=list(map(_as_loaded, split.shards)))
        for name, split in splits.items()
    }
    manifest = manifest.model_copy(update={"splits": as_loaded})
    return manifest.model_copy(update={"version": manifest.content_version()})


def _as_loaded(shard: Shard) -> Shard:
    """Pass a shard's details through JSON too. It is copied only if that changes them."""
    details = json.loads(json.dumps(shard.model_dump(mode="json", include={"details"})))
    return shard if details["details"] == shard.details else shard.model_copy(update=details)
