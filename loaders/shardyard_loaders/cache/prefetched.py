"""The bytes prefetched for one batch, on their way to the worker that decodes it.

They are passed in memory and not through the cache, which may be full, slow or unwritable.
"""

import os
import pickle
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardyard_loaders.cache.node_cache import Bytes, write_all
from shardyard_loaders.workers.attachments import Attachment

Address = tuple[str, int]
"""A file's key in the cache, and the number of one of its ranges."""


class Prefetched:
    def __init__(self, contents: Mapping[Address, Bytes]) -> None:
        self._contents = contents

    def get(self, address: Address) -> bytes | None:
        data = self._contents.get(address)
        return None if data is None else bytes(data)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the bytes as an anonymous file, which the training process forwards unread."""
        if not self._contents:
            return Prefetched, ({},)
        spans, end = {}, 0
        for address, data in self._contents.items():
            spans[address] = (len(data), end)
            end += len(data)
        file, table = Attachment.new("shardyard-prefetched"), pickle.dumps(spans)
        write_all(file.descriptor, [*self._contents.values(), table], 0)
        return _PrefetchedFile, (file, (len(table), end))


class _PrefetchedFile(Prefetched):
    """Prefetched bytes from another process. The file ends with a table of their spans."""

    def __init__(self, file: Attachment, table: tuple[int, int]) -> None:
        self._file = file
        self._table = table

    def get(self, address: Address) -> bytes | None:
        if (span := self._spans.get(address)) is None:
            return None
        data = os.pread(self._file.descriptor, *span)
        return data if len(data) == span[0] else None  # Linux reads at most 2 GiB at once

    def __reduce__(self) -> tuple[Any, ...]:
        return _PrefetchedFile, (self._file, self._table)

    @cached_property
    def _spans(self) -> dict[Address, tuple[int, int]]:
        table = os.pread(self._file.descriptor, *self._table)
        spans: dict[Address, tuple[int, int]] = pickle.loads(table)
        return spans
