"""Sources that must be unpacked before they can be listed. The store keeps the result."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from shardyard_assets.spilling.containers import spill_sorted
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_json
from shardyard_store.io.processes import has_ended, this_process
from shardyard_store.releases.store import StoredDataset


class PendingError(SourceError):
    """The source cannot be listed until a build has done work that `plan` and the sensor skip."""


class Unpacked:
    """The unpacked folders of a dataset. One is complete once a marker file names it."""

    def __init__(self, stored: StoredDataset, *, may_unpack: bool) -> None:
        self._folder = stored.work
        self._prefix = f"{stored.prefix}/unpacked"
        self._may_unpack = may_unpack
        self.used: set[str] = set()
        """The names of the markers that were requested, which `gc` must keep."""

    def folder(
        self, identity: object, fill: Callable[[Path], object], *, why: str, again: bool = False
    ) -> Path:
        """The folder that `fill` has filled for `identity`, a JSON value that identifies its input.

        `why` is the message that a plan shows if the folder does not exist yet. `again` is for a
        source whose changes show only by running it: every build then fills a new folder, and keeps
        the old one if `fill` returns the same JSON value as before.
        """
        marker = self._marker(identity)
        self.used.add(marker)
        name, content = self._read(marker)
        if name and not (again and self._may_unpack):
            return self._path(name)
        if not self._may_unpack:
            raise PendingError(why)
        self._remove_abandoned()
        new_name = f"{this_process()}.{uuid.uuid4().hex[:12]}"
        try:
            with self._folder.translate_errors("write to"):
                self._path(new_name).mkdir(parents=True)
                result = hash_json(fill(self._path(new_name)))
            name, content = self._read(marker)  # another build may have finished meanwhile
            if not name or result != content:
                os.sync()  # syncing each small file separately would take minutes
                self._folder.write(f"{self._prefix}/{new_name}.done", b"")
                self._folder.write(
                    marker,
                    json.dumps([new_name, result, _inventory(self._path(new_name))]).encode(),
                )
                name = new_name
        finally:
            if name != new_name:
                shutil.rmtree(self._path(new_name), ignore_errors=True)
        return self._path(name)

    def existing(self, identity: object) -> Path | None:
        """The folder that was filled for `identity`, if there is one."""
        if not (name := self._read(marker := self._marker(identity))[0]):
            return None
        self.used.add(marker)
        return self._path(name)

    def named_by(self, marker: str) -> str:
        """The name of the folder that a marker refers to, whether or not it still exists."""
        with suppress(ValueError, TypeError, LookupError):
            return str(json.loads(self._folder.read(marker) or b"")[0])
        return ""

    def _marker(self, identity: object) -> str:
        return f"{self._prefix}/{hash_json(identity)[:32]}.json"

    def _path(self, name: str) -> Path:
        return self._folder.path(f"{self._prefix}/{name}")

    def _read(self, marker: str) -> tuple[str, str]:
        try:
            name, content, inventory = json.loads(self._folder.read(marker) or b"")
        except (ValueError, TypeError):
            return "", ""
        return (name, content) if _inventory(self._path(name)) == inventory else ("", "")

    def _remove_abandoned(self) -> None:
        """Remove the incomplete folders left by builds that were killed."""
        for name in self._folder.names(self._prefix):
            done = f"{self._prefix}/{name}.done"
            if has_ended(name.rpartition(".")[0]) and self._folder.size(done) is None:
                shutil.rmtree(self._path(name), ignore_errors=True)


def _inventory(folder: Path) -> str:
    """A hash of the folder's file names and sizes, so that a purged file is unpacked again."""
    # It is `hash_json([folder.is_dir(), dict(sizes)])`, computed a file at a time.
    digest = hashlib.sha256(b"[%s,{" % json.dumps(folder.is_dir()).encode())
    for number, (name, size) in enumerate(spill_sorted(_sizes(str(folder)))):
        digest.update(f"{',' * bool(number)}{json.dumps(name)}:{size}".encode())
    digest.update(b"}]")
    return digest.hexdigest()


def _sizes(top: str) -> Iterator[tuple[str, int]]:
    """Yield each file's name and size. `os.walk` would hold all the names of a folder."""
    pending = [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    yield entry.path.removeprefix(top), entry.stat(follow_symlinks=False).st_size
