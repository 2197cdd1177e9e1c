"""Following the `from:` links of manifests back to the release that was built from a source."""

from collections.abc import Iterator
from contextlib import suppress

from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import SplitOrigin
from shardyard_store.releases.release import Release
from shardyard_store.releases.store import StoredDataset


def ancestors(release: Release) -> Iterator[Release]:
    """Yield a release, its parent, and so on, as far as their manifests are in the store."""
    seen = set()
    current: Release | None = release
    while current and current.ref not in seen:
        seen.add(current.ref)
        yield current
        current = parent_of(current)


def origin_of(release: Release, split: str) -> SplitOrigin:
    """Say where the samples of a split come from."""
    for each in ancestors(release):
        if view := each.manifest.view:
            return view.splits[split].origin
    name = (each.manifest.parent or each.ref).partition("@")[0]
    return SplitOrigin(dataset=name, split=split)


def parent_of(release: Release) -> Release | None:
    """Return the release that this one was made `from:`, if its manifest is in the store."""
    if ref := release.manifest.parent:
        name, _, version = ref.partition("@")
        stored = StoredDataset(release.dataset.folder, name)
        with suppress(DamagedError):
            if manifest := stored.manifest(version):
                return Release(stored, manifest)
    return None
