"""`ShardJob`: the inputs, output folder and rejects of one shard while a recipe builds it."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from shardyard_assets.inputs.listing import Input, SourceFile
from shardyard_assets.inputs.source_cache import changed_error, require_unchanged
from shardyard_assets.progress import Advance
from shardyard_store.errors import ChecksumError
from shardyard_store.hashing import hash_bytes, hash_file
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.released_shards import ShardSamples
from shardyard_store.releases.shards import Reject


class ShardJob:
    def __init__(
        self, inputs: Sequence[Input], summary: Mapping[str, Any], folder: Path, advance: Advance
    ) -> None:
        self.summary = summary
        self.folder = folder
        """The output folder, initially empty. Every file written here becomes part of the shard."""
        self.details: dict[str, Any] = {}
        """JSON values for the shard's readers. They go into the manifest."""
        self.rejects = [
            Reject(key=each.key, source=each.source, reason=each.problem)
            for each in inputs
            if each.problem
        ]
        self.computed = 0
        """The number of samples that went through a model."""
        self._inputs = inputs
        self._advance = advance
        self._verified: dict[str, str] = {}
        self._open_parents = ExitStack()

    def close(self) -> None:
        self._open_parents.close()

    @property
    def all_inputs(self) -> Sequence[Input]:
        """All inputs, for looking ahead. Unlike `inputs`, this does not advance the progress."""
        return self._inputs

    def inputs(self) -> Iterator[Input]:
        """Yield the inputs in key order, skipping those that were rejected during listing."""
        for each in self._inputs:
            if not each.problem:
                yield each
            self._advance(1)

    def samples(self, item: Input) -> ShardSamples:
        """The samples of an input from `access.parent_shards`, in the parent's order.

        Their members and fields are read on access, which works until the shard is built.
        """
        if item.parent is None:
            raise TypeError(f"The input '{item.key}' is no shard of a parent.")
        try:
            return self._open_parents.enter_context(item.parent.open())
        except WrongBytesError as error:
            raise ChecksumError(
                f"{error.problem}, so it is not what the release in `from` recorded. Put it back, "
                "or verify and build that dataset again."
            ) from None

    def reject(self, key: str, source: str, reason: str, *, traceback: str = "") -> None:
        self.rejects.append(Reject(key=key, source=source, reason=reason, traceback=traceback))

    def read(self, item: Input) -> bytes:
        """Read an input's content, and check it against the hash in the plan."""
        file = file_of(item)
        offset, size = item.span or (0, file.size)
        try:
            with open(file.path, "rb", buffering=0) as stream:
                data = os.pread(stream.fileno(), size, offset) if item.span else stream.readall()
        except OSError as error:
            raise unreadable_error(file.path, error) from error
        digest = hash_bytes(data)
        if len(data) != size or digest != (item.digest or digest):
            raise changed_error(file)
        self._verified[item.key] = digest
        return data

    @contextmanager
    def open(self, item: Input) -> Iterator[BinaryIO]:
        """Open an input that is too large for `read`. Its hash is that of this open file."""
        file = file_of(item)
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(open(file.path, "rb"))
                digest = item.digest or hashlib.file_digest(stream, "sha256").hexdigest()
                stream.seek(0)
            except OSError as error:
                raise unreadable_error(file.path, error) from error
            yield stream
        require_unchanged(file, digest)
        self._verified[item.key] = digest

    def digest(self, item: Input) -> str:
        """The hash of an input's content. After `read`, the file is not read again."""
        if item.file is None or item.problem:
            return item.digest
        if item.key not in self._verified:
            try:
                self._verified[item.key] = item.digest or hash_file(item.file.path)
            except OSError as error:
                raise unreadable_error(item.file.path, error) from error
            require_unchanged(item.file, item.digest)
        return self._verified[item.key]


def file_of(item: Input) -> SourceFile:
    if item.file is None:
        raise TypeError(f"The input '{item.key}' has no file to read.")
    return item.file
