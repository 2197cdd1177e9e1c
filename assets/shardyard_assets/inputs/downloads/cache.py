"""A store's download cache. Files are stored by content hash, so datasets and URLs share them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool

from shardyard_assets.inputs.downloads.transfer import Transfer
from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.remote_file import (
    DeniedError,
    RemoteFile,
    UnreachableError,
    retry_source,
)
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.progress import Advance, Progress
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_file
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases.documents import DamagedError, Document
from shardyard_store.releases.tar_location import download_name

_THREADS = 8


class _DownloadRecord(Document):
    """The stamp and hash of a URL's file at its last download."""

    stamp: str
    sha256: str
    doubted: bool = False
    """Whether the last fetch found a change or could not check. Offline builds refuse the file."""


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
        """The error of each file that failed, by `RemoteFile.identity`."""
        self.new_sizes: list[int] = []
        self.used: dict[str, str] = {}
        """The stated checksum of each file that was looked up, by `RemoteFile.identity`."""

    def probe(self, files: Sequence[RemoteFile]) -> None:
        """Ask the servers whether the files have changed. Files with a checksum are skipped."""

        def probe_one(file: RemoteFile, advance: Advance) -> None:
            if file.transport and self._may_probe:
                self._probed[file.identity] = retry_source(file.transport.probe, self._stop)
            advance(1)

        unprobed = [f for f in files if not f.checksum and f.identity not in self._probed]
        self._run_in_threads(unprobed, probe_one, "asking the server", len(unprobed), "files")

    def digest(self, file: RemoteFile) -> str:
        """The SHA-256 of the remote file, or "" if it must be downloaded to find out."""
        self.used[file.identity] = file.checksum
        if file.checksum.startswith("sha256:"):
            return file.checksum.partition(":")[2]
        record = self._record(file)
        if record is None or file.identity in self.failures:
            return ""
        if file.identity in self._probed:
            return record.sha256 if self._probed[file.identity][0] == record.stamp else ""
        return "" if record.doubted else record.sha256

    def local(self, digest: str) -> SourceFile | None:
        with suppress(OSError):
            return SourceFile.at(self._folder.path(download_name(digest))) if digest else None
        return None

    def rehash(self, digests: Iterable[str]) -> None:
        """Rehash files. The hash cache trusts size and times, which damage may not change."""
        for file in filter(None, map(self.local, digests)):
            with self._folder.translate_errors("read"):
                self._cache.learn(file, hash_file(file.path))

    def fetch(self, files: Sequence[RemoteFile]) -> None:
        """Download the files that are missing or damaged. A failure does not stop the others."""
        self.probe(files)
        digests = {file.identity: self.digest(file) for file in files}
        # Mark outdated copies first, so that a failed download cannot mix old and new files.
        for file in files:
            if file.transport and (record := self._record(file)):
                doubted = not digests[file.identity]
                if doubted != record.doubted:
                    self._write_record(file, record.model_copy(update={"doubted": doubted}))
        copies = {name: self.local(digest) for name, digest in digests.items()}
        self._cache.hash_all(filter(None, copies.values()))
        wanted = [
            replace(file, size=self._probed.get(file.identity, ("", file.size))[1])
            for file in files
            if not (local := copies[file.identity])
            or self._cache.known(local) != digests[file.identity]
        ]
        sizes = [file.size for file in wanted]
        total = None if None in sizes else sum(filter(None, sizes))
        self._run_in_threads(wanted, self._download, "downloading", total, "bytes")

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
        with self._folder.translate_errors("write to"):
            transfer = Transfer(file, file.transport, self._folder, self._stop)
            draft, sha256 = transfer.run(advance)
            known = self.local(sha256)
            if known and self._cache.known(known) == sha256:
                draft.unlink()  # keep the existing copy, which a worker may be reading
            else:
                self._folder.adopt(draft, download_name(sha256))
            local = SourceFile.at(self._folder.path(download_name(sha256)))
        self._cache.learn(local, sha256)
        self.new_sizes.append(local.size)
        stamp, _ = self._probed.get(file.identity, ("", None))
        probed, received = (each.rpartition(" ")[0] for each in (stamp, transfer.received_stamp))
        if probed and received and probed != received:
            # An HTTP cache sent an old version. Record its stamp, so the next build fetches again.
            stamp = transfer.received_stamp
            self._probed[file.identity] = stamp, local.size
        self._write_record(file, _DownloadRecord(stamp=stamp, sha256=sha256))

    def _record(self, file: RemoteFile) -> _DownloadRecord | None:
        return _read_record(self._folder, file.identity)

    def _write_record(self, file: RemoteFile, record: _DownloadRecord) -> None:
        self._folder.write(_record_name(file.identity), record.to_bytes())

    def _run_in_threads(
        self,
        files: Sequence[RemoteFile],
        work: Callable[[RemoteFile, Advance], None],
        title: str,
        total: int | None,
        unit: str,
    ) -> None:
        pending = {file.identity: file for file in files if file.identity not in self.failures}
        if not pending:
            return
        consecutive_errors: list[str] = []

        def guarded(file: RemoteFile, advance: Advance) -> None:
            # Give up early, or a server that is down or wants a token gets thousands of requests.
            if len(failed := consecutive_errors.copy()) >= _THREADS:
                first = failed[0]
                self.failures[file.identity] = SourceError(
                    f"It was not tried, as others failed: {first}"
                )
                return
            try:
                work(file, advance)
                consecutive_errors.clear()
            except SourceError as error:
                self.failures[file.identity] = error
                if isinstance(error, DeniedError | UnreachableError):
                    consecutive_errors.append(str(error))

        # ThreadPool uses daemon threads, so Ctrl-C need not wait for a server that has stalled.
        try:
            with ThreadPool(_THREADS) as pool, self._progress.stage(title, total, unit) as advance:
                list(pool.imap_unordered(lambda file: guarded(file, advance), pending.values()))
        except BaseException:
            self._stop.set()
            raise


def _record_name(identity: str) -> str:
    return f"downloads/notes/{identity[:2]}/{identity}.json"


def last_digest(folder: LocalFolder, identity: str, checksum: str) -> str:
    """The SHA-256 of a URL's file at its last download, or "" if it was never downloaded."""
    if checksum.startswith("sha256:"):
        return checksum.partition(":")[2]
    return record.sha256 if (record := _read_record(folder, identity)) else ""


def _read_record(folder: LocalFolder, identity: str) -> _DownloadRecord | None:
    with suppress(DamagedError):
        return _DownloadRecord.read(folder, _record_name(identity))
    return None
