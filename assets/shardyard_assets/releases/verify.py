"""Reading every byte of a release again, and marking what is damaged for the next build."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from shardyard_assets.printable import listed
from shardyard_assets.progress import Advance, Progress
from shardyard_assets.releases.contents import ReleaseFile, release_files
from shardyard_store.errors import MissingError, ShardyardError, StoreError
from shardyard_store.releases.arrays import is_intact
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release, gone_error

_THREADS = 8


@dataclass(frozen=True)
class Problem:
    file: str
    """Its path or URL."""
    cause: str
    kind: str
    """That of its `ReleaseFile`, or `rejects`."""
    shard: str | None = None
    certain: bool = True
    """False if the file could not be read, which says nothing of its content."""

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


@dataclass(frozen=True)
class VerifyReport:
    dataset: str
    version: str
    files: int
    bytes: int
    problems: tuple[Problem, ...] = ()
    cure: str = ""

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def heading(self) -> str:
        verb = "fail" if self.problems[1:] else "fails"
        return f"{self.dataset}@{self.version}: {len(self.problems):,} of its files {verb}."

    @property
    def message(self) -> str:
        """The first few problems, and the cure."""
        return f"{self.heading}{listed(list(map(str, self.problems)))}\n{self.cure}"


def verify_release(release: Release, progress: Progress) -> VerifyReport:
    """It removes and changes no data, and reports all the same if it may not write."""
    stored, version = release.dataset, release.manifest.version
    files = release_files(release)
    found = read_files(files, progress)
    problems = [*filter(None, found), *filter(None, [_rejects_problem(release)])]
    if problems and stored.folder.size(stored.manifest_file(version)) is None:
        raise gone_error(stored, version)
    faulty = [(file, problem) for file, problem in zip(files, found, strict=True) if problem]
    damaged = {file.mark for file, problem in faulty if problem.certain and file.kind != "source"}
    sound = {file.mark for file in files} - {file.mark for file, _ in faulty}
    refusal = ""
    try:
        stored.mark_damaged(damaged)
        stored.clear_damaged(sound & stored.damaged())
    except ShardyardError as error:
        refusal = str(error) if damaged else ""
    size = sum(file.expected.size for file in files if file.expected)
    cure = _cure(stored.name, problems, refusal)
    return VerifyReport(stored.name, version, len(files), size, tuple(problems), cure)


def read_files(files: Sequence[ReleaseFile], progress: Progress) -> list[Problem | None]:
    """What is wrong with each file, by its checksum."""
    total = sum(file.expected.size for file in files if file.expected)
    # Its threads are daemons, so Ctrl-C need not wait for the end of a large file.
    with ThreadPool(_THREADS) as pool, progress.stage("verifying", total, "bytes") as advance:
        return list(pool.imap(lambda file: _read(file, advance), files))


def _read(file: ReleaseFile, advance: Advance) -> Problem | None:
    try:
        cause = _fault(file, advance)
        for _ in range(1, file.folder.fetches):
            cause = cause and _fault(file, lambda _: None)
    except MissingError:
        cause = "it is missing"
    except (ShardyardError, OSError) as error:
        return Problem(file.where, str(error), file.kind, file.shard, certain=False)
    return Problem(file.where, cause, file.kind, file.shard) if cause else None


def _fault(file: ReleaseFile, advance: Advance) -> str:
    if file.expected is None:
        return "" if is_intact(file.folder, file.name) else "its values do not match their hash"
    digest, size = hashlib.sha256(), 0
    for chunk in file.folder.chunks(file.name):
        digest.update(chunk)
        size += len(chunk)
        advance(len(chunk))
    if size != file.expected.size:
        return f"it has {size:,} bytes, not {file.expected.size:,}"
    return "" if digest.hexdigest() == file.expected.sha256 else "its checksum does not match"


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


def _cure(name: str, problems: Sequence[Problem], refusal: str) -> str:
    cures = []
    certain = {problem.kind for problem in problems if problem.certain}
    if refusal:
        cures.append(
            f"The damage could not be marked for the next build. {refusal} "
            f"With write access, run `shardyard verify` again and then `shardyard build {name}`."
        )
    elif certain - {"source"}:
        cures.append(
            f"`shardyard build {name}` repairs the store's files, as far as the source still "
            "makes them. Restore any others from a backup."
        )
    if "source" in certain:
        cures.append(
            "This release reads its tars where they lie. Put them back as they were, or run "
            f"`shardyard build {name}` for a new release of what is there now."
        )
    if not all(problem.certain for problem in problems):
        cures.append("Run `shardyard verify` again once every file can be read.")
    return " ".join(cures)
