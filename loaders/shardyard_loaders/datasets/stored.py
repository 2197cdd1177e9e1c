"""The base of the readers whose sample i is row i of a storage."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardyard_loaders.datasets.reader import BatchReader, ContentHashes
from shardyard_loaders.storage.base import SampleOrigin, Storage
from shardyard_loaders.storage.records.storage import RecordStorage
from shardyard_store.formats.records.input_hashes import IMAGE


class StoredReader(BatchReader):
    """Takes each sample's origin, table row and hashes from the storage."""

    _storage: Storage[Any] | RecordStorage

    def origin(self, index: int) -> SampleOrigin:
        return self._storage.origin(index)

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        return self._storage.table(columns)

    def content_hashes(self) -> ContentHashes:
        if (split := self._storage.split) is None:
            return super().content_hashes()
        if not isinstance(self._storage, RecordStorage):
            return ContentHashes({IMAGE: split.image_hashes()}, {}, split.first_ancestor)
        inputs = split.input_hashes()
        # A record that was computed from an image stands for that image.
        held = {IMAGE: inputs[IMAGE]} if IMAGE in inputs else {}
        return ContentHashes(held, inputs, split.first_ancestor)
