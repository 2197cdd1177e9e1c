"""`gc`: removing the files that nothing needs, while no writer holds a lease on them."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from shardyard_assets.releases.dependants import Dependants
from shardyard_assets.releases.garbage import (
    Garbage,
    dataset_garbage,
    download_garbage,
    scratch_garbage,
)
from shardyard_assets.releases.retention import Policy, kept_releases, kept_versions
from shardyard_store.errors import StoreError
from shardyard_store.io.folder import Entry, Folder
from shardyard_store.io.retry import only_while
from shardyard_store.releases.leases import DOWNLOADS, GcLease, gc_lease, holders
from shardyard_store.releases.store import Store

_NO_SCOPE = "_none"


@dataclass
class Collected:
    """The report of one `gc` run."""

    kept: dict[str, dict[str, str]] = field(default_factory=dict)
    """The reason for keeping each release, by dataset and version."""
    removed: dict[str, list[str]] = field(default_factory=dict)
    busy: dict[str, list[str]] = field(default_factory=dict)
    """For each scope that was skipped, the processes that held a lease on it."""
    files: Counter[str] = field(default_factory=Counter)
    """The number of files removed, by kind."""
    bytes: Counter[str] = field(default_factory=Counter)
    """The number of bytes freed, by kind."""


def collect(store: Store, policy: Policy, *, dry_run: bool = False) -> Collected:
    """Collect a store's garbage. A dry run writes nothing, so it uses this machine's clock."""
    collector = _Collector(store, policy, dry_run)
    if store.exists:
        collector.require_readable()
        collector.datasets()
        collector.downloads()
        collector.scratch_and_leases()
    return collector.result


class _Collector:
    def __init__(self, store: Store, policy: Policy, dry_run: bool) -> None:
        self._store = store
        self._policy = policy
        self._dry_run = dry_run
        self._dependants = Dependants(store)
        self.result = Collected()

    def require_readable(self) -> None:
        """Read every kept manifest first, so that damage in one dataset stops all removals."""
        with self._lease(_NO_SCOPE) as lease:
            now = lease.now
        try:
            for stored in map(self._store.dataset, self._store.dataset_names()):
                for _ in kept_releases(stored, kept_versions(stored, self._policy, now)):
                    pass
        except StoreError as error:
            raise StoreError(
                f"`gc` removed nothing, as it cannot tell what to keep. {error}"
            ) from error

    def datasets(self) -> None:
        """Collect children first, so that the parents of what goes are freed in the same run."""
        for name in self._dependants.children_first():
            self._dataset(name)
        self.result.kept = dict(sorted(self.result.kept.items()))

    def _dataset(self, name: str) -> None:
        stored = self._store.dataset(name)
        with self._lease(name) as lease:
            if lease.users:
                return
            # Links are read under the lease, since a writer that adds one holds the parent's.
            needs = self._dependants.needs(name, ignoring=self._would_be_gone())
            versions = stored.versions()
            kept = {v: f"a parent of {ref}" for v, ref in needs.versions.items() if v in versions}
            kept = self.result.kept[name] = kept | kept_versions(stored, self._policy, lease.now)
            groups = dataset_garbage(stored, kept, needs.marks, self._policy, lease.now)
            self.result.removed[name] = [each for each in stored.versions() if each not in kept]
            self._remove(groups, lease)

    def downloads(self) -> None:
        with self._lease(DOWNLOADS) as lease:
            if not lease.users:
                gone = self._would_be_gone()
                self._remove(download_garbage(self._store, gone, self._policy, lease.now), lease)

    def scratch_and_leases(self) -> None:
        folder = self._store.folder
        with self._lease(_NO_SCOPE) as lease:
            leases = holders(folder)
            idle = not any(each.kind == "use" and each.is_live(lease.now) for each in leases)
            self._remove([scratch_garbage(self._store, self._policy, lease.now, idle=idle)], lease)
            if dead := [each.name for each in leases if not each.is_live(lease.now)]:
                self.result.files["leases"] += len(dead)
                if not self._dry_run:
                    folder.remove(dead)

    def _would_be_gone(self) -> set[str]:
        """The REFs that a dry run has removed. After a real run, a build may have recreated one."""
        removed = self.result.removed if self._dry_run else {}
        return {f"{name}@{version}" for name, versions in removed.items() for version in versions}

    @contextmanager
    def _lease(self, scope: str) -> Iterator[GcLease]:
        with gc_lease(self._store.folder, scope, dry_run=self._dry_run) as lease:
            if lease.users:
                self.result.busy[scope] = sorted({each.process for each in lease.users})
            yield lease

    def _remove(self, groups: list[Garbage], lease: GcLease) -> None:
        for group in groups:
            if group.files:
                self.result.files[group.kind] += len(group.files)
                self.result.bytes[group.kind] += sum(entry.size for entry in group.files)
            if self._dry_run:
                continue
            group.folder.map(partial(_remove_file, group.folder, lease), group.files)
            for tree in group.trees:
                shutil.rmtree(tree, ignore_errors=True)


def _remove_file(folder: Folder, lease: GcLease, entry: Entry) -> None:
    """Remove a file, retrying only while the lease holds: a build may since have rewritten it."""
    with only_while(lease.require_held):
        folder.remove([entry.name])
