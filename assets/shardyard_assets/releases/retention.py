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
    """What `gc` keeps."""

    keep: int
    """How many of the most recently published releases to keep."""
    grace: float
    """The grace period, in seconds."""
    pins: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each dataset, the versions and tags that the catalog pins in `from` or `join`."""

    def within_grace(self, since: float, now: float) -> bool:
        """Whether `since` is within the grace period. Both times are by the store's clock."""
        return self.grace > 0 and now - since < self.grace


def pins_of(datasets: Collection[DatasetEntry]) -> dict[str, set[str]]:
    pins: dict[str, set[str]] = {}
    for dataset in datasets:
        for ref in (dataset.splits[0].parent or "", *dataset.recipe.joins().values()):
            name, _, pin = ref.partition("@")
            if pin:
                pins.setdefault(name, set()).add(pin)
    return pins


def kept_versions(stored: StoredDataset, policy: Policy, now: float) -> dict[str, str]:
    """Map each kept version to the reason. One that a pointer names is listed even if gone."""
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

    kept = {
        v: "within the grace period" for v in versions if policy.within_grace(superseded[v], now)
    }
    kept |= dict.fromkeys(newest[: policy.keep], f"one of the last {policy.keep}")
    if (build := stored.last_build()) and build.version in versions:
        kept[str(build.version)] = "made by the last build"
    pins = tuple(policy.pins.get(stored.name, ()))
    kept |= {version: "pinned by a `from:`" for version in versions if version.startswith(pins)}
    kept |= {version: f"tagged {tag}" for tag, version in current.tags.items()}
    return kept | ({current.latest: "latest"} if current.latest else {})


def kept_releases(stored: StoredDataset, versions: Collection[str]) -> Iterator[Release]:
    """Yield the releases of `versions`.

    A missing manifest is an error only if a pointer names it. Any other may just have been removed
    by a concurrent `gc` that keeps fewer.
    """
    for version in versions:
        if manifest := stored.manifest(version):
            yield Release(stored, manifest)
        elif version in stored.pointers.read().versions:
            raise DamagedError(stored.folder.where(stored.manifest_file(version)), "it is gone")
