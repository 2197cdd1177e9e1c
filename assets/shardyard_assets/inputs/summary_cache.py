"""A cache in the store for scan results and summaries, keyed by a hash of all their inputs.

It only saves time: an entry that is lost or damaged is computed again.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.store import StoredDataset

Values = Mapping[str, Any]
"""JSON values and NumPy arrays."""


class SummaryCache:
    def __init__(self, stored: StoredDataset, *, may_create: bool) -> None:
        """Without `may_create`, nothing is written for a dataset that was never built."""
        self._stored = stored
        self._may_create = may_create
        self._prefix = f"{stored.prefix}/summaries"
        self._arrays = ArrayFiles(stored.work, f"{self._prefix}/arrays")
        self._unsaved: dict[str, Values] = {}
        self.used: set[str] = set()
        """The file names of the entries that were requested, which `gc` must keep."""

    @property
    def in_use(self) -> bool:
        """Whether the dataset is being built, or ever was."""
        return self._may_create or bool(self._stored.built_ids())

    def get(self, identity: object) -> Values | None:
        """The values cached for the JSON value `identity`, with memory-mapped arrays; or None."""
        self.used.add(name := self._name(identity))
        with suppress(StoreError, ValueError, TypeError):
            checksum, document = json.loads(self._stored.work.read(name) or b"")
            if checksum == hash_json(document):
                return self._arrays.load(document)
        return self._unsaved.get(name)

    def put(self, identity: object, values: Values) -> Values:
        """Cache `values`, and return them as `get` would, so the caller can free its own copy."""
        name = self._name(identity)
        if self.in_use:
            with suppress(StoreError):  # planning must work on a read-only store
                document = json.loads(json.dumps(self._arrays.save(values)))
                entry = json.dumps([hash_json(document), document])
                self._stored.work.write(name, entry.encode())
                return self._arrays.load(document)
        self._unsaved[name] = values
        return values

    def remembered(self, identity: object, compute: Callable[[], Values]) -> Values:
        found = self.get(identity)
        return self.put(identity, compute()) if found is None else found

    def keep(self, identities: Iterable[object]) -> None:
        """Mark entries as used without reading them, so that `gc` keeps them."""
        self.used.update(map(self._name, identities))

    def arrays_of(self, name: str) -> list[str]:
        """The array files that the cache entry in the file `name` refers to."""
        with suppress(ValueError, TypeError, AttributeError):
            _, document = json.loads(self._stored.work.read(name) or b"")
            return list(self._arrays.files(document).values())
        return []

    def _name(self, identity: object) -> str:
        return f"{self._prefix}/{hash_json(identity)[:32]}.json"
