"""The pointers of a dataset, `latest` and tags, which move atomically without a lock.

Each move creates the next entry of a numbered log, holding all pointers. Creating a file that must
not exist yet is the only compare-and-swap that NFS, Lustre and object stores all offer. Readers
start from a copy of a recent entry and step forward, so they never list a folder. No entry is ever
removed: a slow writer could otherwise create it again, and believe that it had won.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.io.folder import Folder
from shardyard_store.releases.documents import DamagedError, Document

Action = Literal["publish", "tag", "rollback"]


class Pointers(Document):
    """One entry of the log: all pointers after a move."""

    sequence: int = 0
    latest: str | None = None
    tags: dict[str, str] = {}
    rolled_back: list[str] = []
    """The versions that were rolled back. No build moves `latest` to one of them."""
    leaving: str | None = None
    """The version just rolled back, until that is reported. It stops a retry from going further."""
    action: Action = "publish"
    moved: str = ""
    checksum: str = ""

    @property
    def versions(self) -> set[str]:
        return {*self.tags.values(), *filter(None, [self.latest])}

    def content_checksum(self) -> str:
        return hash_json(self.model_dump(exclude={"checksum"}, exclude_defaults=True))[:16]

    def inconsistency(self) -> str:
        return "" if self.checksum == self.content_checksum() else "its checksum does not match"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class PointerLog:
    def __init__(self, folder: Folder, prefix: str) -> None:
        self._folder = folder
        self.prefix = prefix
        self._recent = f"{prefix}/recent.json"

    def read(self) -> Pointers:
        try:
            current = Pointers.read(self._folder, self._recent) or Pointers()
        except DamagedError as error:
            raise DamagedError(
                error.args[0], error.args[1], "Delete it: it is only a copy."
            ) from error
        while following := self._read_entry(current.sequence + 1):
            current = following
        return current

    def history(self, newest: Pointers) -> Iterator[Pointers]:
        """Yield `newest`, then the earlier entries from new to old. They are read lazily."""
        if newest.sequence:
            yield newest
        end, step = newest.sequence - 1, 8
        while end > 0:
            numbers = range(end, max(0, end - step), -1)
            entries = self._folder.map(self._read_entry, numbers)
            for number, entry in zip(numbers, entries, strict=True):
                if entry is None:
                    raise DamagedError(self._folder.where(self.entry(number)), "it is gone")
                yield entry
            end, step = end - step, min(2 * step, 256)

    def versions(self) -> set[str]:
        """Return every version that `latest` or a tag has ever pointed at."""
        return {version for entry in self.history(self.read()) for version in entry.versions}

    def change(
        self, action: Action, decide: Callable[[Pointers], dict[str, Any] | None]
    ) -> Pointers:
        """Append an entry with the fields that `decide` returns, if it returns any.

        If another process appends first, `decide` is called again with the new pointers.
        """
        while fields := decide(current := self.read()):
            stamp = {"sequence": current.sequence + 1, "action": action, "moved": now()}
            moved = current.model_copy(update=fields | stamp)
            moved = moved.model_copy(update={"checksum": moved.content_checksum()})
            if self._folder.create(self.entry(moved.sequence), moved.to_bytes()):
                with suppress(StoreError):  # the move succeeded, and readers do not need the copy
                    self._folder.write(self._recent, moved.to_bytes())
                return moved
        return current

    def move_latest(self, version: str, *, expected: str | None) -> bool:
        """Point `latest` at `version`, unless it was rolled back or `latest` is not `expected`."""

        def decide(current: Pointers) -> dict[str, Any] | None:
            free = current.latest == expected != version and version not in current.rolled_back
            return {"latest": version, "leaving": None} if free else None

        return self.change("publish", decide).latest == version

    def entry(self, sequence: int) -> str:
        """Return the file name of the entry with this number."""
        return f"{self.prefix}/{sequence:08d}.json"

    def _read_entry(self, sequence: int) -> Pointers | None:
        return Pointers.read(self._folder, self.entry(sequence), sequence=sequence)
