"""Finding the files that nothing needs. Only names that Shardyard generates are considered."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.inputs.downloads.cache import last_digest
from shardyard_assets.inputs.summary_cache import SummaryCache
from shardyard_assets.inputs.unpacking import Unpacked
from shardyard_assets.releases.contents import release_files
from shardyard_assets.releases.in_use import InUse, downloads_in_use, read_use
from shardyard_assets.releases.retention import Policy, kept_releases
from shardyard_store.io.folder import Entry, Folder
from shardyard_store.io.processes import has_ended
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import ShardRecord
from shardyard_store.releases.store import NAME_PATTERN, Store, StoredDataset

_SHARD = r"[\w-]+\.[0-9a-f]{16}"
_HASH = r"[0-9a-f]{64}"
_PROCESS = r"[^./]+-\d+\.\d+"
_PROCESS_FOLDER = rf"{_PROCESS}\.[0-9a-f]{{12}}"
_DAY = 86400


@dataclass(frozen=True)
class Garbage:
    """A group of files that may be removed in any order, once the earlier groups are gone."""

    kind: str
    folder: Folder
    files: list[Entry]
    trees: Collection[Path] = ()
    """Local folders to remove after the files, because they may hold empty folders."""


def dataset_garbage(
    stored: StoredDataset,
    kept: Collection[str],
    viewed: Collection[str],
    policy: Policy,
    now: float,
) -> list[Garbage]:
    """Find a dataset's garbage, in the order in which it must be removed.

    `viewed` has the marks of its files that views read. A copied view has no base release.
    A document comes before the files that it refers to, so a kill leaves no dangling reference.
    """
    folder, prefix = stored.folder, stored.prefix
    marks = set(viewed)
    released: set[tuple[str, str]] = set()
    for release in kept_releases(stored, kept):
        marks |= {file.mark for file in release_files(release, find_tars=False)}
        released |= _fingerprints(release)
        for each in release.manifest.lists:
            marks |= {name.rpartition("/")[2] for name in (each.lines_file, each.index_file)}
    use, use_written = read_use(stored)
    marks |= {name.rpartition("/")[2] for name in (use or InUse()).arrays}

    def unwanted(part: str, pattern: str, wanted: Collection[str]) -> list[Entry]:
        return [
            e
            for name, e in _matching_files(folder, f"{prefix}/{part}", pattern)
            if name not in wanted
        ]

    def past_grace(entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if not policy.within_grace(entry.modified, now)]

    records, unpublished = _partition_records(
        stored, released, lambda e: policy.within_grace(e.modified, now)
    )
    marks |= unpublished
    lists = unwanted("lists", rf"({_HASH}\.(?:jsonl|arrow))", marks)
    arrays = past_grace(unwanted("arrays", rf"({_HASH}\.arrow)", marks))
    return [
        Garbage("releases", folder, unwanted("releases", r"([0-9a-f]{12})\.json", kept)),
        Garbage("releases", folder, unwanted("rejects", r"([0-9a-f]{12})\.json", kept)),
        Garbage("releases", folder, past_grace(lists)),
        Garbage("shards", folder, records),
        Garbage("shards", folder, past_grace(unwanted("shards", rf"({_SHARD})/.+", marks))),
        Garbage("arrays", folder, arrays),
        Garbage(
            "shards",
            folder,
            past_grace(unwanted("damaged", rf"({_SHARD}|{_HASH}(?:\.arrow)?)", marks)),
        ),
        *_work_garbage(stored, use, use_written, policy, now),
    ]


def _fingerprints(release: Release) -> set[tuple[str, str]]:
    splits = release.manifest.splits.values()
    return {(shard.id, shard.fingerprint) for split in splits for shard in split.shards}


def _partition_records(
    stored: StoredDataset, released: set[tuple[str, str]], is_spared: Callable[[Entry], bool]
) -> tuple[list[Entry], set[str]]:
    """Return the records to remove, and the marks of the shards whose records stay."""
    build = stored.last_build()
    wanted = released | set(build.fingerprints.items() if build else ())
    # Newer records come from tasks, or from a build that was killed. A build that could not even
    # list its source says nothing about which shards are still wanted.
    since = stored.last_build_time() if build and build.fingerprints else 0
    unwanted, others = [], []
    for name, entry in _matching_files(
        stored.folder, f"{stored.prefix}/records", r"([\w-]+/[0-9a-f]{32})\.json"
    ):
        shard_id, _, fingerprint = name.partition("/")
        if (shard_id, fingerprint) in wanted or entry.modified >= since or is_spared(entry):
            others.append(entry.name)
        else:
            unwanted.append(entry)

    def mark(name: str) -> str:
        with suppress(DamagedError):
            if record := ShardRecord.read(stored.folder, name):
                return record.shard.mark
        return ""

    return unwanted, set(stored.folder.map(mark, others))


def _work_garbage(
    stored: StoredDataset, use: InUse | None, use_written: float, policy: Policy, now: float
) -> list[Garbage]:
    """Find the cached summaries and unpacked sources that the last build did not use."""
    work, prefix = stored.work, stored.prefix
    used = {*use.unpacked, *use.summaries} if use else set()

    def partition(part: str) -> tuple[list[Entry], list[str]]:
        notes = [
            entry for _, entry in _matching_files(work, f"{prefix}/{part}", r"([0-9a-f]{32})\.json")
        ]
        keep = {
            each.name
            for each in notes
            if each.name in used
            or each.modified >= use_written
            or policy.within_grace(each.modified, now)
        }
        return [each for each in notes if each.name not in keep], sorted(keep)

    summaries, kept = partition("summaries")
    cache = SummaryCache(stored, may_create=False)
    needed = {array for name in kept for array in cache.arrays_of(name)}
    found = _matching_files(work, f"{prefix}/summaries/arrays", rf"({_HASH})\.arrow")
    arrays = [entry for _, entry in found if entry.name not in needed]

    notes, kept = partition("unpacked")
    named = set(map(Unpacked(stored, may_unpack=False).named_by, kept))
    found = _matching_files(work, f"{prefix}/unpacked", rf"({_PROCESS_FOLDER})(?:\.done|/.+)")
    files = [entry for name, entry in found if name not in named]
    trees = [
        work.path(f"{prefix}/unpacked/{name}")
        for name in work.names(f"{prefix}/unpacked")
        if re.fullmatch(_PROCESS_FOLDER, name) and name not in named
    ]
    return [
        Garbage("summaries", work, summaries + arrays),
        Garbage("unpacked", work, notes),
        Garbage("unpacked", work, files, trees),
    ]


def download_garbage(
    store: Store, collected: Collection[str], policy: Policy, now: float
) -> list[Garbage]:
    """Find unneeded downloads. The REFs in `collected` count as removed, for a dry run."""
    folders = [store.folder] if store.work is store.folder else [store.folder, store.work]
    downloaded = [
        (f, list(_matching_files(f, "downloads/files", rf"[0-9a-f]{{2}}/({_HASH})")))
        for f in folders
    ]
    notes = list(_matching_files(store.work, "downloads/notes", r"[0-9a-f]{2}/([0-9a-f]+)\.json"))
    pattern = rf"([0-9a-f]+)\.\w+\.(?:left|{_PROCESS}\.[0-9a-f]{{8}})"
    partial = list(_matching_files(store.work, "downloads/partial", pattern))
    if not notes and not partial and not any(files for _, files in downloaded):
        return []
    identities: dict[str, str] = {}
    digests: set[str] = set()
    names = {*store.dataset_names(), *filter(NAME_PATTERN.fullmatch, store.work.names("datasets"))}
    for stored in map(store.dataset, names):
        identities |= downloads_in_use(stored)
        for version in stored.versions():
            if f"{stored.name}@{version}" not in collected and (found := stored.manifest(version)):
                files = release_files(Release(stored, found), find_tars=False)
                digests |= {file.mark for file in files if file.kind == "download"}
    digests |= {last_digest(store.work, *each) for each in identities.items()}

    def unwanted(found: list[tuple[str, Entry]], wanted: Collection[str]) -> list[Entry]:
        return [
            e
            for name, e in found
            if name not in wanted and not policy.within_grace(e.modified, now)
        ]

    return [
        Garbage("downloads", store.work, unwanted(notes + partial, identities)),
        *(Garbage("downloads", folder, unwanted(files, digests)) for folder, files in downloaded),
    ]


def scratch_garbage(store: Store, policy: Policy, now: float, *, idle: bool) -> Garbage:
    """Find the drafts of ended processes, and in an `idle` store any that are over a day old.

    The second rule is for other machines, whose processes cannot be inspected.
    """
    work, files, trees = store.work, [], []
    for name in work.names("scratch"):
        if not re.fullmatch(_PROCESS_FOLDER, name):
            continue
        found = list(work.walk(tree := f"scratch/{name}"))
        with work.translate_errors("read"), suppress(FileNotFoundError):
            newest = max([work.path(tree).stat().st_mtime, *(entry.modified for entry in found)])
            abandoned = idle and now - newest > max(policy.grace, _DAY)
            if abandoned or has_ended(name.rpartition(".")[0]):
                files += found
                trees.append(work.path(tree))
    return Garbage("scratch", work, files, trees)


def _matching_files(folder: Folder, under: str, pattern: str) -> Iterator[tuple[str, Entry]]:
    """Yield each file whose name below `under` matches, as the pattern's group and the entry."""
    matches = re.compile(pattern, re.ASCII | re.DOTALL).fullmatch
    for entry in folder.walk(under):
        if match := matches(entry.name, len(under) + 1):
            yield match[1], entry
