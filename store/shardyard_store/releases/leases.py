"""Leases, which keep `gc` and a store's writers apart without a lock.

Each side first puts a file into `leases/`, and only then looks for the other side's files. So at
least one of them sees the other. `gc` then skips that part of the store, and a writer waits until
`gc` is done with it. A lease's age is measured against our own lease file, so only the store's
clock matters.
"""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Self

from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.io.folder import Folder
from shardyard_store.io.local import LocalFolder
from shardyard_store.io.processes import has_ended, this_process

DOWNLOADS = "_downloads"
"""The scope of the downloads, which all datasets share. Every other scope is a dataset's name."""

Kind = Literal["use", "gc"]

LIFETIMES: dict[str, float] = {"use": 600, "gc": 120}
"""Seconds from the last renewal to expiry. Builds wait for `gc`, so its lease is short."""

_QUIET_WAIT = 2.0
_MAX_WAIT = 3600.0
_FOLDER = "leases"
_NAME = re.compile(rf"{_FOLDER}/(use|gc)\.([\w-]+)\.([^./]+\.\d+)\.([0-9a-f]{{8}})[0-9a-f]+")


@dataclass(frozen=True)
class Holder:
    """A lease file that was found in a store, and the process that wrote it."""

    name: str
    kind: str
    scope: str
    process: str
    machine: str
    modified: float

    def is_live(self, now: float) -> bool:
        ended = self.machine == this_machine() and has_ended(self.process)
        return now - self.modified < LIFETIMES[self.kind] and not ended


@cache
def this_machine() -> str:
    """Identify this machine by its boot id: machines made from one image may share a host name."""
    try:
        return hash_json(Path("/proc/sys/kernel/random/boot_id").read_text())[:8]
    except OSError:
        return hash_json(uuid.getnode())[:8]


def holders(folder: Folder) -> list[Holder]:
    """List all leases in a store, including expired ones."""
    found = ((_NAME.fullmatch(entry.name), entry) for entry in folder.walk(_FOLDER))
    return [Holder(each.name, m[1], m[2], m[3], m[4], each.modified) for m, each in found if m]


class _LeaseFiles:
    """This process's lease files, one for each scope. A thread renews them until `close`."""

    def __init__(self, folder: Folder, kind: Kind, scopes: tuple[str, ...]) -> None:
        self._folder = folder
        self._kind = kind
        self._scopes = scopes
        owner = f"{this_process()}.{this_machine()}{uuid.uuid4().hex[:12]}"
        self._names = [f"{_FOLDER}/{kind}.{scope}.{owner}" for scope in dict.fromkeys(scopes)]
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._writing = threading.RLock()
        self._renewed = _clocks()
        self._lapsed = False

    def open(self) -> None:
        self.renew()
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def close(self) -> None:
        if os.getpid() != self._pid or self._closed.is_set():
            return
        self._closed.set()
        with self._writing, suppress(StoreError):  # a lease that cannot be removed expires
            self._folder.remove(self._names)

    @property
    def lapsed(self) -> bool:
        """Whether the other side may, at any time, have considered this lease expired."""
        since = max(now - then for now, then in zip(_clocks(), self._renewed, strict=True))
        self._lapsed |= since > LIFETIMES[self._kind] / 2 or self._closed.is_set()
        return self._lapsed

    def renew(self) -> None:
        with self._writing:
            if self._closed.is_set():
                return
            started = _clocks()
            for name in self._names:
                _touch(self._folder, name)
            self._lapsed = self.lapsed
            self._renewed = started

    def opposing_holders(self) -> tuple[float, list[Holder]]:
        """Return the store's current time, and the other side's live leases on our scopes."""
        for _ in range(3):
            found = holders(self._folder)
            if own := [each.modified for each in found if each.name in self._names]:
                now = min(own)
                self._redate(each for each in found if each.modified > now + LIFETIMES[each.kind])
                opposing = (h for h in found if h.kind != self._kind and h.scope in self._scopes)
                return now, [each for each in opposing if each.is_live(now)]
            self.renew()
        raise StoreError(f"{self._folder} does not list the files that were just written to it.")

    def _redate(self, ahead: Iterable[Holder]) -> None:
        """Give leases that are dated ahead the current time, so that a dead one expires."""
        for each in ahead:
            with suppress(StoreError):
                _touch(self._folder, each.name)

    def _keep_renewing(self) -> None:
        while not self._closed.wait(LIFETIMES[self._kind] / 10):
            with suppress(StoreError):  # if no later attempt succeeds, `lapsed` becomes true
                self.renew()


class Lease:
    """A writer's lease, during which `gc` removes nothing from its scopes. Writers may overlap."""

    def __init__(self, folder: Folder, *scopes: str) -> None:
        self._folder = folder
        self._files = _LeaseFiles(folder, "use", scopes)

    def __enter__(self) -> Self:
        try:
            self._files.open()
            self._wait_for_gc()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    def held_throughout(self) -> bool:
        """Return False if the lease lapsed. It is then taken again, but files may be gone."""
        if not self._files.lapsed:
            return True
        self._files.renew()
        self._wait_for_gc()
        return False

    def _wait_for_gc(self) -> None:
        pause, start, reported = 0.05, time.monotonic(), ""
        while found := self._files.opposing_holders()[1]:
            holder, waited = found[0], time.monotonic() - start
            host, _, pid = holder.process.partition(".")
            gc = f"`gc` of '{holder.scope}' (process {pid} on {host.rpartition('-')[0]})"
            file = self._folder.where(holder.name)
            if waited > _MAX_WAIT:
                raise StoreError(
                    f"Waited an hour for {gc}. Try again later, or stop it and delete {file}."
                )
            if waited > _QUIET_WAIT and reported != file:
                reported = file
                logging.getLogger("shardyard").warning(
                    f"Waiting for {gc}. If that was killed, {file} expires in a few minutes."
                )
            time.sleep(pause)
            pause = min(2 * pause, 2)


@dataclass(frozen=True)
class GcLease:
    """The lease of `gc` on one scope."""

    now: float
    """The current time, by the store's clock."""
    users: list[Holder]
    """The writers that hold a lease on the scope. If there are any, nothing may be removed."""
    _files: _LeaseFiles | None

    def require_held(self) -> None:
        if self._files is None or self._files.lapsed:
            raise StoreError(
                "The lease of `gc` expired while the process stood still. Run `gc` again."
            )


@contextmanager
def gc_lease(folder: Folder, scope: str, *, dry_run: bool = False) -> Iterator[GcLease]:
    """Hold `gc`'s lease on a scope.

    A dry run writes no lease file, may remove nothing, and uses this machine's clock.
    """
    if dry_run:
        now = time.time()
        users = (each for each in holders(folder) if (each.kind, each.scope) == ("use", scope))
        yield GcLease(now, [each for each in users if each.is_live(now)], None)
        return
    files = _LeaseFiles(folder, "gc", (scope,))
    try:
        files.open()
        yield GcLease(*files.opposing_holders(), files)
    finally:
        files.close()


def _touch(folder: Folder, name: str) -> None:
    if not isinstance(folder, LocalFolder):
        folder.write(name, b"")
        return
    # An empty file, written without a draft, needs no disk space, so `gc` starts on a full disk.
    with folder.translate_errors("write to"):
        folder.path(_FOLDER).mkdir(exist_ok=True)
        folder.path(name).touch()


def _clocks() -> tuple[float, float]:
    """Read both clocks: the monotonic one stops in sleep, and the wall clock may be set back."""
    return time.monotonic(), time.time()
