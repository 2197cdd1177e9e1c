"""Which of a dataset's releases `gc` keeps, and why."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from shardyard_assets.catalog import DatasetEntry
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release
from shardyard_store.releases.store import StoredDataset

_ENTRY = re.compile(r"/pointers/\d{8}\.json$")


@dataclass(frozen=True)
class Policy:
    keep: int
    grace: float
    """In seconds."""
    pins: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By dataset, what follows the `@` in each `from:` that names it."""

    def spares(self, since: float, now: float) -> bool:
        """Whether a moment lies within the grace period. Both times are by the store's clock."""
        return self.grace > 0 and now - since < self.grace


def pins_of(datasets: Collection[DatasetEntry]) -> dict[str, set[str]]:
    pins: dict[str, set[str]] = {}
    for dataset in datasets:
        name, _, pin = (dataset.splits[0].parent or "").partition("@")
        if pin:
            pins.setdefault(name, set()).add(pin)
    return pins


def kept_versions(stored: StoredDataset, policy: Policy, now: float) -> dict[str, str]:
    """The reason for each. Those that pointers name are given even if their manifests are gone."""
    folder, log = stored.folder, stored.pointers
    moved = {e.name: e.modified for e in folder.walk(log.prefix) if _ENTRY.search(e.name)}
    current = log.read()
    if any(name > log.entry(current.sequence) for name in moved):
        raise DamagedError(folder.where(log.entry(current.sequence + 1)), "it is gone")
    written = {entry.name: entry.modified for entry in folder.walk(f"{stored.prefix}/releases")}
    versions = [each for each in stored.versions() if stored.manifest_file(each) in written]
    superseded = {version: written[stored.manifest_file(version)] for version in versions}

    # Releases are ordered by when they last became `latest`, or else by when they were written.
    times = sorted(moved.values())
    order = {version: bisect_right(times, when) + 0.5 for version, when in superseded.items()}
    published: dict[str, float] = {}
    for entry in log.history(current):
        if entry.latest:
            published.setdefault(entry.latest, entry.sequence)
        for version in entry.versions & superseded.keys():
            until = moved.get(log.entry(entry.sequence + 1), now)
            superseded[version] = max(superseded[version], until)
    newest = sorted(versions, key=lambda each: published.get(each, order[each]), reverse=True)

    kept = {v: "within the grace period" for v in versions if policy.spares(superseded[v], now)}
    kept |= dict.fromkeys(newest[: policy.keep], f"one of the last {policy.keep}")
    if (build := stored.last_build()) and build.version in versions:
        kept[str(build.version)] = "made by the last build"
    pins = tuple(policy.pins.get(stored.name, ()))
    kept |= {version: "pinned by a `from:`" for version in versions if version.startswith(pins)}
    kept |= {version: f"tagged {tag}" for tag, version in current.tags.items()}
    return kept | ({current.latest: "latest"} if current.latest else {})


def kept_releases(stored: StoredDataset, versions: Collection[str]) -> Iterator[Release]:
    """One that no pointer names may have just been removed by another `gc`, which keeps fewer."""
    for version in versions:
        if manifest := stored.manifest(version):
            yield Release(stored, manifest)
        elif version in stored.pointers.read().versions:
            raise DamagedError(stored.folder.where(stored.manifest_file(version)), "it is gone")
