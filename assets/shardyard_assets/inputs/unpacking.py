"""Sources that must be unpacked before they can be listed. The store keeps the result."""

import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_json
from shardyard_store.io.processes import has_ended, this_process
from shardyard_store.releases.store import StoredDataset


class PendingError(SourceError):
    """The source can be listed only after work that `plan` and the sensor never do."""


class Unpacked:
    """Folders that count as there once a small note names them, which is written last."""

    def __init__(self, stored: StoredDataset, *, may_unpack: bool) -> None:
        self._folder = stored.work
        self._prefix = f"{stored.prefix}/unpacked"
        self._may_unpack = may_unpack
        self.used: set[str] = set()
        """The names of the notes that were asked for."""

    def folder(
        self, identity: object, fill: Callable[[Path], object], *, why: str, again: bool = False
    ) -> Path:
        """The folder that `fill` has filled for `identity`, a JSON value that covers its input.

        `why` says what a build must do first, for a plan to show. `again` is for a source whose
        changes only running it reveals: every build then fills a new folder, and keeps the old one
        if `fill` returns the same JSON value as it did then.
        """
        note = f"{self._prefix}/{hash_json(identity)[:32]}.json"
        self.used.add(note)
        name, content = self._read(note)
        if name and not (again and self._may_unpack):
            return self._path(name)
        if not self._may_unpack:
            raise PendingError(why)
        self._sweep()
        fresh = f"{this_process()}.{uuid.uuid4().hex[:12]}"
        try:
            with self._folder.explained("write to"):
                self._path(fresh).mkdir(parents=True)
                made = hash_json(fill(self._path(fresh)))
            name, content = self._read(note)  # another build may have finished meanwhile
            if not name or made != content:
                os.sync()  # one call, where a sync of each small file would take minutes
                self._folder.write(f"{self._prefix}/{fresh}.done", b"")
                self._folder.write(
                    note, json.dumps([fresh, made, _inventory(self._path(fresh))]).encode()
                )
                name = fresh
        finally:
            if name != fresh:
                shutil.rmtree(self._path(fresh), ignore_errors=True)
        return self._path(name)

    def named_by(self, note: str) -> str:
        """The name of the folder that a note stands for, whatever has become of it."""
        with suppress(ValueError, TypeError, LookupError):
            return str(json.loads(self._folder.read(note) or b"")[0])
        return ""

    def _path(self, name: str) -> Path:
        return self._folder.path(f"{self._prefix}/{name}")

    def _read(self, note: str) -> tuple[str, str]:
        try:
            name, content, inventory = json.loads(self._folder.read(note) or b"")
        except (ValueError, TypeError):
            return "", ""
        return (name, content) if _inventory(self._path(name)) == inventory else ("", "")

    def _sweep(self) -> None:
        """Remove what killed builds left half filled."""
        for name in self._folder.names(self._prefix):
            done = f"{self._prefix}/{name}.done"
            if has_ended(name.rpartition(".")[0]) and self._folder.size(done) is None:
                shutil.rmtree(self._path(name), ignore_errors=True)


def _inventory(folder: Path) -> str:
    """Names and sizes, so that a file which was purged is unpacked again, and not left out."""
    sizes = {
        f"{root.removeprefix(str(folder))}/{name}": os.lstat(f"{root}/{name}").st_size
        for root, _, names in os.walk(folder)
        for name in names
    }
    return hash_json([folder.is_dir(), sizes])
