"""Taking over the last build's results, where nothing that they were computed from has changed.

The last build leaves a hash for each result, which covers both the result and all that it read. The
results themselves are in that build's list of checks, and in its manifest. Only Shardyard's own
code is ever skipped: a user's may read anything.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

from shardyard_store.hashing import hash_json
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import Check, Manifest, Split
from shardyard_store.releases.store import StoredDataset

_REVISION = 1
"""Increase it when a built-in check or `finish` gives another result for the same shards."""
_TABLES = "tables"


class LastResults:
    def __init__(self, stored: StoredDataset, splits: Mapping[str, Split]) -> None:
        self._stored = stored
        checksums = [[name, [s.checksum for s in split.shards]] for name, split in splits.items()]
        self._shards = hash_json([metadata.version("shardyard"), _REVISION, checksums])
        last = None
        with suppress(DamagedError):  # this build replaces it
            last = stored.last_build()
        self._version = last.version if last else None
        self._checks = {check.name: check for check in last.checks} if last else {}
        self._earlier = last.reusable if last else {}
        self.reusable: dict[str, str] = {}
        """The hashes that this build leaves for the next."""

    def check(self, name: str, settings: object, run: Callable[[], Check]) -> Check:
        """Run a check that reads only the shards and `settings`, unless it has passed on them."""
        check = self._checks.get(name)
        if not check or self._earlier.get(name) != self._hash(settings, check.model_dump()):
            check = run()
        if check.outcome != "failed":  # the cause may be an outage
            self.reusable[name] = self._hash(settings, check.model_dump())
        return check

    def finished(self, settings: object) -> Manifest | None:
        """The last build's manifest, if its tables were computed from these shards and settings."""
        with suppress(DamagedError):
            if _TABLES in self._earlier and self._version:
                manifest = self._stored.manifest(self._version)
                if manifest and self._earlier[_TABLES] == self._hash_tables(settings, manifest):
                    return manifest
        return None

    def remember_finished(self, settings: object, manifest: Manifest) -> None:
        self.reusable[_TABLES] = self._hash_tables(settings, manifest)

    def _hash_tables(self, settings: object, manifest: Manifest) -> str:
        return self._hash(settings, [manifest.tables, manifest.annotations])

    def _hash(self, settings: object, result: object) -> str:
        return hash_json([self._shards, settings, result])[:32]


def is_built_in(method: Callable[..., Any]) -> bool:
    # `__module__` would not do, since `functools.wraps` copies it.
    module: str = getattr(method, "__globals__", {}).get("__name__", "")
    return module.startswith("shardyard_assets.")
