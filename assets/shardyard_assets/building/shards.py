"""Downloading the inputs of a plan's shards, and building the stale shards into the store."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from shardyard_assets.building.shard_task import ShardTask
from shardyard_assets.engines import Failure, run_tasks
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.source_cache import wait_until_settled
from shardyard_assets.planning.carrying import with_earlier_results
from shardyard_assets.planning.corrections import correction
from shardyard_assets.planning.layout import Part
from shardyard_assets.planning.plan import (
    Plan,
    PlannedShard,
    find_records,
    remote_files,
    whole_files,
)
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.releases.shards import ShardRecord
from shardyard_store.releases.store import StoredDataset
from shardyard_store.releases.tar_location import download_name


@dataclass(frozen=True)
class ShardResult:
    part: Part
    record: ShardRecord | None = None
    failure: Failure | None = None
    reason: str = ""
    """Why the shard had to be built; '' if it was reused."""


class ShardBuilder:
    """Builds the `selected` shards, and tracks the state of every shard in the plan by its id."""

    def __init__(
        self,
        plan: Plan,
        selected: list[PlannedShard],
        stored: StoredDataset,
        access: SourceAccess,
        damaged: set[str],
    ) -> None:
        """`damaged` holds the marks that `verify` had left when the plan was made."""
        self._plan = plan
        self._selected = selected
        self._stored = stored
        self._access = access
        self._cache = access.cache
        self._damaged = damaged
        self.records = {s.part.id: s.record for s in plan.shards if s.record}
        self.failures: dict[str, Failure] = {}
        self.built: set[str] = set()
        self.computed = 0
        """The number of samples in the built shards that went through a model."""

    def raw(self) -> Iterator[ShardResult]:
        """Download and hash the selected shards' inputs, without building anything."""
        failed, ready = self._download(self._selected)
        self._cache.hash_all(file for shard in ready for file in whole_files(shard.part.inputs))
        self._cache.save()
        yield from failed
        for shard in ready:
            part = replace(shard.part, inputs=self._access.with_digests(shard.part.inputs))
            yield ShardResult(part, shard.record)

    def run(self) -> Generator[ShardResult, None, None]:
        """Build the stale shards, and yield each selected shard's result as soon as it is known."""
        in_place = self._plan.dataset.recipe.reads_source_in_place
        failed, ready = self._download([s for s in self._selected if in_place or s.record is None])
        if in_place:
            self._stored.folder.map(self._copy_for_readers, ready)
        yield from failed
        if stale := [shard for shard in ready if shard.record is None]:
            yield from self._build(stale)
        yield from (
            ShardResult(s.part, s.record)
            for s in (ready if in_place else (*ready, *self._selected))
            if s.record
        )

    def _download(self, shards: list[PlannedShard]) -> tuple[list[ShardResult], list[PlannedShard]]:
        """Download the inputs. Returns the results of the shards that failed, and the others."""
        remote = remote_files(shard.part for shard in shards)
        if not remote:
            return [], shards
        self._access.downloads.fetch(remote)
        self._cache.save()
        failed, downloaded_shards = [], []
        for shard in shards:
            try:
                part = replace(shard.part, inputs=self._access.downloaded(shard.part.inputs))
            except SourceError as error:
                failure = self.failures[shard.part.id] = Failure(str(error), type(error))
                self.records.pop(shard.part.id, None)
                failed.append(ShardResult(shard.part, failure=failure, reason=shard.reason))
                continue
            downloaded_shards.append(replace(shard, part=part))
        # Look the records up again, since a server may give a new ETag to unchanged bytes.
        found = find_records(
            [(s.part, s.method) for s in downloaded_shards], self._stored, self._damaged
        )
        ready, recipe = [], self._plan.dataset.recipe
        for shard in downloaded_shards:
            record, _ = found[shard.part.id]
            if record and correction(recipe, shard.part.inputs, record, self._access):
                record = None
            ready.append(replace(shard, record=record))
        self.records |= {shard.part.id: shard.record for shard in ready if shard.record}
        return failed, ready

    def _build(self, stale: list[PlannedShard]) -> Iterator[ShardResult]:
        dataset = self._plan.dataset
        # Largest first, so that no worker is still on a large shard when the others have finished.
        stale = sorted(stale, key=lambda shard: -sum(each.size for each in shard.part.inputs))
        params = dataset.recipe.params.model_dump(exclude_unset=True, by_alias=True)
        parts = with_earlier_results(self._plan, stale, self._stored)
        tasks = [
            ShardTask(
                self._stored,
                dataset.recipe.base,
                params,
                dataset.recipe.summary_for(shard.part.split, self._plan.summary),
                shard.method,
                part,
            )
            for shard, part in zip(stale, parts, strict=True)
        ]
        wait_until_settled(file for task in tasks for file in whole_files(task.part.inputs))
        total = sum(len(task.part.inputs) for task in tasks)
        engine = dataset.engine
        if engine.kind in ("local", "dask") and not engine.workers:
            engine = engine.model_copy(update={"workers": dataset.recipe.gpus() or None})
        try:
            with (
                self._access.progress.stage(dataset.name, total, dataset.recipe.unit) as advance,
                closing(run_tasks(engine, tasks, advance)) as outcomes,
            ):
                for index, outcome in outcomes:
                    part, reason = stale[index].part, stale[index].reason
                    if isinstance(outcome, Failure):
                        self.failures[part.id] = outcome
                        self.records.pop(part.id, None)
                        yield ShardResult(part, failure=outcome, reason=reason)
                        continue
                    self._cache.learn_all(
                        (each.file, digest)
                        for each, digest in zip(part.inputs, outcome.digests, strict=True)
                        if each.file and digest and not each.digest
                    )
                    self.records[part.id] = outcome.record
                    self._repaired([outcome.record.shard.mark])
                    self.built.add(part.id)
                    self.computed += outcome.computed
                    yield ShardResult(part, outcome.record, reason=reason)
        finally:
            with suppress(StoreError):  # the cache is optional, and must not mask another error
                self._cache.save()

    def _copy_for_readers(self, shard: PlannedShard) -> None:
        """Store, or repair, the copies of downloaded files that a release reads in place."""
        folder, part = self._stored.folder, shard.part
        source = next(each for each in self._plan.dataset.splits if each.split == part.split)
        self._access.copy_for_readers(source, part.inputs)
        for each in part.inputs:
            if each.file and each.digest in self._damaged:
                if folder.local(name := download_name(each.digest)) != Path(each.file.path):
                    folder.put(Path(each.file.path), name)
                self._repaired([each.digest])

    def _repaired(self, marks: Iterable[str]) -> None:
        self._stored.clear_damaged(self._damaged.intersection(marks))
