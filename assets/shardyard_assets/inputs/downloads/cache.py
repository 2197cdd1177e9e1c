"""A store's downloads. Each is kept once, by content, whichever datasets and URLs name it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool

from shardyard_assets.inputs.downloads.retries import with_retries
from shardyard_assets.inputs.downloads.transfer import Transfer
from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.remote_file import DeniedError, PassingError, RemoteFile
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.progress import Advance, Progress
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_file
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases.documents import DamagedError, Document
from shardyard_store.releases.tar_location import download_name

_THREADS = 8


class _Note(Document):
    """What a URL held when it was last downloaded."""

    stamp: str
    sha256: str
    doubted: bool = False
    """Whether the last fetch found it changed or could not ask. Offline it is then not used."""


class Downloads:
    def __init__(
        self, folder: LocalFolder, cache: SourceCache, progress: Progress, *, may_probe: bool
    ) -> None:
        self._may_probe = may_probe
        self._folder = folder
        self._cache = cache
        self._progress = progress
        self._probed: dict[str, tuple[str, int | None]] = {}
        self._stop = threading.Event()
        self.failures: dict[str, SourceError] = {}
        """By identity."""
        self.new_sizes: list[int] = []
        self.used: dict[str, str] = {}
        """The files that were asked about: by identity, the checksum that the source states."""

    def probe(self, files: Sequence[RemoteFile]) -> None:
        """Ask the servers whether the files have changed. One with a checksum cannot have."""

        def ask(file: RemoteFile, advance: Advance) -> None:
            if file.transport and self._may_probe:
                self._probed[file.identity] = with_retries(file.transport.probe, self._stop)
            advance(1)

        asked = [f for f in files if not f.checksum and f.identity not in self._probed]
        self._each(asked, ask, "asking the server", len(asked), "files")

    def digest(self, file: RemoteFile) -> str:
        """The SHA-256 of what the URL holds, or nothing if only a download would tell."""
        self.used[file.identity] = file.checksum
        if file.checksum.startswith("sha256:"):
            return file.checksum.partition(":")[2]
        note = self._note(file)
        if note is None or file.identity in self.failures:
            return ""
        if file.identity in self._probed:
            return note.sha256 if self._probed[file.identity][0] == note.stamp else ""
        return "" if note.doubted else note.sha256

    def local(self, digest: str) -> SourceFile | None:
        with suppress(OSError):
            return SourceFile.at(self._folder.path(download_name(digest))) if digest else None
        return None

    def read_again(self, digests: Iterable[str]) -> None:
        """Damage need not change a file's size or times, by which its hash is remembered."""
        for file in filter(None, map(self.local, digests)):
            with self._folder.explained("read"):
                self._cache.learn(file, hash_file(file.path))

    def fetch(self, files: Sequence[RemoteFile]) -> None:
        """Download those that are not here whole. One failure stops no other download."""
        self.probe(files)
        digests = {file.identity: self.digest(file) for file in files}
        # Before any download: one that fails must not leave an old file among new ones.
        for file in files:
            if file.transport and (note := self._note(file)):
                doubted = not digests[file.identity]
                if doubted != note.doubted:
                    self._write_note(file, note.model_copy(update={"doubted": doubted}))
        here = {name: self.local(digest) for name, digest in digests.items()}
        self._cache.hash_all(filter(None, here.values()))
        wanted = [
            replace(file, size=self._probed.get(file.identity, ("", file.size))[1])
            for file in files
            if not (local := here[file.identity])
            or self._cache.known(local) != digests[file.identity]
        ]
        sizes = [file.size for file in wanted]
        total = None if None in sizes else sum(filter(None, sizes))
        self._each(wanted, self._download, "downloading", total, "bytes")

    def fetched(self, file: RemoteFile) -> tuple[str, SourceFile]:
        """A file's hash and its local copy, after `fetch`."""
        self.raise_if_failed(file)
        digest = self.digest(file)
        if (local := self.local(digest)) is None:
            raise SourceError(f"{file.shown} changed during the build. Run the build again.")
        return digest, local

    def raise_if_failed(self, file: RemoteFile) -> None:
        if file.identity in self.failures:
            raise self.failures[file.identity]

    def _download(self, file: RemoteFile, advance: Advance) -> None:
        if file.transport is None:
            raise SourceError(
                f"{file.shown} is not downloaded. Run `shardyard fetch` where there is a network."
            )
        with self._folder.explained("write to"):
            partial = self._folder.path("downloads/partial")
            transfer = Transfer(file, file.transport, partial, self._stop)
            draft, sha256 = transfer.run(advance)
            known = self.local(sha256)
            if known and self._cache.known(known) == sha256:
                draft.unlink()  # a worker may be reading the one that is there
            else:
                self._folder.adopt(draft, download_name(sha256))
            local = SourceFile.at(self._folder.path(download_name(sha256)))
        self._cache.learn(local, sha256)
        self.new_sizes.append(local.size)
        stamp, _ = self._probed.get(file.identity, ("", None))
        asked, came = (each.rpartition(" ")[0] for each in (stamp, transfer.seen))
        if (
            asked and came and asked != came
        ):  # a cache on the way lags, so the next build asks again
            stamp = transfer.seen
            self._probed[file.identity] = stamp, local.size
        self._write_note(file, _Note(stamp=stamp, sha256=sha256))

    def _note(self, file: RemoteFile) -> _Note | None:
        return _read_note(self._folder, file.identity)

    def _write_note(self, file: RemoteFile, note: _Note) -> None:
        self._folder.write(note_name(file.identity), note.to_bytes())

    def _each(
        self,
        files: Sequence[RemoteFile],
        work: Callable[[RemoteFile, Advance], None],
        title: str,
        total: int | None,
        unit: str,
    ) -> None:
        waiting = {file.identity: file for file in files if file.identity not in self.failures}
        if not waiting:
            return
        in_a_row: list[str] = []

        def guarded(file: RemoteFile, advance: Advance) -> None:
            # A server that is down or wants a token would otherwise be asked thousands of times.
            if len(failed := in_a_row.copy()) >= _THREADS:
                first = failed[0]
                self.failures[file.identity] = SourceError(
                    f"It was not tried, as others failed: {first}"
                )
                return
            try:
                work(file, advance)
                in_a_row.clear()
            except SourceError as error:
                self.failures[file.identity] = error
                if isinstance(error, DeniedError | PassingError):
                    in_a_row.append(str(error))

        # Its threads are daemons, so Ctrl-C need not wait for a server that has stalled.
        try:
            with ThreadPool(_THREADS) as pool, self._progress.stage(title, total, unit) as advance:
                list(pool.imap_unordered(lambda file: guarded(file, advance), waiting.values()))
        except BaseException:
            self._stop.set()
            raise


def note_name(identity: str) -> str:
    return f"downloads/notes/{identity[:2]}/{identity}.json"


def last_digest(folder: LocalFolder, identity: str, checksum: str) -> str:
    """The SHA-256 of what a URL held when it was last downloaded, if it ever was."""
    if checksum.startswith("sha256:"):
        return checksum.partition(":")[2]
    return note.sha256 if (note := _read_note(folder, identity)) else ""


def _read_note(folder: LocalFolder, identity: str) -> _Note | None:
    with suppress(DamagedError):
        return _Note.read(folder, note_name(identity))
    return None
