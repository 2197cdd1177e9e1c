"""Deciding whether a schedule's tick has anything to build."""

import os
import pickle
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.engines import Failure
from shardyard_assets.engines.worker_process import WorkerProcess
from shardyard_assets.planning.dry_run import dry_plan
from shardyard_assets.progress import Advance, Progress
from shardyard_assets.releases.outlook import Outlook, outlook
from shardyard_store.errors import ShardyardError
from shardyard_store.io.processes import available_cpus
from shardyard_store.releases.store import Store


@dataclass(frozen=True)
class Decision:
    run: bool
    reason: str


@dataclass(frozen=True)
class StalenessCheck:
    catalog: Path
    names: Sequence[str]

    def run(self, advance: Advance) -> Decision:
        """Plan every dataset, since a child that failed is stale even if its parent is current."""
        reasons = []
        blocked: set[str] = set()
        for name in self.names:
            try:
                [dataset] = load_catalog(self.catalog).select([name])
                if waits_for := sorted(blocked.intersection(dataset.parents)):
                    blocked.add(name)
                    reasons.append(f"{name} waits for {waits_for[0]}.")
                    continue
                found = _outlook(dataset)
            except ShardyardError as error:
                # The run downloads a pending source. Any other error fails it, and is reported.
                return Decision(True, f"{name}: {error}")
            reasons.append(found.reason if found.state == "current" else f"{name}: {found.reason}")
            if found.needs_build:
                return Decision(True, reasons[-1])
            if found.state == "failed":
                blocked.add(name)
        return Decision(False, " ".join(["Nothing is stale.", *reasons]))


def _outlook(dataset: DatasetEntry) -> Outlook:
    stored = Store(dataset.store).dataset(dataset.name)
    found = outlook(dry_plan(dataset, Progress()), stored)
    if found.state == "failed" and (last := stored.last_build()):
        failed = {check.name for check in last.checks if check.outcome == "failed"}
        # The user's checks may depend on more than the table, such as a service that was down.
        if failed <= set(dataset.checks.custom):
            return Outlook("unpublished", f"{', '.join(sorted(failed))} failed last time.")
    return found


def check_staleness(catalog: Path, names: Sequence[str]) -> Decision:
    """Plan in a worker process, which is killed well before Dagster's time limit for a tick."""
    limits = (os.environ.get(f"DAGSTER_{kind}GRPC_TIMEOUT_SECONDS") for kind in ("SCHEDULE_", ""))
    seconds = int(next(filter(None, limits), 60)) / 2
    deadline = time.monotonic() + seconds

    def is_late() -> bool:
        return time.monotonic() > deadline

    with closing(WorkerProcess(available_cpus())) as worker:
        task = pickle.dumps(StalenessCheck(catalog, names))
        outcome: Decision | Failure = worker.run(task, lambda count: None, None, is_late)
    if not isinstance(outcome, Failure):
        return outcome
    cause = f"takes over {seconds:g} s" if is_late() else f"failed ({outcome.message})"
    return Decision(True, f"Planning {cause}, so it is left to the run.")
