"""The plan: which shards are current, and why each of the others is stale."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from shardyard_assets.catalog import Dataset
from shardyard_assets.fingerprint import Method, fingerprint, what_changed
from shardyard_assets.inputs import Input, SourceFile
from shardyard_assets.layout import Part, lay_out
from shardyard_assets.recipes import code_of
from shardyard_assets.source_access import SourceAccess
from shardyard_assets.source_cache import SourceCache
from shardyard_store.documents import DamagedError
from shardyard_store.shards import ShardRecord
from shardyard_store.store import StoredDataset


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

    @property
    def stale(self) -> list[PlannedShard]:
        return [shard for shard in self.shards if shard.record is None]


def make_plan(
    dataset: Dataset,
    stored: StoredDataset,
    access: SourceAccess,
    only: Collection[str] | None = None,
) -> Plan:
    """Plan a build. With `only`, no file is read for the sake of any other shard."""
    latest = stored.pointers.read().latest
    released = _released_fingerprints(stored, latest)
    recipe, cache = dataset.recipe, access.cache
    code = code_of(dataset.recipe_name, recipe)
    layout = lay_out(dataset, access)
    summaries: dict[str, list[Any]] = {source.split: [] for source in dataset.splits}
    for part in layout.parts:
        summaries[part.split].append(recipe.summarise(part.inputs))
    summary = recipe.merge(summaries, layout.facts)

    # A shard that was never built is stale whatever its files hold. Its worker hashes them as it
    # builds, so a first build reads each file once.
    built = set(stored.built_ids())
    cache.hash_all(
        file
        for part in layout.parts
        if part.id in built and (only is None or part.id in only)
        for file in whole_files(part.inputs)
    )
    params = recipe.params.for_fingerprint()
    shards = []
    for part in layout.parts:
        needs = recipe.depends_on(part.inputs, summary)
        method = Method(dataset.recipe_name, recipe.revision, dataset.revision, params, code, needs)
        part = replace(part, inputs=with_digests(part.inputs, cache))
        record, reason = None, "it is new"
        if part.id in built:
            record, reason = _find_record(part, method, stored, released, recipe.unit)
        shards.append(PlannedShard(part, method, record, reason))
    dropped = sorted(released.keys() - {part.id for part in layout.parts})
    return Plan(dataset, shards, summary, layout.passed_over, latest, dropped)


def whole_files(inputs: Sequence[Input]) -> Iterator[SourceFile]:
    """The files whose hashes the inputs leave to the build."""
    return (each.file for each in inputs if each.file and not each.digest and not each.problem)


def with_digests(inputs: Sequence[Input], cache: SourceCache) -> list[Input]:
    """The inputs, with every hash that is known filled in."""
    return [
        each._replace(digest=digest)
        if each.file and not each.digest and not each.problem and (digest := cache.known(each.file))
        else each
        for each in inputs
    ]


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
