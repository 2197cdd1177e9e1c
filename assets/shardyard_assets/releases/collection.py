"""`gc`: taking turns with the store's writers, and removing what nothing needs."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from shardyard_assets.releases.garbage import (
    Heap,
    dataset_garbage,
    download_garbage,
    scratch_garbage,
)
from shardyard_assets.releases.retention import Policy, kept_releases, kept_versions
from shardyard_store.errors import StoreError
from shardyard_store.io.folder import Entry, Folder
from shardyard_store.io.retry import only_while
from shardyard_store.releases.leases import DOWNLOADS, Turn, holders, turn_to_collect
from shardyard_store.releases.store import Store

_NO_SCOPE = "_none"


@dataclass
class Collected:
    kept: dict[str, dict[str, str]] = field(default_factory=dict)
    """By dataset and version, the reason."""
    removed: dict[str, list[str]] = field(default_factory=dict)
    busy: dict[str, list[str]] = field(default_factory=dict)
    """By scope, the processes on whose account it was left alone."""
    files: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    """Both by kind."""


def collect(store: Store, policy: Policy, *, dry_run: bool = False) -> Collected:
    """A dry run writes nothing at all, so it judges ages by this machine's clock."""
    collector = _Collector(store, policy, dry_run)
    if store.exists:
        collector.require_readable()
        for name in store.dataset_names():
            collector.dataset(name)
        collector.downloads()
        collector.leftovers()
    return collector.result


class _Collector:
    def __init__(self, store: Store, policy: Policy, dry_run: bool) -> None:
        self._store = store
        self._policy = policy
        self._dry_run = dry_run
        self.result = Collected()

    def require_readable(self) -> None:
        """Before the first removal, so that damage in one dataset stops the work on all."""
        with self._turn(_NO_SCOPE) as turn:
            now = turn.now
        try:
            for stored in map(self._store.dataset, self._store.dataset_names()):
                for _ in kept_releases(stored, kept_versions(stored, self._policy, now)):
                    pass
        except StoreError as error:
            raise StoreError(
                f"`gc` removed nothing, as it cannot tell what to keep. {error}"
            ) from error

    def dataset(self, name: str) -> None:
        stored = self._store.dataset(name)
        with self._turn(name) as turn:
            if turn.users:
                return
            kept = self.result.kept[name] = kept_versions(stored, self._policy, turn.now)
            heaps = dataset_garbage(stored, kept, self._policy, turn.now)
            self.result.removed[name] = [each for each in stored.versions() if each not in kept]
            self._remove(heaps, turn)

    def downloads(self) -> None:
        gone = {f"{name}@{v}" for name, versions in self.result.removed.items() for v in versions}
        with self._turn(DOWNLOADS) as turn:
            if not turn.users:
                gone = gone if self._dry_run else set()  # a build may since have made one again
                self._remove(download_garbage(self._store, gone, self._policy, turn.now), turn)

    def leftovers(self) -> None:
        folder = self._store.folder
        with self._turn(_NO_SCOPE) as turn:
            leases = holders(folder)
            idle = not any(each.kind == "use" and each.is_live(turn.now) for each in leases)
            self._remove([scratch_garbage(self._store, self._policy, turn.now, idle=idle)], turn)
            if dead := [each.name for each in leases if not each.is_live(turn.now)]:
                self.result.files["leases"] += len(dead)
                if not self._dry_run:
                    folder.remove(dead)

    @contextmanager
    def _turn(self, scope: str) -> Iterator[Turn]:
        with turn_to_collect(self._store.folder, scope, announce=not self._dry_run) as turn:
            if turn.users:
                self.result.busy[scope] = sorted({each.process for each in turn.users})
            yield turn

    def _remove(self, heaps: list[Heap], turn: Turn) -> None:
        for heap in heaps:
            if heap.files:
                self.result.files[heap.kind] += len(heap.files)
                self.result.bytes[heap.kind] += sum(entry.size for entry in heap.files)
            if self._dry_run:
                continue
            heap.folder.map(partial(_remove_file, heap.folder, turn), heap.files)
            for tree in heap.trees:
                shutil.rmtree(tree, ignore_errors=True)


def _remove_file(folder: Folder, turn: Turn, entry: Entry) -> None:
    """A removal that is tried again after an outage could hit what a build has since put there."""
    with only_while(turn.require_held):
        folder.remove([entry.name])
