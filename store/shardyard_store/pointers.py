"""`latest` and tags, moved atomically without a lock.

Each move creates the next file of a numbered series, holding all pointers. Creating a file that
must not exist yet is the one compare-and-swap that NFS, Lustre and object stores all offer. Readers
start from a copy of a recent entry and step forward, so they never list a folder.
"""

from datetime import UTC, datetime

from shardyard_store.documents import DamagedError, Document
from shardyard_store.folders import Folder


class Pointers(Document):
    sequence: int = 0
    latest: str | None = None
    tags: dict[str, str] = {}
    moved: str = ""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class PointerLog:
    def __init__(self, folder: Folder, prefix: str) -> None:
        self._folder = folder
        self._prefix = prefix
        self._recent = f"{prefix}/recent.json"

    def read(self) -> Pointers:
        current = self._read(self._recent) or Pointers()
        while following := self._read(name := self._entry(current.sequence + 1)):
            if following.sequence != current.sequence + 1:
                raise DamagedError(self._folder.where(name), "its number is not that of its name")
            current = following
        return current

    def move_latest(self, version: str, *, expected: str | None) -> bool:
        """Point `latest` at `version`, unless it has left `expected` for some other version."""
        while (current := self.read()).latest != version:
            if current.latest != expected:
                return False
            moved = current.model_copy(
                update={"sequence": current.sequence + 1, "latest": version, "moved": now()}
            )
            if self._folder.create(self._entry(moved.sequence), moved.to_bytes()):
                self._folder.write(self._recent, moved.to_bytes())
        return True

    def _entry(self, sequence: int) -> str:
        return f"{self._prefix}/{sequence:08d}.json"

    def _read(self, name: str) -> Pointers | None:
        data = self._folder.read(name)
        return None if data is None else Pointers.from_bytes(data, self._folder.where(name))
