"""Moving pointers: tagging a release, and rolling `latest` back."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from shardyard_assets.progress import Progress
from shardyard_assets.releases.contents import ReleaseFile, damage_marks, release_files
from shardyard_assets.releases.verify import check_checksums
from shardyard_store.errors import StoreError, UsageError, nearest_hint
from shardyard_store.releases.leases import Lease
from shardyard_store.releases.pointers import Pointers
from shardyard_store.releases.release import read_release, resolve
from shardyard_store.releases.store import StoredDataset


@dataclass(frozen=True)
class Move:
    """The outcome of a tag or rollback command."""

    version: str
    """The version that the pointer names, or that it named before it was removed."""
    previous: str | None
    changed: bool
    """False if an earlier command had already made this move."""


def tag_release(stored: StoredDataset, pin: str, tag: str, progress: Progress) -> Move:
    """Point `tag` at the release that `pin` names. Of all tags, only `latest` can be moved."""
    if tag != "latest":
        _require_valid_tag(tag)
    version = resolve(stored, pin)
    move = Move(version, version, changed=False)

    def decide(current: Pointers) -> dict[str, Any] | None:
        nonlocal move
        previous = current.latest if tag == "latest" else current.tags.get(tag)
        move = Move(version, previous, changed=previous != version)
        if not move.changed:
            return None
        if tag == "latest":
            _require_usable_under_lease(stored, version, lease, progress, replacing=previous)
            others = [each for each in current.rolled_back if each != version]
            return {"latest": version, "rolled_back": others, "leaving": None}
        if previous:
            raise UsageError(
                f"The tag '{tag}' is taken by {stored.name}@{previous}. Choose another, or first "
                f"run `shardyard tag {stored.name} {tag} --remove`."
            )
        _require_usable_under_lease(stored, version, lease, progress, replacing=version)
        return {"tags": current.tags | {tag: version}}

    with Lease(stored.folder, stored.name) as lease:
        stored.pointers.change("tag", decide)
    return move


def remove_tag(stored: StoredDataset, pin: str | None, tag: str) -> Move:
    """Remove a tag. If `pin` is given, the tag must be on that release."""
    if tag == "latest":
        raise UsageError("`latest` cannot be removed. To move it back: `shardyard rollback`.")
    current = stored.pointers.read()
    if tag not in current.tags:
        for entry in stored.pointers.history(current):
            if tag in entry.tags:
                return Move(entry.tags[tag], None, changed=False)
        raise UsageError(f"'{stored.name}' has no tag '{tag}'. {nearest_hint(tag, current.tags)}")
    version = current.tags[tag]
    if pin is not None and resolve(stored, pin) != version:
        raise UsageError(f"The tag '{tag}' is on {stored.name}@{version}, not on {pin}.")

    def decide(now: Pointers) -> dict[str, Any] | None:
        others = {name: each for name, each in now.tags.items() if name != tag}
        return {"tags": others} if now.tags.get(tag) == version else None

    stored.pointers.change("tag", decide)
    return Move(version, version, changed=True)


@contextmanager
def rolling_back(stored: StoredDataset, pin: str | None, progress: Progress) -> Iterator[Move]:
    """Move `latest` back to the previous release, or to `pin`. Report the move inside the block.

    If the process is killed before the block ends, the next call yields the same move again,
    instead of going back one more release.
    """
    left = resolve(stored, "latest")
    wanted = None if pin is None else resolve(stored, pin)
    changed = False

    def decide(current: Pointers) -> dict[str, Any] | None:
        nonlocal changed
        changed = False
        if current.latest == wanted or (current.leaving and not wanted):
            return None
        if current.latest != left:
            raise StoreError(
                f"Another command has just moved {stored.name}@latest to {current.latest}, so "
                "nothing was rolled back. Look at `shardyard status` before you try again."
            )
        target, skipped = _rollback_target(stored, current, wanted)
        try:
            _require_usable_under_lease(stored, target, lease, progress, replacing=left)
        except StoreError as error:
            raise StoreError(
                f"Nothing was rolled back. {error} To go back to another release, run "
                f"`shardyard rollback {stored.name}@VERSION`."
            ) from error
        changed = True
        return {"latest": target, "rolled_back": [*current.rolled_back, *skipped], "leaving": left}

    with Lease(stored.folder, stored.name) as lease:
        made = stored.pointers.change("rollback", decide)
    yield Move(str(made.latest), made.leaving, changed)
    if made.leaving:
        stored.pointers.change(
            "rollback", lambda now: {"leaving": None} if now.leaving == made.leaving else None
        )


def _rollback_target(
    stored: StoredDataset, current: Pointers, wanted: str | None
) -> tuple[str, list[str]]:
    """Return the version to go back to, and the versions that have been `latest` since."""
    skipped = [str(current.latest)]
    for entry in stored.pointers.history(current):
        version = entry.latest
        if version and version not in skipped and version not in current.rolled_back:
            if wanted in (None, version):
                return version, skipped
            skipped.append(version)
    if wanted:
        raise UsageError(
            f"{stored.name}@{wanted} was never `latest`, or was itself rolled back. To publish it, "
            f"run `shardyard tag {stored.name}@{wanted} latest`."
        )
    raise UsageError(f"{stored.name}@{current.latest} has no earlier release to go back to.")


def _require_valid_tag(tag: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", tag):
        raise UsageError(f"'{tag}' is no tag: use letters, digits, '.', '_' and '-', as in 'v1.0'.")
    if re.fullmatch(r"[0-9a-fA-F]+", tag):
        raise UsageError(
            f"The tag '{tag}' looks like a version, or the start of one. Write 'v{tag}', say."
        )
    if tag.lower() == "latest":
        raise UsageError(f"The tag '{tag}' is too much like `latest`. Choose another.")


def _require_usable_under_lease(
    stored: StoredDataset,
    version: str,
    lease: Lease,
    progress: Progress,
    *,
    replacing: str | None,
) -> None:
    """Check a release, and again if the lease lapsed meanwhile: `gc` may have removed it."""
    _require_usable(stored, version, progress, replacing=replacing)
    if not lease.held_throughout():
        _require_usable(stored, version, progress, replacing=version)


def _require_usable(
    stored: StoredDataset, version: str, progress: Progress, *, replacing: str | None
) -> None:
    """Require all of a release's files, and verify those not shared with `replacing`."""
    release = read_release(stored, version)
    files, damaged = release_files(release), damage_marks(release)
    shared = set()
    with suppress(StoreError):  # the release being replaced may itself be lost or damaged
        if replacing:
            other = files if replacing == version else _files_of(stored, replacing)
            shared = {file.mark for file in other}

    def needs_reading(file: ReleaseFile) -> bool:
        if file.mark in damaged or file.mark not in shared:
            return True
        size = file.folder.size(file.name)
        return size is None or (file.expected is not None and size != file.expected.size)

    flags = stored.folder.map(needs_reading, files)
    to_read = [file for file, each in zip(files, flags, strict=True) if each]
    problems = check_checksums(to_read, progress) if to_read else []
    if problem := next((each for each in problems if each), None):
        ref = f"{stored.name}@{version}"
        raise StoreError(f"{ref} is damaged. {problem}. `shardyard verify {ref}` has the details.")


def _files_of(stored: StoredDataset, version: str) -> list[ReleaseFile]:
    return release_files(read_release(stored, version), find_tars=False)
