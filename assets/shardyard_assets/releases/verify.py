"""`verify`: reading every byte of a release, and marking damaged files for the next build."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from shardyard_assets.messages import listed
from shardyard_assets.progress import Advance, Progress
from shardyard_assets.releases.contents import ReleaseFile, datasets_of, release_files
from shardyard_store.errors import MissingError, ShardyardError, StoreError
from shardyard_store.errors.messages import as_lines
from shardyard_store.formats.tar.conformance import must_conform, webdataset_mismatch
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE
from shardyard_store.releases.arrays import is_intact
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release, gone_error
from shardyard_store.releases.views import base_release

T = TypeVar("T")

_THREADS = 8
_NOT_WEBDATASET = "webdataset"


@dataclass(frozen=True)
class Problem:
    file: str
    """The file's path or URL."""
    cause: str
    kind: str
    """The kind of its `ReleaseFile`; `rejects` for the list of rejects; or `webdataset` for a tar
    that matches its checksum, but in which that library finds other samples than the index."""
    shard: str | None = None
    certain: bool = True
    """False if the file could not be read, so that its content may well be intact."""

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


@dataclass(frozen=True)
class VerifyReport:
    dataset: str
    version: str
    files: int
    bytes: int
    problems: tuple[Problem, ...] = ()
    advice: str = ""
    """What the user should do about the problems."""

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def heading(self) -> str:
        verb = "fail" if self.problems[1:] else "fails"
        return f"{self.dataset}@{self.version}: {len(self.problems):,} of its files {verb}."

    @property
    def message(self) -> str:
        """The heading, the first few problems, and what to do about them."""
        return as_lines(listed(self.heading, list(map(str, self.problems))), self.advice)


def verify_release(release: Release, progress: Progress) -> VerifyReport:
    """Check every file of a release, and update the store's damage marks.

    No data is removed or changed. Without write access, the report is still returned.
    """
    stored, version = release.dataset, release.manifest.version
    if release.manifest.lists and release.manifest.content_version() != version:
        where = stored.folder.where(stored.manifest_file(version))
        raise DamagedError(where, "its lists of shards do not hash to its version")
    files = release_files(release)
    found = _check_files(files, _indexes_of_tars(base_release(release)), progress)
    problems = [*filter(None, found), *filter(None, [_rejects_problem(release)])]
    if problems and stored.folder.size(stored.manifest_file(version)) is None:
        raise gone_error(stored, version)
    # A tar that only `webdataset` objects to is not marked: a rebuild would give the same bytes.
    failed = [
        (file, problem)
        for file, problem in zip(files, found, strict=True)
        if problem and problem.kind != _NOT_WEBDATASET
    ]
    damaged = [file for file, problem in failed if problem.certain and file.kind != "source"]
    intact = {file.mark for file in files} - {file.mark for file, _ in failed}
    write_error = ""
    try:
        for each in datasets_of(release):
            each.mark_damaged({file.mark for file in damaged if file.dataset == each.name})
            each.clear_damaged(intact & each.damaged())
    except ShardyardError as error:
        write_error = str(error) if damaged else ""
    size = sum(file.expected.size for file in files if file.expected)
    # Damage in a view's base is repaired by building the base.
    names = dict.fromkeys(
        [*(f.dataset for f, _ in failed if f.dataset != stored.name), stored.name]
    )
    advice = _advice(" ".join(names), problems, write_error)
    return VerifyReport(stored.name, version, len(files), size, tuple(problems), advice)


def check_checksums(files: Sequence[ReleaseFile], progress: Progress) -> list[Problem | None]:
    """Compare each file with its checksum. Returns a problem, or None, for each file."""
    return _check_files(files, {}, progress)


def _indexes_of_tars(release: Release) -> dict[str, str]:
    """Map the name of each tar that `webdataset` must be able to read to the name of its index."""
    name = release.dataset.shard_file
    return {
        name(shard, TAR_FILE): name(shard, INDEX_FILE)
        for split in release.manifest.splits.values()
        for shard in split.shards
        if must_conform(shard.files, shard.details)
    }


def _check_files(
    files: Sequence[ReleaseFile], indexes: dict[str, str], progress: Progress
) -> list[Problem | None]:
    """Read each file once. A tar in `indexes` passes through `webdataset` while it is hashed."""
    by_name = {file.name: number for number, file in enumerate(files) if file.kind == "shard"}
    index_of = {by_name[tar]: by_name[index] for tar, index in indexes.items()}
    read_with_their_tars = set(index_of.values())
    found: list[Problem | None] = [None] * len(files)

    def check(number: int) -> None:
        file = files[number]
        if number not in index_of:
            found[number], _ = _read(file, advance, lambda chunks: None)
            return
        found[index_of[number]], index = _read(files[index_of[number]], advance, b"".join)
        problem, mismatch = _read(file, advance, partial(webdataset_mismatch, index=index or b""))
        if mismatch:
            problem = Problem(file.where, mismatch, _NOT_WEBDATASET, file.shard)
        found[number] = problem

    total = sum(file.expected.size for file in files if file.expected)
    # The pool's threads are daemons, so Ctrl-C need not wait for the end of a large file.
    with ThreadPool(_THREADS) as pool, progress.stage("verifying", total, "bytes") as advance:
        list(pool.imap(check, (n for n in range(len(files)) if n not in read_with_their_tars)))
    return found


def _read(
    file: ReleaseFile, advance: Advance, consume: Callable[[Iterator[bytes]], T]
) -> tuple[Problem | None, T | None]:
    """Check a file while `consume` reads it. Returns its problem, or else what `consume` returned.

    A remote file that does not match is fetched again, in case the network damaged it.
    """
    try:
        for attempt in range(file.folder.read_attempts):
            cause, result = _read_once(file, (lambda _: None) if attempt else advance, consume)
            if not cause:
                return None, result
    except MissingError:
        cause = "it is missing"
    except (ShardyardError, OSError) as error:
        return Problem(file.where, str(error), file.kind, file.shard, certain=False), None
    return Problem(file.where, cause, file.kind, file.shard), None


def _read_once(
    file: ReleaseFile, advance: Advance, consume: Callable[[Iterator[bytes]], T]
) -> tuple[str, T | None]:
    if file.expected is None:
        intact = is_intact(file.folder, file.name)
        return "" if intact else "its values do not match their hash", None
    digest, size = hashlib.sha256(), 0

    def hashed_chunks() -> Iterator[bytes]:
        nonlocal size
        for chunk in file.folder.chunks(file.name):
            digest.update(chunk)
            size += len(chunk)
            advance(len(chunk))
            yield chunk

    result = consume(chunks := hashed_chunks())
    deque(chunks, maxlen=0)  # hash whatever `consume` left unread
    if size != file.expected.size:
        return f"it has {size:,} bytes, not {file.expected.size:,}", None
    if digest.hexdigest() != file.expected.sha256:
        return "its checksum does not match", None
    return "", result


def _rejects_problem(release: Release) -> Problem | None:
    stored, manifest = release.dataset, release.manifest
    where = stored.folder.where(stored.rejects_file(manifest.version))
    try:
        rejects = stored.rejects(manifest.version)
    except DamagedError as error:
        return Problem(where, error.args[1], "rejects")
    except StoreError as error:
        return Problem(where, str(error), "rejects", certain=False)
    if rejects is None:
        return Problem(where, "it is missing", "rejects")
    if any(len(rejects.splits.get(name, ())) != s.rejected for name, s in manifest.splits.items()):
        return Problem(where, "it does not list as many samples as were rejected", "rejects")
    return None


def _advice(name: str, problems: Sequence[Problem], write_error: str) -> str:
    sentences = []
    kinds = {problem.kind for problem in problems if problem.certain}
    if write_error:
        sentences.append(
            f"The damage could not be marked for the next build. {write_error} "
            f"With write access, run `shardyard verify` again and then `shardyard build {name}`."
        )
    elif kinds - {"source", _NOT_WEBDATASET}:
        sentences.append(
            f"`shardyard build {name}` repairs the store's files, as far as the source still "
            "makes them. Restore any others from a backup."
        )
    if "source" in kinds:
        sentences.append(
            "This release reads its tars in place, from the source. Put them back as they were, "
            f"or run `shardyard build {name}` for a new release of what is there now."
        )
    if _NOT_WEBDATASET in kinds:
        sentences.append(
            "A tar that `webdataset` misreads is not damaged: its recipe wrote it that way. "
            f"Fix the recipe, then run `shardyard build {name}`."
        )
    if not all(problem.certain for problem in problems):
        sentences.append("Run `shardyard verify` again once every file can be read.")
    return " ".join(sentences)
