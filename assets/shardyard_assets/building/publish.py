"""Writing a release that has passed its checks, and moving `latest` to it."""

from contextlib import suppress

from shardyard_assets.building.candidate import Candidate
from shardyard_store.errors import StoreError
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import LastBuild, Manifest, Rejects
from shardyard_store.releases.pointers import now
from shardyard_store.releases.store import StoredDataset


def publish(
    candidate: Candidate, stored: StoredDataset, planned_on: str | None, basis: dict[str, str]
) -> bool:
    """Write the release if it passed its checks. Returns whether `latest` then points at it."""
    manifest = candidate.manifest
    build = LastBuild(
        finished=now(),
        version=manifest.version if manifest else None,
        checks=candidate.checks,
        fingerprints=candidate.fingerprints,
        rejects={} if manifest else candidate.rejects,
        basis=basis,
        planned_on=planned_on,
        reusable=candidate.reusable,
    )
    if manifest is None:
        with suppress(StoreError):  # the checks already report a full or read-only store
            stored.set_last_build(build)
        return False
    _add_release(stored, manifest, Rejects(splits=candidate.rejects))
    stored.set_last_build(build)
    return stored.pointers.move_latest(manifest.version, expected=planned_on)


def _add_release(stored: StoredDataset, manifest: Manifest, rejects: Rejects) -> None:
    """Write the release. An existing one is rewritten only for unhashed parts, like paths."""
    earlier = None
    with suppress(DamagedError):
        if earlier := stored.manifest(manifest.version):
            original = earlier.model_dump(include={"created", "libraries", "format"})
            manifest = manifest.model_copy(update=original)
            if manifest == earlier and rejects == stored.rejects(manifest.version):
                return
    stored.add_release(manifest, rejects, as_is=earlier is not None and not earlier.lists)
