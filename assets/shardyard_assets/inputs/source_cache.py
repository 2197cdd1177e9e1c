"""A cache of source files' hashes and parsed content, so that unchanged files are not read again.

It only saves time: if it is lost, the files are read again.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

from shardyard_assets.inputs.file_hashes import FileHashes
from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.progress import Progress
from shardyard_assets.spilling.containers import SpillList, batches
from shardyard_store.errors import ChecksumError
from shardyard_store.hashing import hash_file, hash_json
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.releases.store import StoredDataset

_THREADS = 8
_FILES_AT_ONCE = 4096
_ROWS_PER_LINE = 256


class SourceCache:
    def __init__(self, stored: StoredDataset, progress: Progress) -> None:
        self._folder = stored.work
        self._prefix = f"{stored.prefix}/sources"
        self._progress = progress
        self._hashes = FileHashes(self._folder, f"{self._prefix}/hashes.arrow")
        self._unsaved: dict[str, tuple[bytes, Sequence[bytes]]] = {}
        """The checksum and the lines of each new entry."""
        self._lines: SpillList[bytes] = SpillList(large_rows=True)

    def known(self, file: SourceFile) -> str:
        """The file's cached hash, or '' if it has none."""
        return self.all_known([file])[0]

    def all_known(self, files: Sequence[SourceFile]) -> list[str]:
        return self._hashes.look_up(files)

    def learn(self, file: SourceFile, digest: str) -> None:
        self.learn_all([(file, digest)])

    def learn_all(self, hashed: Iterable[tuple[SourceFile, str]]) -> None:
        self._hashes.add(hashed)

    def digest(self, file: SourceFile) -> str:
        self.hash_all([file])
        return self.known(file)

    def hash_all(self, files: Iterable[SourceFile]) -> None:
        """Hash and cache those of `files` that have no cached hash."""
        unknown = SpillList(
            file
            for batch in map(list, map(dict.fromkeys, batches(files, _FILES_AT_ONCE)))
            for file, digest in zip(batch, self.all_known(batch), strict=True)
            if not digest
        )
        if not unknown:
            return
        wait_until_settled(unknown)
        step = min(256, -(-len(unknown) // _THREADS))
        pool = ThreadPoolExecutor(_THREADS)
        try:
            with self._progress.stage("hashing", len(unknown), "files") as advance:
                for runs in batches(batches(unknown, step), 4 * _THREADS):
                    for run, digests in zip(runs, pool.map(_hash_files, runs), strict=True):
                        self.learn_all(zip(run, digests, strict=True))
                        advance(len(run))
        finally:
            pool.shutdown(cancel_futures=True)

    def parsed(self, file: SourceFile, parse: Callable[[], Any], *variant: object) -> Any:
        """The result of `parse`, as JSON values, cached by the content of `file`.

        `variant` is the rest of the cache key: the parser's name, its revision and its arguments.
        """
        [value] = self._entry(file, lambda: [parse()], variant)
        return value

    def parsed_rows(
        self, file: SourceFile, parse: Callable[[], Iterable[Any]], *variant: object
    ) -> Sequence[Any]:
        """Like `parsed`, for a parser that yields any number of rows."""
        lines = self._entry(file, lambda: batches(parse(), _ROWS_PER_LINE), ("rows", *variant))
        return SpillList(chain.from_iterable(lines))

    def save(self) -> None:
        """Write the new entries, and drop the hashes of files that are no longer in the source."""
        while self._unsaved:
            name, (checksum, lines) = self._unsaved.popitem()
            with self._folder.scratch() as scratch:
                with open(scratch / "entry", "wb") as draft:
                    draft.writelines(chain([checksum], lines))
                self._folder.adopt(scratch / "entry", name)
        self._hashes.save()

    def _entry(
        self, file: SourceFile, parse: Callable[[], Iterable[Any]], variant: object
    ) -> Iterator[Any]:
        """Yield an entry's values. Its file has a checksum, and then a line for each value."""
        name = f"{self._prefix}/parsed/{hash_json([self.digest(file), variant])}.json"
        with (
            self._folder.translate_errors("read"),
            suppress(FileNotFoundError),
            open(self._folder.path(name), "rb") as saved,
        ):
            checksum, start = saved.readline(), saved.tell()
            if checksum == _first_line(hashlib.file_digest(saved, "sha256")):
                saved.seek(start)
                yield from map(json.loads, saved)
                return
        if name not in self._unsaved:
            # A parser may use the cache itself, so its lines are collected apart.
            lines = SpillList((json.dumps(x).encode() + b"\n" for x in parse()), large_rows=True)
            require_unchanged(file, self.digest(file))
            body = hashlib.sha256()
            for line in lines:
                body.update(line)
            self._unsaved[name] = _first_line(body), self._lines.add(lines)
        yield from map(json.loads, self._unsaved[name][1])


def _first_line(body: "hashlib._Hash") -> bytes:
    return b'"%s"\n' % body.hexdigest().encode()


def wait_until_settled(files: Iterable[SourceFile]) -> None:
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
