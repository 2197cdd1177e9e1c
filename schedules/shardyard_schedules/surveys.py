"""Plan a dataset for a sensor or a schedule, however long that takes.

Dagster allows a tick a minute, and may restart the process that evaluates it just as often. So a
plan runs in a process of its own, and leaves a summary, the survey, in a file for a later tick.
"""

import fcntl
import os
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

from pydantic import TypeAdapter, ValidationError

from shardyard_assets.building.shards import ShardResult
from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.checks.user_checks import code_of_checks
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.orchestration.home import dagster_home
from shardyard_assets.orchestration.partitions import (
    Partition,
    group_shards,
    overall_checks,
    stamp,
)
from shardyard_assets.planning.dry_run import dry_plan, shard_ids
from shardyard_assets.planning.plan import Plan
from shardyard_assets.progress import Progress
from shardyard_assets.releases.outlook import outlook
from shardyard_store.errors import ShardyardError
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import Check
from shardyard_store.releases.store import Store

_QUICK_SECONDS = 5.0
"""A plan that is quicker is repeated in a thread, since a new process would cost more than it."""
_REST = 10
"""A slower plan is repeated after this many times its duration, unless a schedule asks for it."""


@dataclass(frozen=True)
class Survey:
    state: Literal["current", "stale", "blocked", "unknown"]
    """`blocked` if a build would fail as the last one did; `unknown` if planning was killed."""
    reason: str
    change: str = ""
    """Unless it is current, a hash of the source and settings. A failed build leaves it alone."""
    keys: tuple[str, ...] = ()
    """The keys of the partitions, if the source can be listed."""
    partitions: tuple[Partition, ...] = ()
    checks: tuple[Check, ...] = ()
    started: float = 0
    seconds: float = 0
    context: str = ""
    """The state of the catalog and the store when it started."""


_SURVEYS = TypeAdapter(Survey)


def tick_seconds(kind: Literal["SENSOR", "SCHEDULE"]) -> float:
    """Dagster's time limit for a tick."""
    limits = (os.environ.get(f"DAGSTER_{each}GRPC_TIMEOUT_SECONDS") for each in (f"{kind}_", ""))
    return float(next(filter(None, limits), 60))


def surveys_folder(catalog: Path) -> Path:
    """A folder in Dagster's home or, since Shardyard sets up only an empty home, beside it."""
    home = dagster_home(catalog)
    parent = home if "DAGSTER_HOME" in os.environ else home.parent
    folder = parent / "shardyard-surveys" / hash_json(str(catalog))[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class Surveyor:
    catalog: Path
    name: str
    probe: bool
    """Whether to ask servers about each file whose changes their listing does not show."""

    def survey(self, deadline: float, since: float | None = None) -> Survey | None:
        """Return a survey that started after `since`, or else a recent one, and that still holds.

        It is None if planning goes on after `deadline`, which is a `time.monotonic`.
        """
        asked = time.time()
        while lock := self._lock(deadline):
            last = self._last(lock)
            if last and last.context == self._context():
                rest = _REST * last.seconds if last.seconds > _QUICK_SECONDS else 0
                if last.started >= (asked - rest if since is None else since):
                    lock.close()
                    return last
            self._start(lock, is_quick=last is not None and last.seconds <= _QUICK_SECONDS)
            if time.monotonic() > deadline:
                break
        return None

    def write(self, lock: IO[str]) -> None:
        """Plan, write the survey, and release the lock."""
        with lock:
            started, context = time.time(), self._context()
            try:
                found = _survey(load_catalog(self.catalog).select([self.name])[0], self.probe)
            except ShardyardError as error:
                found = Survey("stale", str(error), hash_json(str(error)))
            except Exception as error:  # a run fails in the same way, and reports it
                traceback.print_exc()
                found = Survey("stale", f"Planning failed: {error!r}", hash_json(repr(error)))
            self._save(
                replace(found, started=started, seconds=time.time() - started, context=context)
            )
            lock.truncate(0)

    def _path(self, suffix: str) -> Path:
        return surveys_folder(self.catalog) / f"{self.name}{'.probed' * self.probe}.{suffix}"

    def _save(self, survey: Survey) -> None:
        self._path("json").write_bytes(_SURVEYS.dump_json(survey))

    def _lock(self, deadline: float) -> IO[str] | None:
        """Wait for any plan in progress, which holds the lock until it ends or is killed."""
        lock = self._path("lock").open("a+")
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            if time.monotonic() > deadline:
                lock.close()
                return None
            time.sleep(0.05)

    def _last(self, lock: IO[str]) -> Survey | None:
        lock.seek(0)
        if started := lock.read():
            reason = "Planning was killed, perhaps because it ran out of memory."
            killed = Survey("unknown", reason, started=float(started), seconds=_QUICK_SECONDS * 2)
            self._save(replace(killed, context=self._context()))
            lock.truncate(0)
        with suppress(FileNotFoundError, ValidationError):
            return _SURVEYS.validate_json(self._path("json").read_bytes())
        return None

    def _start(self, lock: IO[str], *, is_quick: bool) -> None:
        """Hand the lock to a new plan. Its file holds the starting time until the plan ends."""
        print(time.time(), file=lock, flush=True)
        if is_quick:
            threading.Thread(target=self.write, args=[lock], daemon=True).start()
            return
        with lock:
            arguments = [str(self.catalog), self.name, "1" * self.probe, str(lock.fileno())]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                pass_fds=[lock.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        threading.Thread(target=process.wait, daemon=True).start()

    def _context(self) -> str:
        """Hash what outdates a survey at once: a build, a rollback, or an edit of the catalog."""
        parts: list[object] = []
        with suppress(ShardyardError, OSError):
            parts.append(self.catalog.stat().st_mtime_ns)
            [dataset] = load_catalog(self.catalog).select([self.name])
            store = Store(dataset.store)
            stored = store.dataset(self.name)
            parts += [stored.last_build_time(), sorted(stored.damaged())]
            for name in (self.name, *dataset.parents):
                parts.append(store.dataset(name).pointers.read().model_dump(mode="json"))
        return hash_json(parts)


def _survey(dataset: DatasetEntry, probe: bool) -> Survey:
    try:
        plan = dry_plan(dataset, Progress(), network="use" if probe else "list")
    except ShardyardError as error:
        keys: tuple[str, ...] = ()
        if isinstance(error, PendingError):
            with suppress(ShardyardError):
                keys = tuple(group_shards(shard_ids(dataset)))
        return Survey("stale", str(error), hash_json([str(error), _local_times(dataset)]), keys)
    stored = Store(dataset.store).dataset(dataset.name)
    found = outlook(plan, stored)
    results = {s.part.id: ShardResult(s.part, s.record, reason=s.reason) for s in plan.shards}
    groups = group_shards(list(results))
    survey = Survey(
        "current",
        found.reason,
        keys=tuple(groups),
        partitions=tuple(
            Partition.of(plan, key, [results[each] for each in ids]) for key, ids in groups.items()
        ),
        checks=tuple(overall_checks(list(results.values()))),
    )
    if found.state == "failed" and (last := stored.last_build()):
        failed = {check.name for check in last.checks if check.outcome == "failed"}
        # The user's checks may depend on more than the table, such as a service that was down.
        if not failed <= set(dataset.checks.custom):
            return replace(survey, state="blocked", change=_change(plan))
        reason = f"{', '.join(sorted(failed))} failed last time."
        return replace(survey, state="stale", reason=reason, change=_change(plan))
    return replace(survey, state="stale", change=_change(plan)) if found.needs_build else survey


def _change(plan: Plan) -> str:
    dataset = plan.dataset
    return hash_json(
        [
            [hash_json([stamp(s.part.inputs), s.method.made_from([], [])]) for s in plan.shards],
            dataset.recipe.params.model_dump(mode="json"),
            dataset.checks.model_dump(mode="json"),
            code_of_checks(dataset.checks.custom, dataset.recipe.base),
            [plan.parent, plan.joins],
        ]
    )


def _local_times(dataset: DatasetEntry) -> list[int]:
    """When each split's source changed, if it is one path, such as an archive not yet unpacked."""
    paths = (Path(source.location) for source in dataset.splits if not source.parent)
    return [path.stat().st_ctime_ns for path in paths if os.path.exists(path)]


if __name__ == "__main__":
    catalog, name, probe, descriptor = sys.argv[1:]
    Surveyor(Path(catalog), name, bool(probe)).write(os.fdopen(int(descriptor), "a+"))
