"""Merging the shards' summaries into the dataset's. Scans that read data run on an engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.engines import EngineSettings, Failure, Task, run_tasks
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.summary_cache import Values
from shardyard_assets.messages import listed
from shardyard_assets.planning.layout import Layout, Part
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.interface import ScanningRecipe, SelectingRecipe
from shardyard_assets.recipes.registry import code_of, find_recipe
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_json
from shardyard_store.releases.arrays import ArrayFiles, with_references
from shardyard_store.releases.store import StoredDataset

R = TypeVar("R")

_DIGESTS = "$digests"


@dataclass(frozen=True)
class ScanTask:
    recipe: str
    base: Path
    params: Mapping[str, Any]
    part: Part

    def run(self, advance: Advance) -> Values:
        recipe_class = find_recipe(self.recipe, self.base)
        recipe = recipe_class(recipe_class.Params.model_validate(self.params), self.base)
        assert isinstance(recipe, ScanningRecipe)
        digests, values = recipe.scan(self.part.split, self.part.inputs, advance)
        return {**values, _DIGESTS: list(digests)}


def summarise(
    dataset: DatasetEntry, stored: StoredDataset, layout: Layout, access: SourceAccess
) -> tuple[Layout, dict[str, Any]]:
    """Return the layout, with any hashes that scans computed, and the summary as JSON values."""
    recipe = dataset.recipe
    if isinstance(recipe, SelectingRecipe):
        return _prepare(dataset, recipe, layout, access)
    if not isinstance(recipe, ScanningRecipe):
        summary = _merge(dataset, layout, [recipe.summarise(p.inputs) for p in layout.parts])
    elif not access.summaries.in_use:
        return layout, {}  # every shard is new, whatever a scan would find
    else:
        summary = dict(_merge_scans(dataset, recipe, layout, access))
        parts = map(_with_digests, layout.parts, summary.pop(_DIGESTS))
        layout = replace(layout, parts=list(parts))
    if access.may_fetch:
        return layout, ArrayFiles.of_releases(stored).save(summary)
    return layout, with_references(summary)


def _merge(dataset: DatasetEntry, layout: Layout, of_parts: Sequence[Any]) -> dict[str, Any]:
    summaries: dict[str, list[Any]] = {source.split: [] for source in dataset.splits}
    for part, summary in zip(layout.parts, of_parts, strict=True):
        summaries[part.split].append(summary)
    return dataset.recipe.merge(summaries, layout.facts)


def _merge_scans(
    dataset: DatasetEntry, recipe: ScanningRecipe[Any], layout: Layout, access: SourceAccess
) -> Values:
    method = [dataset.recipe_name, recipe.revision, dataset.revision]
    method += [hash_json([recipe.params.for_fingerprint(), code_of(dataset.recipe_name, recipe)])]
    identities = [
        hash_json([method, p.split, [each.key for each in p.inputs], recipe.scan_key(p.inputs)])
        for p in layout.parts
    ]
    access.summaries.keep(identities)
    facts = {split: with_references(each) for split, each in layout.facts.items()}

    def merge() -> Values:
        scans = _scan(dataset, layout.parts, identities, access)
        return _merge(dataset, layout, scans) | {_DIGESTS: [scan[_DIGESTS] for scan in scans]}

    return access.summaries.remembered([identities, recipe.params.for_version(), facts], merge)


def _scan(
    dataset: DatasetEntry, parts: Sequence[Part], identities: Sequence[str], access: SourceAccess
) -> list[Values]:
    cache, recipe = access.summaries, dataset.recipe
    scans = {n: scan for n, each in enumerate(identities) if (scan := cache.get(each))}
    if stale := [n for n in range(len(parts)) if n not in scans]:
        params = recipe.params.model_dump(exclude_unset=True, by_alias=True)
        tasks = [ScanTask(dataset.recipe_name, recipe.base, params, parts[n]) for n in stale]
        total = sum(len(task.part.inputs) for task in tasks)
        for index, outcome in _run(dataset, access, "scanning", tasks, total, shards=len(parts)):
            scans[stale[index]] = cache.put(identities[stale[index]], outcome)
    return [scans[n] for n in range(len(parts))]


def _with_digests(part: Part, digests: Sequence[str]) -> Part:
    inputs = zip(part.inputs, digests, strict=True)
    return replace(part, inputs=[each._replace(digest=digest) for each, digest in inputs])


def _prepare(
    dataset: DatasetEntry, recipe: SelectingRecipe[Any], layout: Layout, access: SourceAccess
) -> tuple[Layout, dict[str, Any]]:
    inputs = [each for part in layout.parts for each in part.inputs]
    prepared = recipe.prepare(dataset.splits, inputs, access, partial(_run, dataset, access))
    located = iter(prepared.inputs)
    parts = [replace(p, inputs=list(islice(located, len(p.inputs)))) for p in layout.parts]
    warnings = [*layout.warnings, *prepared.warnings]
    return replace(layout, parts=parts, warnings=warnings, view=prepared.view), prepared.summary


def _run(
    dataset: DatasetEntry,
    access: SourceAccess,
    stage: str,
    tasks: Sequence[Task[R]],
    total: int,
    shards: int = 0,
) -> Iterator[tuple[int, R]]:
    """Yield the result of each task that succeeds, and then raise for those that failed."""
    engine = dataset.engine
    if not access.may_fetch and engine.kind not in ("local", "inline"):
        engine = EngineSettings()  # a plan submits no jobs
    failures = []
    with (
        access.progress.stage(f"{stage} {dataset.name}", total, dataset.recipe.unit) as advance,
        closing(run_tasks(engine, tasks, advance)) as outcomes,
    ):
        for index, outcome in outcomes:
            if isinstance(outcome, Failure):
                failures.append(outcome.in_full)
            else:
                yield index, outcome
    if failures:
        heading = f"{len(failures):,} of {shards or len(tasks):,} shards cannot be read."
        raise SourceError(listed(heading, sorted(set(failures))))
