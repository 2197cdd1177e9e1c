"""The section of a preview that compares a release with the previous one."""

import json
from itertools import islice, pairwise

from shardyard_assets.previews.content import Section
from shardyard_assets.releases.diff import ReleaseDiff, diff_releases
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.shards import SAMPLE_TABLE

_TITLE = "changes"
_EXAMPLE_KEYS = 3
_MAX_HISTORY = 250
_MAX_SHARDS, _MAX_BYTES = 256, 16 << 20


def changes(release: Release, previous: str | None) -> Section:
    """Compare with the version `previous`, or else with the one that this release replaced."""
    stored, version = release.dataset, release.manifest.version
    previous = _replaced_version(release) if previous in (None, version) else previous
    if previous is None:
        return Section(_TITLE, notes=["No earlier release is known."])
    if (manifest := stored.manifest(previous)) is None:
        return Section(_TITLE, notes=[f"The previous release, {previous}, has been removed."])
    old = Release(stored, manifest)
    if not _is_cheap(old, release):
        return _compare_counts(old, release)
    return _compare_samples(diff_releases(old, release, limit=_EXAMPLE_KEYS))


def _replaced_version(release: Release) -> str | None:
    """The version that was `latest` when this release was published, if the history has it."""
    log = release.dataset.pointers
    for after, before in pairwise(islice(log.history(log.read()), _MAX_HISTORY)):
        if after.action == "publish" and after.latest == release.manifest.version != before.latest:
            return before.latest
    return None


def _is_cheap(old: Release, new: Release) -> bool:
    """Whether the shards that differ are few and small enough to compare sample by sample."""
    before, after = (
        {(name, s.shard.checksum): s for name in r.manifest.splits for s in shards_of(r, name)}
        for r in (old, new)
    )
    shards = before | after
    sizes = [
        shards[each].base.file(SAMPLE_TABLE).expected.size for each in before.keys() ^ after.keys()
    ]
    return len(sizes) <= _MAX_SHARDS and sum(sizes) <= _MAX_BYTES


def _compare_counts(old: Release, new: Release) -> Section:
    splits = [each.manifest.splits for each in (old, new)]
    rows = [
        [name, *(f"{each[name].samples if name in each else 0:,}" for each in splits)]
        for name in splits[1] | splits[0]
    ]
    note = (
        f"Too many shards differ to compare samples here. Run: shardyard diff {old.ref} {new.ref}"
    )
    return Section(_TITLE, ["split", "samples before", "samples now"], rows, notes=[note])


def _compare_samples(diff: ReleaseDiff) -> Section:
    rows, notes = [], [f"Since {diff.old}."]
    for name, (before, after) in diff.settings.items():
        notes.append(f"{name}: {_format_setting(before)} -> {_format_setting(after)}")
    if tables := [name for name in diff.tables if name != "class_counts"]:
        notes.append(f"Tables that differ: {', '.join(tables)}")
    for name, split in diff.splits.items():
        kinds = {"Added": split.added, "Removed": split.removed, "Changed": split.changed}
        numbers = [*(keys.count for keys in kinds.values()), split.unchanged]
        shards = f"{split.shards - split.shared_shards:,} of {split.shards:,}"
        rows.append([name, *(f"{number:,}" for number in numbers), shards])
        notes += [
            f"{kind} in {name}: {', '.join(keys.keys)}{', ...' * (keys.count > _EXAMPLE_KEYS)}"
            for kind, keys in kinds.items()
            if keys.count
        ]
    header = ["split", "added", "removed", "changed", "unchanged", "new shards"]
    return Section(_TITLE, header, rows, notes=notes)


def _format_setting(value: object) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)
