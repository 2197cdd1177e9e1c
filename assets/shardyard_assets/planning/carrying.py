"""Finding the shards of the latest release from which a model's results may be carried over."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, product
from operator import itemgetter
from typing import Any, TypeVar

import pyarrow as pa

from shardyard_assets.planning.layout import Part
from shardyard_assets.planning.plan import Plan, PlannedShard
from shardyard_assets.recipes.model_step.earlier import (
    EarlierShard,
    input_names,
    name_column,
    stored_names,
)
from shardyard_assets.recipes.model_step.recipe import ModelRecipe
from shardyard_assets.spilling.containers import spill_sorted
from shardyard_store.errors import ShardyardError, StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.releases.release import Release, open_release, read_release
from shardyard_store.releases.released_shards import ReleasedShard, all_shards_of
from shardyard_store.releases.store import StoredDataset

T = TypeVar("T")

_TABLES_AT_ONCE = 16


def model_recipe(plan: Plan) -> ModelRecipe[Any, Any] | None:
    """The dataset's recipe, if it runs a model."""
    recipe = plan.dataset.recipe
    return recipe if isinstance(recipe, ModelRecipe) and recipe.params.kind else None


def with_earlier_results(
    plan: Plan, stale: Sequence[PlannedShard], stored: StoredDataset
) -> list[Part]:
    """Return the parts of `stale`, each told of the earlier shards that have some of its keys.

    A worker compares the samples' inputs, so this only saves it from reading every shard.
    """
    parts = [shard.part for shard in stale]
    if not parts or not (recipe := model_recipe(plan)):
        return parts
    if not (earlier := list(_replaced_shards(plan, stale[0], recipe, stored))):
        return parts
    column = name_column(parts[0].inputs)
    old = _numbered(earlier, lambda each: stored_names(each.own, column), stored, is_new=False)
    new = _numbered(parts, lambda part: input_names(part.inputs), stored, is_new=True)
    pairs: set[tuple[int, int]] = set()
    for _, rows in groupby(spill_sorted(chain(old, new)), itemgetter(0)):
        numbers: tuple[set[int], set[int]] = set(), set()
        for _, is_new, number in rows:
            numbers[is_new].add(number)
        pairs.update(product(*numbers))
    found: dict[int, list[EarlierShard]] = {}
    for old_number, new_number in sorted(pairs):
        found.setdefault(new_number, []).append(earlier[old_number])
    return [
        replace(part, inputs=[part.inputs[0]._replace(locator=found.get(n)), *part.inputs[1:]])
        for n, part in enumerate(parts)
    ]


def samples_to_compute(plan: Plan, stored: StoredDataset) -> int | None:
    """The number of samples that the model would see in a build; None if there is no model."""
    if (recipe := model_recipe(plan)) is None:
        return None

    def count(part: Part) -> int:
        return recipe.to_compute(part.inputs, recipe.summary_for(part.split, plan.summary))

    return sum(map(count, with_earlier_results(plan, plan.stale, stored)))


def _replaced_shards(
    plan: Plan, stale: PlannedShard, recipe: ModelRecipe[Any, Any], stored: StoredDataset
) -> Iterator[EarlierShard]:
    """Yield the intact shards of `latest` that are out of date, but had the same model."""
    try:
        release = read_release(stored, plan.latest) if plan.latest else None
    except StoreError:
        return
    if release is None:
        return
    current = {shard.record.shard.mark for shard in plan.shards if shard.record}
    unusable = current | stored.damaged()
    shards = [s for s in all_shards_of(release) if s.shard.samples and s.shard.mark not in unusable]
    wanted = _of_results(stale.method.made_from([], []), recipe)
    parents = _parent_shards(release)

    def usable(own: ReleasedShard) -> EarlierShard | None:
        with suppress(StoreError):
            record = stored.record(own.shard.id, own.shard.fingerprint)
            is_alike = record and _of_results(record.made_from, recipe) == wanted
            if record and is_alike and not stored.missing_files(own.shard):
                return EarlierShard(own, parents.get(record.made_from["content"]))
        return None

    yield from filter(None, stored.folder.map(usable, shards))


def _of_results(made_from: Mapping[str, Any], recipe: ModelRecipe[Any, Any]) -> str:
    """Hash what decides the result for a given sample: a fingerprint without its inputs."""
    summary = {k: v for k, v in made_from["summary"].items() if k not in recipe.not_in_results}
    return hash_json([made_from[n] for n in ("recipe", "revision", "params", "code")] + [summary])


def _parent_shards(release: Release) -> dict[str, ReleasedShard]:
    """The shards of the release's parent, by the `content` of a shard that is made from one."""
    with suppress(ShardyardError):  # the parent may be gone
        if ref := release.manifest.parent:
            parent = open_release(ref, release.dataset.folder.address)
            return {hash_json([each.shard.checksum]): each for each in all_shards_of(parent)}
    return {}


def _numbered(
    shards: Sequence[T], names_of: Callable[[T], pa.Array], stored: StoredDataset, *, is_new: bool
) -> Iterator[tuple[str, bool, int]]:
    """Yield all names, each with the number of its shard."""
    for start in range(0, len(shards), _TABLES_AT_ONCE):
        names = stored.folder.map(names_of, shards[start : start + _TABLES_AT_ONCE])
        for number, each in enumerate(names, start):
            yield from ((name, is_new, number) for name in each.to_pylist())
