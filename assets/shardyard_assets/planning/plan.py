"""The plan: which shards are current, and why each of the others is stale."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.listing import Input, SourceFile
from shardyard_assets.inputs.remote_file import RemoteFile
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.messages import first_few
from shardyard_assets.planning.corrections import correction
from shardyard_assets.planning.fingerprint import Method, fingerprint, what_changed
from shardyard_assets.planning.layout import Part, lay_out, with_inputs
from shardyard_assets.planning.summarising import summarise
from shardyard_assets.recipes.registry import code_of
from shardyard_assets.spilling.containers import column
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import View
from shardyard_store.releases.shards import ShardRecord
from shardyard_store.releases.store import StoredDataset
from shardyard_store.releases.tar_location import download_name

ShardFilter = Callable[[int, str], bool]
"""A filter that selects shards by their index in the dataset and their id."""


@dataclass(frozen=True)
class PlannedShard:
    part: Part
    method: Method
    record: ShardRecord | None
    """The stored record if the shard is current; None if it is stale."""
    reason: str
    """Why the shard is stale; '' if it is current."""


@dataclass(frozen=True)
class Plan:
    dataset: DatasetEntry
    shards: list[PlannedShard]
    summary: dict[str, Any]
    passed_over: Sequence[str]
    latest: str | None
    """The version that `latest` pointed to before the sources were listed."""
    released: dict[str, str]
    """The fingerprints of that release's shards, by id."""
    parent: str | None
    """The pinned REF of the parent release, for a dataset made `from:` another."""
    joins: dict[str, str]
    """The pinned REFs of the other releases that it reads, by their key in the catalog."""
    view: View | None
    warnings: list[str]
    repairs: list[str]
    """Arrays and downloads that current shards need, and that are missing or damaged."""

    @property
    def dropped(self) -> list[str]:
        """The shards of the latest release that the source no longer has."""
        return sorted(self.released.keys() - {shard.part.id for shard in self.shards})

    @property
    def stale(self) -> list[PlannedShard]:
        return [shard for shard in self.shards if shard.record is None]


def make_plan(
    dataset: DatasetEntry,
    stored: StoredDataset,
    access: SourceAccess,
    only: ShardFilter | None = None,
) -> Plan:
    """Plan a build. With `only`, files are hashed only for the selected shards."""
    latest = stored.pointers.read().latest
    released = _released_fingerprints(stored, latest)
    recipe = dataset.recipe
    code = code_of(dataset.recipe_name, recipe)
    layout, summary = summarise(dataset, stored, lay_out(dataset, access), access)

    # A shard that was never built is stale whatever its files hold. Its worker hashes them as it
    # builds, so a first build reads each file once.
    built = set(stored.built_ids())
    compared = {
        p.id
        for index, p in enumerate(layout.parts)
        if p.id in built and (not only or only(index, p.id))
    }
    params = recipe.params.for_fingerprint()
    wanted = []
    for part in _hashed(layout.parts, compared, access):
        needs = recipe.depends_on(part.inputs, recipe.summary_for(part.split, summary))
        method = Method(dataset.recipe_name, recipe.revision, dataset.revision, params, code, needs)
        wanted.append((part, method))
    damaged = stored.damaged()
    known = [(part, method) for part, method in wanted if part.id in built]
    found = find_records(known, stored, damaged, released, recipe.unit)
    shards = []
    for index, (part, method) in enumerate(wanted):
        record, reason = found.get(part.id, (None, "it is new"))
        selected = not only or only(index, part.id)
        if record and (fix := correction(recipe, part.inputs, record, access, may_read=selected)):
            record, reason = None, fix
        unknown = (each.remote for each in part.inputs if each.remote and not each.digest)
        if part.id in built and remote_files([part]) and (remote := next(unknown, None)):
            failure = access.downloads.failures.get(remote.identity)
            reason = str(failure or f"{remote.shown} has changed, or is not downloaded")
        shards.append(PlannedShard(part, method, record, reason))
    return Plan(
        dataset=dataset,
        shards=shards,
        summary=summary,
        passed_over=layout.passed_over,
        latest=latest,
        released=released,
        parent=access.release(ref).ref if (ref := dataset.splits[0].parent) else None,
        joins={key: access.release(each).ref for key, each in recipe.joins().items()},
        view=layout.view,
        warnings=[*layout.warnings, *recipe.summary_warnings(summary)],
        repairs=_repairs(dataset, stored, shards, summary, damaged) if built else [],
    )


def _hashed(parts: Sequence[Part], compared: Collection[str], access: SourceAccess) -> list[Part]:
    """Fill in the hashes that are cached, and compute the others of the `compared` shards."""
    access.downloads.probe(remote_files(part for part in parts if part.id in compared))
    parts = with_inputs(parts, access.with_digests)
    lacking = [p for p in parts if p.id in compared and not all(column(p.inputs, "digest"))]
    access.cache.hash_all(file for part in lacking for file in whole_files(part.inputs))
    completed = {part.id: part for part in with_inputs(lacking, access.with_digests)}
    return [completed.get(part.id, part) for part in parts]


def remote_files(parts: Iterable[Part]) -> list[RemoteFile]:
    return [file for part in parts for file in filter(None, column(part.inputs, "remote"))]


def whole_files(inputs: Iterable[Input]) -> Iterator[SourceFile]:
    """The files of those inputs that have no hash yet, so that the build must compute it."""
    return (each.file for each in inputs if each.file and not each.digest and not each.problem)


def find_records(
    wanted: Sequence[tuple[Part, Method]],
    stored: StoredDataset,
    damaged: Collection[str],
    released: Mapping[str, str] | None = None,
    unit: str = "",
) -> dict[str, tuple[ShardRecord | None, str]]:
    """For each shard id, its stored record if it is current, or else None and the reason."""
    looked_up = stored.folder.map(
        lambda each: _find_record(each[0], each[1], stored, released or {}, unit), wanted
    )
    found = {part.id: each for (part, _), each in zip(wanted, looked_up, strict=True)}
    shards = [record.shard for record, _ in looked_up if record]
    for shard in shards:
        if shard.mark in damaged:
            found[shard.id] = None, "`verify` found it damaged"
    for shard_id, file in stored.incomplete(shards).items():
        found[shard_id] = None, f"its file {file} is missing from the store, or has another size"
    return found


def _find_record(
    part: Part, method: Method, stored: StoredDataset, released: Mapping[str, str], unit: str
) -> tuple[ShardRecord | None, str]:
    made_from = method.made_from(part.inputs, column(part.inputs, "digest"))
    try:
        record = stored.record(part.id, fingerprint(made_from))
    except DamagedError:
        return None, "its record in the store is damaged"
    if record:
        return record, ""
    if released.get(part.id) == fingerprint(made_from):
        return None, "its record is missing from the store"
    for earlier in [released[part.id]] if part.id in released else stored.fingerprints(part.id):
        with suppress(DamagedError):
            if record := stored.record(part.id, earlier):
                return None, what_changed(record.made_from, made_from, unit)
    return None, "it is new"


def _repairs(
    dataset: DatasetEntry,
    stored: StoredDataset,
    shards: Sequence[PlannedShard],
    summary: Mapping[str, Any],
    damaged: Collection[str],
) -> list[str]:
    """The locations of missing or damaged arrays and downloads that current shards need."""
    current = [shard for shard in shards if shard.record]
    arrays = ArrayFiles.of_releases(stored).files(summary).values() if current else ()
    required = list(arrays)
    others: list[str] = []
    if dataset.recipe.reads_source_in_place:
        for each in (each for shard in current for each in shard.part.inputs):
            # Readers of a remote store fall back to the source if the store lacks a tar.
            is_required = each.remote and stored.work is stored.folder
            (required if is_required else others).append(download_name(each.digest))
    broken = [name for name in required if stored.folder.size(name) is None]
    broken += [name for name in required + others if name.rpartition("/")[2] in damaged]
    return [stored.folder.where(name) for name in dict.fromkeys(broken)]


def _released_fingerprints(stored: StoredDataset, version: str | None) -> dict[str, str]:
    # These only explain why shards are stale, so a damaged manifest need not stop the build.
    with suppress(DamagedError):
        if version and (manifest := stored.manifest(version)):
            splits = manifest.splits.values()
            return {shard.id: shard.fingerprint for split in splits for shard in split.shards}
    return {}


def skipped_files_note(plan: Plan) -> str:
    names = plan.passed_over
    return f"Skipped files that are not samples: {first_few(names, 3)}." if names else ""
