"""This process's rank and CPUs, and checking that all ranks made the same loader."""

import hashlib
import itertools
import os
import struct
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardyard_loaders.arguments import whole_number
from shardyard_store.errors import UsageError
from shardyard_store.io.processes import available_cpus

_GATHER_TIMEOUT = 60.0
_ENTRY = struct.Struct("<I8s4s")
_loader_numbers = itertools.count()


class Ranks(NamedTuple):
    rank: int
    world_size: int


def find_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    """Take the ranks from the arguments, else the process group, else torchrun's variables."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        if rank is not None or world_size is not None:
            raise UsageError("Pass both rank and world_size, or neither.")
        if group := _group_ranks():
            return group
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return None
        rank, world_size = _int_variable("RANK"), _int_variable("WORLD_SIZE")
    ranks = Ranks(
        whole_number("rank", rank, minimum=0), whole_number("world_size", world_size, minimum=1)
    )
    if ranks.rank >= ranks.world_size:
        raise UsageError(f"rank must be below world_size, but {rank} is not below {world_size}.")
    return ranks


def warn_if_one_of_several_tasks() -> None:
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "")
    if tasks.isdigit() and int(tasks) > 1:
        warnings.warn(
            f"This Slurm job has {tasks} tasks, but no rank is known, so each would read all the "
            "data. Start the process group before the first batch, or pass rank and world_size.",
            stacklevel=3,
        )


def default_workers() -> int:
    """Choose a number of workers from this rank's share of the node's CPUs."""
    cpus = _cpu_share()
    # Training needs a CPU too. Beyond 16 workers, the batches in flight cost more than they gain.
    return max(1, min(cpus - (cpus > 2), 16))


def _cpu_share() -> int:
    cpus = available_cpus()
    if "LOCAL_WORLD_SIZE" in os.environ:
        return cpus // max(1, _int_variable("LOCAL_WORLD_SIZE"))
    world_size = (find_ranks(None, None) or Ranks(0, 1)).world_size
    if os.environ.get("SLURM_STEP_NUM_TASKS") == str(world_size):
        # srun started the ranks, and may have bound each to its share already.
        with suppress(KeyError, ValueError):
            nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
            return min(cpus, int(os.environ["SLURM_CPUS_ON_NODE"]) * nodes // world_size)
    # Lightning and `torch.multiprocessing.spawn` do not say how many ranks a node has.
    return cpus // min(world_size, torch.cuda.device_count() or world_size)


class _Entry(NamedTuple):
    """What one rank announces of its loader."""

    rank: int
    digest: bytes
    """A hash of the loader's description."""
    nonce: bytes


class Agreement:
    """Checks that all ranks of the process group made the same loader.

    It uses the group's key-value store. A collective would need a GPU under NCCL, and would hang a
    job in which only one rank looks at a batch. Each rank appends a hash to one log, so a single
    request reads them all.

    torchrun keeps the store across restarts, and no variable tells all nodes which attempt this
    is: each counts only the failures of its own workers. So all attempts share the log, and a
    rank's last entry counts. If that is left from an earlier attempt and agrees, no harm is done,
    since its rank compares when it arrives. One that differs is believed at once only if it comes
    after this rank's own.
    """

    def __init__(self, description: str) -> None:
        self._description = description
        self._digest = hashlib.sha256(description.encode()).digest()[:8]
        self._nonce = os.urandom(4)
        self._prefix: str | None = None
        self._checked = False
        self._start = ""
        """The start of the pass, as this rank last announced it."""
        self._start_checked = False

    def announce(self, ranks: Ranks) -> bool:
        """Publish this rank's description. Return False if `ranks` are not a process group's."""
        if ranks.world_size == 1 or ranks != _group_ranks():
            return False
        if self._prefix is None:
            self._prefix = f"shardyard/{ranks.world_size}/{next(_loader_numbers)}"
        with suppress(RuntimeError):  # see `check`
            if not _store().check([mark := f"{self._prefix}/{ranks.rank}/{self._nonce.hex()}"]):
                _store().set(mark, "")
                _store().set(f"{self._prefix}/{self._digest.hex()}", self._description)
                for other in _neighbours(ranks):  # an earlier attempt may have left its starts
                    _store().set(self._start_key(other, ranks.rank), "")
                self._append(ranks)
        return True

    def check(self, ranks: Ranks) -> None:
        """Wait for the other ranks' hashes, and raise if one differs. Only checks once."""
        if self._checked or not self.announce(ranks):
            return
        with suppress(RuntimeError):  # the rank that held the store has finished already
            if other := self._wait_for_others(ranks):
                self._append(ranks)  # so that the ranks that came later believe this one
                theirs = bytes(_store().get(f"{self._prefix}/{other.digest.hex()}")).decode()
                raise UsageError(
                    f"The ranks' loaders differ. Rank {ranks.rank} has {self._description}; rank "
                    f"{other.rank} has {theirs}. Pin one version with NAME@VERSION, and make the "
                    "same loaders, in the same order, on every rank."
                )
        self._checked = True

    def begin_pass(self, ranks: Ranks, start: str) -> None:
        """Announce where a pass starts, until `check_start` has run. Later passes may differ."""
        self._announce_start(ranks, "" if self._start_checked else start)

    def forget_start(self, ranks: Ranks) -> None:
        """Compare the start of the next pass again, because a state was loaded."""
        self._start_checked = False
        self._announce_start(ranks, "")

    def check_start(self, ranks: Ranks) -> None:
        """Raise if the next or the previous rank began its pass elsewhere.

        Call this after one training step, by when those have normally begun too. It does not wait
        for them.
        """
        if self._start_checked or not self._start:
            return
        self._start_checked = True
        for other in _neighbours(ranks):
            key, theirs = self._start_key(other, ranks.rank), ""
            with suppress(RuntimeError):  # see `check`
                theirs = bytes(_store().get(key)).decode() if _store().check([key]) else ""
            if theirs not in ("", self._start):
                raise UsageError(
                    f"The ranks' loaders are at different places. Rank {ranks.rank} began at "
                    f"{self._start}; rank {other} at {theirs}. Call load_state_dict and set_epoch "
                    "alike on every rank."
                )

    def _announce_start(self, ranks: Ranks, start: str) -> None:
        if self._checked and start != self._start and ranks == _group_ranks():
            self._start = start
            with suppress(RuntimeError):  # see `check`
                for other in _neighbours(ranks):
                    _store().set(self._start_key(ranks.rank, other), start)

    def _start_key(self, sender: int, receiver: int) -> str:
        return f"{self._prefix}/start/{sender}/{receiver}"

    def _append(self, ranks: Ranks) -> None:
        _store().append(f"{self._prefix}/log", _ENTRY.pack(ranks.rank, self._digest, self._nonce))

    def _wait_for_others(self, ranks: Ranks) -> _Entry | None:
        """Return the entry of a rank that has another loader, or None if all agree."""
        deadline, pause = time.monotonic() + _GATHER_TIMEOUT, 0.01
        while True:
            log = list(map(_Entry._make, _ENTRY.iter_unpack(_store().get(f"{self._prefix}/log"))))
            own = log.index(_Entry(ranks.rank, self._digest, self._nonce))
            last = {entry.rank: number for number, entry in enumerate(log)}
            differing = [n for n in last.values() if log[n].digest != self._digest]
            complete = len(last) == ranks.world_size
            in_doubt = differing and max(differing) < own
            if (complete and not in_doubt) or time.monotonic() > deadline:
                break
            time.sleep(pause)
            pause = min(1.2 * pause, max(0.05, ranks.world_size / 1000))  # one server answers all
        if not complete:  # ranks that come later still compare with this one
            warnings.warn(
                f"Only {len(last)} of {ranks.world_size} ranks have made this loader. For one rank "
                "to read all the data, pass rank=0 and world_size=1.",
                stacklevel=2,
            )
        return min((log[number] for number in differing), default=None)


def _neighbours(ranks: Ranks) -> list[int]:
    return sorted({(ranks.rank + step) % ranks.world_size for step in (1, -1)})


def _group_ranks() -> Ranks | None:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return None


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _int_variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise UsageError(f"${name} must be a number, not {os.environ[name]!r}.") from None
