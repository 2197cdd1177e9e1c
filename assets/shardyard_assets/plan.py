"""The plan: which shards are current, and why each of the others is stale."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from shardyard_assets.catalog import Dataset
from shardyard_assets.fingerprint import Method, fingerprint, what_changed
from shardyard_assets.inputs import Input, SourceFile
from shardyard_assets.layout import Part, lay_out
from shardyard_assets.recipes import code_of
from shardyard_assets.source_access import SourceAccess
from shardyard_assets.summarising import summarise
from shardyard_store.documents import DamagedError
from shardyard_store.shards import ShardRecord
from shardyard_store.store import StoredDataset

Only = Callable[[int, str], bool]
"""Picks shards by their place in the dataset, and their id."""


@dataclass(frozen=True)
class PlannedShard:
    part: Part
    method: Method
    record: ShardRecord | None
    """Set if the shard is current."""
    reason: str
    """Why it is stale, if it is."""


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    shards: list[PlannedShard]
    summary: dict[str, Any]
    passed_over: list[str]
    latest: str | None
    """Where `latest` pointed before the sources were listed."""
    dropped: list[str]
    """The shards of that release that the source no longer has."""
    parent: str | None
    """The REF that pins the release which this one is made from."""
    warnings: list[str]

    @property
    def stale(self) -> list[PlannedShard]:
        return [shard for shard in self.shards if shard.record is None]


def make_plan(
    dataset: Dataset,
    stored: StoredDataset,
    access: SourceAccess,
    only: Only | None = None,
) -> Plan:
    """Plan a build. With `only`, no file is read for the sake of any other shard."""
    latest = stored.pointers.read().latest
    released = _released_fingerprints(stored, latest)
    recipe = dataset.recipe
    code = code_of(dataset.recipe_name, recipe)
    layout, summary = summarise(dataset, stored, lay_out(dataset, access), access)

    # A shard that was never built is stale whatever its files hold. Its worker hashes them as it
    # builds, so a first build reads each file once.
    built = set(stored.built_ids())
    compared = [
        p.inputs
        for at, p in enumerate(layout.parts)
        if p.id in built and (not only or only(at, p.id))
    ]
    access.cache.hash_all(file for inputs in compared for file in whole_files(inputs))
    access.downloads.probe([each.remote for inputs in compared for each in inputs if each.remote])
    params = recipe.params.for_fingerprint()
    shards = []
    for part in layout.parts:
        needs = recipe.depends_on(part.inputs, summary)
        method = Method(dataset.recipe_name, recipe.revision, dataset.revision, params, code, needs)
        part = replace(part, inputs=access.with_digests(part.inputs))
        record, reason = None, "it is new"
        if part.id in built:
            record, reason = _find_record(part, method, stored, released, recipe.unit)
            if unknown := [each.remote for each in part.inputs if each.remote and not each.digest]:
                failure = access.downloads.failures.get(unknown[0].identity)
                reason = str(failure or f"{unknown[0].shown} has changed, or is not downloaded")
        shards.append(PlannedShard(part, method, record, reason))
    dropped = sorted(released.keys() - {part.id for part in layout.parts})
    parent = access.parent.ref if access.parent else None
    return Plan(
        dataset, shards, summary, layout.passed_over, latest, dropped, parent, layout.warnings
    )


def whole_files(inputs: Sequence[Input]) -> Iterator[SourceFile]:
    """The files whose hashes the inputs leave to the build."""
    return (each.file for each in inputs if each.file and not each.digest and not each.problem)


def current_record(part: Part, method: Method, stored: StoredDataset) -> ShardRecord | None:
    return _find_record(part, method, stored, {}, "")[0]


def _find_record(
    part: Part, method: Method, stored: StoredDataset, released: dict[str, str], unit: str
) -> tuple[ShardRecord | None, str]:
    made_from = method.made_from(part.inputs, [each.digest for each in part.inputs])
    try:
        record = stored.record(part.id, fingerprint(made_from))
    except DamagedError:
        return None, "its record in the store is damaged"
    if record:
        if missing := stored.missing_files(record.shard):
            return None, f"its file {missing[0]} is missing from the store, or has another size"
        return record, ""
    if released.get(part.id) == fingerprint(made_from):
        return None, "its record is missing from the store"
    for earlier in [released[part.id]] if part.id in released else stored.fingerprints(part.id):
        with suppress(DamagedError):
            if record := stored.record(part.id, earlier):
                return None, what_changed(record.made_from, made_from, unit)
    return None, "it is new"


def _released_fingerprints(stored: StoredDataset, version: str | None) -> dict[str, str]:
    # They only explain staleness, so a damaged manifest must not stop the build that replaces it.
    with suppress(DamagedError):
        if version and (manifest := stored.manifest(version)):
            splits = manifest.splits.values()
            return {shard.id: shard.fingerprint for split in splits for shard in split.shards}
    return {}


def passed_over_note(plan: Plan) -> str:
    names = plan.passed_over
    if not names:
        return ""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"Passed over, as they are no samples: {', '.join(names[:3])}{more}."
