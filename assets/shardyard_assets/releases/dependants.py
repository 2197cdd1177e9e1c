"""What the releases in a store need of other datasets: their parents, and the files of a base.

Every manifest that exists counts, whether or not `gc` will keep it. So a release that is listed
can always be read, and tagging it needs no lease on its parents.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from shardyard_assets.releases.contents import release_files
from shardyard_store.io.folder import Entry
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release
from shardyard_store.releases.store import Store, StoredDataset

_MANIFEST = re.compile(r"/releases/([0-9a-f]{12})\.json$")


@dataclass(frozen=True)
class Needs:
    """What is needed of one dataset."""

    versions: dict[str, str] = field(default_factory=dict)
    """For each needed version, the REF of a release that was made of it."""
    marks: set[str] = field(default_factory=set)
    """The marks of the files that views read."""


class Dependants:
    """Lists the store's manifests anew for each question, but reads each only once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read: dict[Entry, dict[str, Needs]] = {}

    def needs(self, name: str, *, ignoring: Collection[str] = ()) -> Needs:
        """Return what other datasets need of `name`, but for the REFs in `ignoring`."""
        total = Needs()
        for other in self._store.dataset_names():
            for ref, needs in self._releases_of(other) if other != name else ():
                if name in needs and ref not in ignoring:
                    total.versions.update(needs[name].versions)
                    total.marks.update(needs[name].marks)
        return total

    def children_first(self) -> list[str]:
        """Order the datasets so that each comes before those it needs, unless they form a cycle."""
        needed = {
            name: {parent for _, needs in self._releases_of(name) for parent in needs}
            for name in self._store.dataset_names()
        }
        order = []
        while needed:
            waiting = set().union(*needed.values())
            for name in [name for name in needed if name not in waiting] or list(needed):
                order.append(name)
                del needed[name]
        return order

    def _releases_of(self, name: str) -> Iterator[tuple[str, dict[str, Needs]]]:
        stored = self._store.dataset(name)
        for entry in sorted(stored.folder.walk(f"{stored.prefix}/releases")):
            if match := _MANIFEST.search(entry.name):
                if entry not in self._read:
                    self._read[entry] = _needs_of(stored, match[1])
                yield f"{name}@{match[1]}", self._read[entry]


def _needs_of(stored: StoredDataset, version: str) -> dict[str, Needs]:
    manifest = None
    with suppress(DamagedError):  # if such a release is kept, `gc` has stopped already
        manifest = stored.manifest(version)
    if manifest is None:
        return {}
    release, view = Release(stored, manifest), manifest.view
    needs: dict[str, Needs] = {}
    for ref in (*manifest.parents.values(), *([view.base] if view else [])):
        name, _, parent_version = ref.partition("@")
        needs.setdefault(name, Needs()).versions[parent_version] = release.ref
    if view:
        files = release_files(release, find_tars=False)
        needs[view.base_dataset].marks.update(f.mark for f in files if f.dataset != stored.name)
    return needs
