"""Copying a release to another store. Files come first, then the manifest, then the pointers.

A view takes along the shards that it reads of its base, but not the base's release.
"""

import threading
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

from shardyard_assets.progress import Progress
from shardyard_assets.releases.contents import ReleaseFile, damage_marks, datasets_of, release_files
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.io.folder import Folder
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.index_pages import IndexPages
from shardyard_store.releases.leases import DOWNLOADS, Lease
from shardyard_store.releases.manifest import Rejects
from shardyard_store.releases.pointers import Pointers
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard
from shardyard_store.releases.store import Store, StoredDataset
from shardyard_store.releases.tar_location import download_name
from shardyard_store.releases.views import base_release

_THREADS = 8


@dataclass(frozen=True)
class CopyReport:
    version: str
    sent: int
    """The number of files that were sent."""
    bytes: int
    present: int
    """The number of files that the target already had."""
    is_latest: bool


def copy_release(release: Release, pin: str, store: Store, progress: Progress) -> CopyReport:
    """Copy a release so that its REF also resolves in `store`. `pin` is the part after `@`."""
    source, version = release.dataset, release.manifest.version
    target = store.dataset(source.name)
    tag = pin if source.pointers.read().tags.get(pin) == version else None
    before = target.pointers.read()
    if tag:
        _fields_to_add_tag(before, tag, version, store)
    rejects = source.rejects(version)
    if rejects is None:
        raise StoreError(f"{source.folder.where(source.rejects_file(version))} is gone.")
    store.prepare_to_write()
    names = [each.name for each in datasets_of(release)]
    with Lease(store.folder, *names, DOWNLOADS) as lease:
        sent, size, present = _send_files(release, target, progress)
        if not lease.held_throughout():
            _send_files(release, target, progress)
        _add_documents(release, rejects, target)
        if tag:
            target.pointers.change(
                "tag", lambda current: _fields_to_add_tag(current, tag, version, store)
            )
        if pin in ("", "latest") or before.latest is None:
            target.pointers.move_latest(version, expected=before.latest)
    return CopyReport(version, sent, size, present, target.pointers.read().latest == version)


def _fields_to_add_tag(
    current: Pointers, tag: str, version: str, store: Store
) -> dict[str, Any] | None:
    if current.tags.get(tag, version) != version:
        raise UsageError(
            f"In {store} the tag '{tag}' names another version, {current.tags[tag]}. "
            f"Copy the release by its version, {version}."
        )
    return None if tag in current.tags else {"tags": current.tags | {tag: version}}


def _send_files(
    release: Release, target: StoredDataset, progress: Progress
) -> tuple[int, int, int]:
    """Send missing files. Returns the files and bytes sent, and the files already there."""
    folder = target.folder
    holders, damaged = datasets_of(release, folder), damage_marks(release, folder)
    files = {_name_in_target(file): file for file in release_files(release) if file.expected}
    sizes = {e.name: e.size for each in holders for e in folder.walk(f"{each.prefix}/shards")}
    tars = [name for name, file in files.items() if file.kind != "shard"]
    found = sizes | dict(zip(tars, folder.map(folder.size, tars), strict=True))
    wanted = {
        name: CheckedFile(file.folder, file.name, file.expected)
        for name, file in files.items()
        if file.expected and (found.get(name) != file.expected.size or file.mark in damaged)
    }
    total = sum(file.expected.size for file in wanted.values())
    failed = threading.Event()

    def send(name: str) -> int | Exception:
        try:
            if not failed.is_set():
                _send(wanted[name], folder, name)
        except Exception as error:
            failed.set()
            return error
        return wanted[name].expected.size

    # The pool's threads are daemons, so Ctrl-C need not wait for them.
    with (
        ThreadPool(_THREADS) as pool,
        progress.stage(f"copying {release.ref}", total, "bytes") as advance,
    ):
        errors = []
        for outcome in pool.imap_unordered(send, wanted):
            if isinstance(outcome, Exception):
                errors.append(outcome)
            elif not failed.is_set():
                advance(outcome)
    if errors:
        raise errors[0]
    for part, holder in zip((release, base_release(release)), holders, strict=False):
        _add_pages(part, holder, sizes)
    base = base_release(release).dataset
    arrays = ArrayFiles.of_releases(base).load(release.manifest.tables)
    ArrayFiles.of_releases(StoredDataset(folder, base.name)).save(arrays)
    # Only a part of a base shard is sent if the view selects none of its samples.
    repaired = {file.mark for file in release_files(base_release(release), find_tars=False)}
    repaired |= {file.mark for file in files.values() if file.dataset == target.name}
    for each in holders:
        each.clear_damaged(damaged & repaired)
    return len(wanted), total, len(files) - len(wanted)


def _add_pages(release: Release, target: StoredDataset, present: Container[str]) -> None:
    """Give the copied shards the pages of their indexes, even if they have none in the source."""

    def add(shard: Shard) -> None:
        pages = IndexPages.of(shard)
        if pages and target.shard_file(shard, pages.file) not in present:
            near = target if target.folder.local("") else release.dataset
            with CheckedFile.of_shard(near, shard, pages.index).on_disk() as path:
                target.add_pages(shard, pages, path)

    for split in release.manifest.splits.values():
        target.folder.map(add, split.shards)


def _name_in_target(file: ReleaseFile) -> str:
    """Name a file in the target. A source's tar becomes a download, so the copy is complete."""
    return (
        download_name(file.expected.sha256)
        if file.kind == "source" and file.expected
        else file.name
    )


def _send(file: CheckedFile, folder: Folder, name: str) -> None:
    # Upload directly only from the store: a source's tar could change after it was checked.
    if name == file.name and (path := file.folder.local(name)) and not folder.local(name):
        file.check()
        folder.put(path, name)
        return
    with folder.scratch() as scratch:
        file.copy_to(scratch / "file")
        folder.adopt(scratch / "file", name)


def _add_documents(release: Release, rejects: Rejects, target: StoredDataset) -> None:
    """Write the shards' records, so that a build in the target reuses them, then the manifest."""
    source, manifest = release.dataset, release.manifest

    def add_record(shard: Shard) -> None:
        with suppress(DamagedError):
            if target.record(shard.id, shard.fingerprint):
                return
        with suppress(DamagedError):  # a record only saves a later build some time
            if (record := source.record(shard.id, shard.fingerprint)) and record.shard == shard:
                target.add_record(record)

    slower_folder = target.folder if source.folder.local("") else source.folder
    slower_folder.map(
        add_record, [shard for split in manifest.splits.values() for shard in split.shards]
    )
    with suppress(DamagedError):
        found = target.manifest(manifest.version)
        # Computing the version reads the lists of shards that lie beside the manifest.
        if found and found.content_version() == found.version and target.rejects(found.version):
            return
    target.add_release(manifest, rejects, as_is=True)
