"""One build of one dataset, with or without Dagster around it."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from shardyard_assets.catalog import Dataset
from shardyard_assets.engines import Failure, run_tasks
from shardyard_assets.layout import Part, lay_out
from shardyard_assets.plan import Plan, PlannedShard, make_plan, whole_files, with_digests
from shardyard_assets.progress import Progress
from shardyard_assets.publish import Candidate, check_release, publish
from shardyard_assets.release_checks import over_budget
from shardyard_assets.shard_task import ShardTask
from shardyard_assets.source_access import SourceAccess
from shardyard_assets.source_cache import wait_until_settled
from shardyard_store.errors import ShardyardError, StoreError, UsageError
from shardyard_store.shards import ShardRecord
from shardyard_store.store import Store


@dataclass(frozen=True)
class ShardResult:
    part: Part
    record: ShardRecord | None = None
    failure: Failure | None = None
    reason: str = ""
    """Why it had to be built. A reused shard has none."""


@dataclass(frozen=True)
class BuildReport:
    dataset: str
    version: str | None = None
    published: bool = False
    """Whether `latest` now points at `version`."""
    changed: bool = False
    """Whether it pointed elsewhere before."""
    samples: int = 0
    built: int = 0
    reused: int = 0
    failed: int = 0
    rejected: int = 0
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Build:
    """Plans when it is made. Then take all of `shards`, `check`, and `release`."""

    def __init__(
        self,
        dataset: Dataset,
        progress: Progress,
        only: Collection[str] | None = None,
        *,
        may_fetch: bool = True,
    ) -> None:
        store = Store(dataset.store)
        self._stored = store.dataset(dataset.name)
        self._progress = progress
        access = SourceAccess(self._stored, progress, may_fetch=may_fetch)
        self._cache = access.cache
        self.plan = make_plan(dataset, self._stored, access, only)
        store.prepare_to_write()
        self._cache.save()
        self.selected = [s for s in self.plan.shards if only is None or s.part.id in only]
        self.records = {s.part.id: s.record for s in self.plan.shards if s.record}
        self._failures: dict[str, Failure] = {}
        self._built = 0

    def hashed_parts(self) -> list[Part]:
        """The selected shards' inputs, each with its hash, without building anything."""
        parts = [shard.part for shard in self.selected]
        self._cache.hash_all(file for part in parts for file in whole_files(part.inputs))
        self._cache.save()
        return [replace(part, inputs=with_digests(part.inputs, self._cache)) for part in parts]

    def shards(self) -> Generator[ShardResult, None, None]:
        """Build the stale shards, yielding each selected one as soon as its fate is known."""
        stale = [shard for shard in self.selected if shard.record is None]
        if stale:
            yield from self._build(stale)
        yield from (ShardResult(s.part, s.record) for s in self.selected if s.record)

    def rejects_block_release(self) -> bool:
        """Whether the rejects so far are too many, even if the unbuilt shards bring none."""
        shards = [record.shard for record in self.records.values()]
        rejected = sum(shard.rejected for shard in shards)
        seen = rejected + sum(shard.samples for shard in shards)
        inputs = {shard.part.id: len(shard.part.inputs) for shard in self.plan.shards}
        expected = seen * sum(inputs.values()) // max(1, sum(inputs[s.id] for s in shards))
        return over_budget(rejected, expected - rejected, self.plan.dataset.checks.max_rejected)

    def check(self) -> Candidate:
        """Check the release that the shards make, and write nothing."""
        absent = {
            shard.part.id: self._failures[shard.part.id].message
            if shard.part.id in self._failures
            else f"It has not been built, and {shard.reason}."
            for shard in self.plan.shards
            if shard.part.id not in self.records
        }
        return check_release(self.plan, self._stored, self.records, absent)

    def release(self, candidate: Candidate) -> BuildReport:
        """Publish `candidate` if it passed its checks."""
        manifest = candidate.manifest
        is_latest = publish(candidate, self._stored, self.plan.latest)
        errors = [check.message for check in candidate.checks if check.outcome == "failed"]
        # A traceback means a fault in code, which the message alone would not let anyone find.
        errors += [failure.traceback for failure in self._failures.values() if failure.traceback][
            :1
        ]
        warnings = [check.message for check in candidate.checks if check.outcome == "warned"]
        if note := passed_over_note(self.plan):
            warnings.append(note)
        if manifest and not is_latest:
            warnings.append(
                f"Another build moved `latest` while this one ran, so {manifest.version} is "
                "stored but is not `latest`. Build again to publish what the source holds now."
            )
        return BuildReport(
            dataset=self.plan.dataset.name,
            version=manifest.version if manifest else None,
            published=is_latest,
            changed=bool(manifest and is_latest and manifest.version != self.plan.latest),
            samples=sum(record.shard.samples for record in self.records.values()),
            built=self._built,
            reused=len(self.records) - self._built,
            failed=len(self._failures),
            rejected=sum(record.shard.rejected for record in self.records.values()),
            errors=tuple(errors),
            warnings=tuple(warnings),
        )

    def _build(self, stale: list[PlannedShard]) -> Iterator[ShardResult]:
        dataset = self.plan.dataset
        # The largest first, so that no worker is left with one when the others are done.
        stale = sorted(stale, key=lambda shard: -sum(each.size for each in shard.part.inputs))
        params = dataset.recipe.params.model_dump(exclude_unset=True, by_alias=True)
        tasks = [
            ShardTask(
                self._stored,
                dataset.recipe.base,
                params,
                self.plan.summary,
                shard.method,
                shard.part,
            )
            for shard in stale
        ]
        wait_until_settled([file for task in tasks for file in whole_files(task.part.inputs)])
        total = sum(len(task.part.inputs) for task in tasks)
        try:
            with (
                self._progress.stage(dataset.name, total, dataset.recipe.unit) as advance,
                closing(run_tasks(dataset.engine, tasks, advance)) as outcomes,
            ):
                for index, outcome in outcomes:
                    part, reason = stale[index].part, stale[index].reason
                    if isinstance(outcome, Failure):
                        self._failures[part.id] = outcome
                        yield ShardResult(part, failure=outcome, reason=reason)
                        continue
                    for each, digest in zip(part.inputs, outcome.digests, strict=True):
                        if each.file and digest and not each.digest:
                            self._cache.learn(each.file, digest)
                    self.records[part.id] = outcome.record
                    self._built += 1
                    yield ShardResult(part, outcome.record, reason=reason)
        finally:
            with suppress(StoreError):  # it only saves time, and must hide no other failure
                self._cache.save()


def build_dataset(dataset: Dataset, progress: Progress) -> BuildReport:
    """Plan, build and publish, with no scheduler."""
    try:
        build = Build(dataset, progress)
        for _ in build.shards():
            pass
        return build.release(build.check())
    except UsageError:
        raise
    except ShardyardError as error:
        return BuildReport(dataset.name, errors=(str(error),))


def preview_plan(dataset: Dataset, progress: Progress) -> Plan:
    """Plan without building. It makes no store, and needs no right to write to one."""
    stored = Store(dataset.store).dataset(dataset.name)
    access = SourceAccess(stored, progress, may_fetch=False)
    plan = make_plan(dataset, stored, access)
    if stored.built_ids():
        with suppress(StoreError):
            access.cache.save()
    return plan


def shard_ids(dataset: Dataset) -> list[str]:
    """The ids of the shards that the source makes now. No sample is read."""
    access = SourceAccess(Store(dataset.store).dataset(dataset.name), Progress(), may_fetch=False)
    return [part.id for part in lay_out(dataset, access).parts]


def passed_over_note(plan: Plan) -> str:
    names = plan.passed_over
    if not names:
        return ""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"Passed over, as they are no samples: {', '.join(names[:3])}{more}."
