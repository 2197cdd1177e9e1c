"""Keeping `gc` and the writers of a store apart, without a lock.

Each side first puts a file into `leases/`, and only then looks for the other side's. So at least
one of them sees the other. `gc` then leaves that part of the store alone; a writer waits until `gc`
is done with it. A lease's age is measured against our own lease, and so by the store's clock alone.
"""

import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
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
"""The scope of what all datasets share. Every other scope is a dataset's name."""

Kind = Literal["use", "gc"]

LIFETIMES: dict[str, float] = {"use": 600, "gc": 120}
"""Seconds after its last renewal. That of `gc` is short, since builds wait for it."""

_FOLDER = "leases"
_NAME = re.compile(rf"{_FOLDER}/(use|gc)\.([\w-]+)\.([^./]+\.\d+)\.([0-9a-f]{{8}})[0-9a-f]+")


@dataclass(frozen=True)
class Holder:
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
    """Machines made from one image may share a host name, and nothing but a bucket."""
    try:
        return hash_json(Path("/proc/sys/kernel/random/boot_id").read_text())[:8]
    except OSError:
        return hash_json(uuid.getnode())[:8]


def holders(folder: Folder) -> list[Holder]:
    """All leases in a store, live or not."""
    found = ((_NAME.fullmatch(entry.name), entry) for entry in folder.walk(_FOLDER))
    return [Holder(each.name, m[1], m[2], m[3], m[4], each.modified) for m, each in found if m]


class _Announcement:
    """One lease file for each scope, which a thread renews until `close`."""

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
        with self._writing, suppress(StoreError):  # what is left expires
            self._folder.remove(self._names)

    @property
    def lapsed(self) -> bool:
        """Whether the other side may at some time have taken this lease for a dead one."""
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

    def look(self) -> tuple[float, list[Holder]]:
        """The store's time, and the other side's live leases on our scopes."""
        for _ in range(3):
            found = holders(self._folder)
            if own := [each.modified for each in found if each.name in self._names]:
                now = min(own)
                rivals = (h for h in found if h.kind != self._kind and h.scope in self._scopes)
                return now, [each for each in rivals if each.is_live(now)]
            self.renew()
        raise StoreError(f"{self._folder} does not list the files that were just written to it.")

    def _keep_renewing(self) -> None:
        while not self._closed.wait(LIFETIMES[self._kind] / 10):
            with suppress(StoreError):  # the next try may succeed; if none does, `lapsed` tells
                self.renew()


class Lease:
    """While it is held, `gc` removes nothing from its scopes. Writers do not exclude each other."""

    def __init__(self, folder: Folder, *scopes: str) -> None:
        self._announcement = _Announcement(folder, "use", scopes)

    def __enter__(self) -> Self:
        try:
            self._announcement.open()
            self._wait_for_gc()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._announcement.close()

    def held_throughout(self) -> bool:
        """False after a long standstill. The lease then holds again, but files may have gone."""
        if not self._announcement.lapsed:
            return True
        self._announcement.renew()
        self._wait_for_gc()
        return False

    def _wait_for_gc(self) -> None:
        pause = 0.05
        while self._announcement.look()[1]:
            time.sleep(pause)
            pause = min(2 * pause, 2)


@dataclass(frozen=True)
class Turn:
    """`gc`'s turn at one scope."""

    now: float
    """By the store's clock."""
    users: list[Holder]
    """If there are any, nothing may be removed."""
    _announcement: _Announcement | None

    def require_held(self) -> None:
        if self._announcement is None or self._announcement.lapsed:
            raise StoreError(
                "`gc` stood still for so long that builds no longer wait for it. Run it again."
            )


@contextmanager
def turn_to_collect(folder: Folder, scope: str, *, announce: bool = True) -> Iterator[Turn]:
    """Without `announce` nothing is written, nothing may be removed, and the clock is our own."""
    if not announce:
        now = time.time()
        users = (each for each in holders(folder) if (each.kind, each.scope) == ("use", scope))
        yield Turn(now, [each for each in users if each.is_live(now)], None)
        return
    announcement = _Announcement(folder, "gc", (scope,))
    try:
        announcement.open()
        yield Turn(*announcement.look(), announcement)
    finally:
        announcement.close()


def _touch(folder: Folder, name: str) -> None:
    if not isinstance(folder, LocalFolder):
        folder.write(name, b"")
        return
    # An empty file with no draft takes no room, so `gc` can start on a full disk.
    with folder.explained("write to"):
        folder.path(_FOLDER).mkdir(exist_ok=True)
        folder.path(name).touch()


def _clocks() -> tuple[float, float]:
    """The first stops while the machine sleeps, and the second may be set back."""
    return time.monotonic(), time.time()
