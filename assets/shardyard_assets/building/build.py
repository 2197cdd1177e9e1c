"""One build of one dataset, used both by Dagster and without it."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from shardyard_assets.building.candidate import Candidate, check_release
from shardyard_assets.building.publish import publish
from shardyard_assets.building.shards import ShardBuilder, ShardResult
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.checks.release_checks import all_shards_present, over_budget
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.planning.carrying import model_recipe
from shardyard_assets.planning.plan import (
    Plan,
    PlannedShard,
    ShardFilter,
    make_plan,
    skipped_files_note,
)
from shardyard_assets.progress import Progress
from shardyard_assets.releases.contents import release_files
from shardyard_assets.releases.in_use import lease_for, record_use
from shardyard_assets.releases.outlook import basis_of, rolled_back_note
from shardyard_store.errors import ShardyardError, SourceError, StoreError, UsageError
from shardyard_store.errors.messages import quoted
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.manifest import Check, Manifest
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import ShardRecord
from shardyard_store.releases.store import Store


@dataclass(frozen=True)
class BuildReport:
    dataset: str
    version: str | None = None
    published: bool = False
    """Whether `latest` points at `version` after the build."""
    changed: bool = False
    """Whether the build moved `latest`."""
    rolled_back: bool = False
    """Whether `latest` stays where it is because `version` was rolled back."""
    samples: int = 0
    built: int = 0
    reused: int = 0
    failed: int = 0
    rejected: int = 0
    computed: int | None = None
    """The number of samples that the dataset's model saw; None if it has no model."""
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Build:
    """A build in progress. The constructor plans; then exhaust `shards`, `check`, and `release`.

    It holds a lease that protects its files from `gc` until its `with` block ends.
    """

    def __init__(
        self,
        dataset: DatasetEntry,
        progress: Progress,
        only: ShardFilter | None = None,
        *,
        may_fetch: bool = True,
    ) -> None:
        store = Store(dataset.store)
        self._stored = store.dataset(dataset.name)
        store.prepare_to_write()
        with ExitStack() as stack:
            self._lease = stack.enter_context(lease_for(dataset, self._stored))
            self._access = SourceAccess(
                self._stored,
                progress,
                may_fetch=may_fetch,
                network="none" if dataset.offline else "use",
            )
            self._damaged = self._stored.damaged()
            self.plan = self._plan(dataset, only)
            self.selected = [
                s for n, s in enumerate(self.plan.shards) if not only or only(n, s.part.id)
            ]
            if only:
                self._protect_reused()
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._shards = ShardBuilder(
            self.plan, self.selected, self._stored, self._access, self._damaged
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @property
    def records(self) -> dict[str, ShardRecord]:
        """The records of the shards that are in the store so far, by id."""
        return self._shards.records

    def raw(self) -> Iterator[ShardResult]:
        yield from self._shards.raw()

    def shards(self) -> Generator[ShardResult, None, None]:
        yield from self._shards.run()

    def rejects_block_release(self) -> bool:
        """Whether the rejects so far exceed the limit, even if the unbuilt shards add none."""
        shards = [record.shard for record in self.records.values()]
        rejected = sum(shard.rejected for shard in shards)
        seen = rejected + sum(shard.samples for shard in shards)
        inputs = {shard.part.id: len(shard.part.inputs) for shard in self.plan.shards}
        expected = seen * sum(inputs.values()) // max(1, sum(inputs[s.id] for s in shards))
        return over_budget(rejected, expected - rejected, self.plan.dataset.checks.max_rejected)

    def check(self) -> Candidate:
        """Run the release checks on the shards, without writing anything."""
        failures = self._shards.failures
        absent = {
            shard.part.id: failures[shard.part.id].message
            if shard.part.id in failures
            else f"It has not been built, and {shard.reason}."
            for shard in self.plan.shards
            if shard.part.id not in self.records
        }
        damaged = self._stored.damaged()
        for name in self.records.keys() - self._shards.built:
            if self.records[name].shard.mark in damaged:
                absent[name] = "`verify` found it damaged while this build ran. Build again."
                del self.records[name]
        return check_release(self.plan, self._stored, self.records, absent)

    def release(self, candidate: Candidate) -> BuildReport:
        """Publish `candidate` if it passed its checks."""
        version = candidate.manifest.version if candidate.manifest else None
        if candidate.manifest and self.plan.repairs and not self._access.may_fetch:
            raise StoreError(
                f"{self.plan.repairs[0]} is missing or damaged, so nothing was published. "
                f"Run `shardyard build {self._stored.name}`."
            )
        if candidate.manifest and not self._lease.held_throughout():
            self._require_files(candidate.manifest)
        checked = candidate.checks[0].outcome == "passed"  # all shards are present
        basis = basis_of(self.plan, self.records) if checked else {}
        is_latest = publish(candidate, self._stored, self.plan.latest, basis)
        rolled_back = bool(version) and version in self._stored.pointers.read().rolled_back
        warnings = [check.message for check in candidate.checks if check.outcome == "warned"]
        warnings += self.plan.warnings
        if note := skipped_files_note(self.plan):
            warnings.append(note)
        if version and rolled_back:
            warnings.append(rolled_back_note(self._stored.name, version))
        elif version and not is_latest:
            warnings.append(
                f"Another command moved `latest` while this one ran, so {version} is "
                "stored but is not `latest`. Build again to publish what the source holds now."
            )
        return replace(
            self._report(self.plan.shards, candidate.checks),
            version=version,
            published=is_latest,
            changed=is_latest and version != self.plan.latest,
            rolled_back=rolled_back,
            warnings=tuple(warnings),
        )

    def report_selected(self) -> BuildReport:
        """Report on the selected shards only, for a build that publishes no release."""
        absent = {name: failure.message for name, failure in self._shards.failures.items()}
        return self._report(self.selected, [all_shards_present(len(self.selected), absent)])

    def _plan(self, dataset: DatasetEntry, only: ShardFilter | None) -> Plan:
        self._access.downloads.rehash(self._damaged)
        try:
            plan = make_plan(dataset, self._stored, self._access, only)
        except SourceError as error:
            unlisted = Check(name="all_shards_present", outcome="failed", message=str(error))
            publish(Candidate([unlisted], {}, {}, None), self._stored, None, {})  # for `status`
            raise
        self._access.cache.save()
        if self._access.may_fetch:
            record_use(self._stored, self._access, plan.summary)
            # Planning has verified each of these arrays, and rewritten any that was damaged.
            arrays = ArrayFiles.of_releases(self._stored).files(plan.summary).values()
            self._stored.clear_damaged(self._damaged & {name.rpartition("/")[2] for name in arrays})
        return plan

    def _protect_reused(self) -> None:
        """Rewrite reused shards' records, so that `gc` keeps them until a build publishes them.

        `gc` keeps the records that are newer than the last build.
        """
        records = (shard.record for shard in self.selected if shard.record)
        old = [r for r in records if self.plan.released.get(r.shard.id) != r.shard.fingerprint]
        self._stored.folder.map(self._stored.add_record, old)

    def _require_files(self, manifest: Manifest) -> None:
        files = release_files(Release(self._stored, manifest))
        sizes = self._stored.folder.map(lambda file: file.folder.size(file.name), files)
        if None in sizes:
            raise StoreError(
                f"{files[sizes.index(None)].where} is gone: the build was paused for so long that "
                "its lease against `gc` ran out. Run the build again."
            )

    def _report(self, shards: list[PlannedShard], checks: list[Check]) -> BuildReport:
        made = [self.records[s.part.id].shard for s in shards if s.part.id in self.records]
        errors = [check.message for check in checks if check.outcome == "failed"]
        built, failures = self._shards.built, self._shards.failures
        # A traceback indicates a bug, which the message alone would not be enough to locate.
        tracebacks = [failure.traceback for failure in failures.values() if failure.traceback]
        return BuildReport(
            dataset=self.plan.dataset.name,
            samples=sum(shard.samples for shard in made),
            built=len(built),
            reused=len(made) - len(built),
            failed=len(failures),
            rejected=sum(shard.rejected for shard in made),
            computed=self._shards.computed if model_recipe(self.plan) else None,
            errors=(*errors, *map(quoted, tracebacks[:1])),
        )


def build_dataset(
    dataset: DatasetEntry, progress: Progress, only: ShardFilter | None = None
) -> BuildReport:
    """Plan, build and publish, with no scheduler. With `only`, nothing is published."""
    try:
        with Build(dataset, progress, only) as build:
            for _ in build.shards():
                pass
            return build.report_selected() if only else build.release(build.check())
    except UsageError:
        raise
    except ShardyardError as error:
        return BuildReport(dataset.name, errors=(str(error),))
