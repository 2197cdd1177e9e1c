"""A cache of source files' hashes and parsed content, so that unchanged files are not read again.

It only saves time: if it is lost, the files are read again.
"""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.progress import Progress
from shardyard_store.errors import ChecksumError, StoreError
from shardyard_store.hashing import hash_bytes, hash_file, hash_json
from shardyard_store.io.arrow import map_table, table_to_bytes
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.releases.store import StoredDataset

_SCHEMA = pa.schema(
    {
        "path": pa.large_binary(),
        "size": pa.int64(),
        "modified": pa.int64(),
        "changed": pa.int64(),
        "digest": pa.large_string(),
    }
)
_THREADS = 8


class SourceCache:
    def __init__(self, stored: StoredDataset, progress: Progress) -> None:
        self._folder = stored.work
        self._prefix = f"{stored.prefix}/sources"
        self._progress = progress
        self._digests = self._load()
        self._new_digests: dict[SourceFile, str] = {}
        self._parsed: dict[str, bytes] = {}
        self._used: set[SourceFile] = set()

    def known(self, file: SourceFile) -> str:
        """The file's cached hash, or '' if it has none."""
        self._used.add(file)
        return self._digests.get(file, "")

    def learn(self, file: SourceFile, digest: str) -> None:
        if self._digests.get(file) != digest:
            self._digests[file] = self._new_digests[file] = digest

    def digest(self, file: SourceFile) -> str:
        self.hash_all([file])
        return self.known(file)

    def hash_all(self, files: Iterable[SourceFile]) -> None:
        """Hash and cache those of `files` that have no cached hash."""
        unknown = [file for file in dict.fromkeys(files) if not self.known(file)]
        if not unknown:
            return
        wait_until_settled(unknown)
        step = min(256, -(-len(unknown) // _THREADS))
        runs = [unknown[start : start + step] for start in range(0, len(unknown), step)]
        pool = ThreadPoolExecutor(_THREADS)
        try:
            with self._progress.stage("hashing", len(unknown), "files") as advance:
                for run, digests in zip(runs, pool.map(_hash_files, runs), strict=True):
                    for file, digest in zip(run, digests, strict=True):
                        self.learn(file, digest)
                    advance(len(run))
        finally:
            pool.shutdown(cancel_futures=True)

    def parsed(self, file: SourceFile, parse: Callable[[], Any], *variant: object) -> Any:
        """The result of `parse`, as JSON values, cached by the content of `file`.

        `variant` is the rest of the cache key: the parser's name, its revision and its arguments.
        """
        name = f"{self._prefix}/parsed/{hash_json([self.digest(file), variant])}.json"
        data = self._parsed.get(name) or self._folder.read(name) or b""
        checksum, _, body = data.partition(b"\n")
        if checksum != b'"%s"' % hash_bytes(body).encode():
            body = json.dumps(parse()).encode()
            require_unchanged(file, self.digest(file))
            self._parsed[name] = b'"%s"\n%s' % (hash_bytes(body).encode(), body)
        return json.loads(body)

    def save(self) -> None:
        """Write the new entries, and drop the hashes of files that are no longer in the source."""
        while self._parsed:
            self._folder.write(*self._parsed.popitem())
        if not self._new_digests:
            return
        # Another build may have saved hashes in the meantime.
        merged = self._load() | self._new_digests
        rows = [
            (file.path.encode(errors="surrogateescape"), *file[1:], digest)
            for file, digest in merged.items()
            if file in self._used
        ]
        columns = [list(column) for column in zip(*rows, strict=True)] or [[]] * len(_SCHEMA)
        table = pa.table(columns, schema=_SCHEMA)
        self._folder.write(f"{self._prefix}/hashes.arrow", table_to_bytes(table))
        self._new_digests.clear()

    def _load(self) -> dict[SourceFile, str]:
        with suppress(StoreError, pa.ArrowException, KeyError):
            table = map_table(self._folder.path(f"{self._prefix}/hashes.arrow"))
            table.validate(full=True)
            columns = (table[name].to_pylist() for name in _SCHEMA.names)
            return {
                SourceFile(path.decode(errors="surrogateescape"), size, modified, changed): digest
                for path, size, modified, changed, digest in zip(*columns, strict=True)
            }
        return {}


def wait_until_settled(files: Sequence[SourceFile]) -> None:
    """Wait until the file system's clock has advanced past the last change to any of `files`.

    A second write within the same clock tick leaves the file's times unchanged, so a hash taken
    during that tick could stay cached for content that has been replaced.
    """
    newest = max((file.changed for file in files), default=0)
    tick = 0.02 if newest % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def require_unchanged(file: SourceFile, digest: str = "") -> None:
    """Raise if a file may have changed since it was listed.

    A new change time alone comes from a rewrite that kept size and time, but also from `chmod` or
    a new link. `digest`, the hash from before the file was read, tells them apart.
    """
    with suppress(OSError):
        now = SourceFile.at(file.path)
        if now == file or (digest and now[:3] == file[:3] and hash_file(file.path) == digest):
            return
    raise changed_error(file)


def changed_error(file: SourceFile) -> ChecksumError:
    return ChecksumError(f"{file.path} changed while it was being read. Run the build again.")


def _hash_files(files: list[SourceFile]) -> list[str]:
    digests = []
    for file in files:
        try:
            digests.append(hash_file(file.path))
        except OSError as error:
            raise unreadable_error(file.path, error) from error
    return digests
