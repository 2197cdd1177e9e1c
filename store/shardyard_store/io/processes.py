"""A process's CPUs, and its identity, by which a later one can clean up after it."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_MOUNTS = Path("/sys/fs/cgroup")


def available_cpus() -> int:
    """Count the CPUs that this process may use, given its affinity and its cgroups' quotas."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cpu_cgroups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
            with suppress(OSError, ValueError):  # without a quota, v2 says "max" and v1 says -1
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    cpus = min(cpus, math.ceil(quota / period))
    return cpus


def this_process() -> str:
    return f"{_host()}.{os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether a process has certainly ended. Always False for a process on another machine."""
    host, _, pid = process.partition(".")
    if host != _host() or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    # In a container with no init, nothing reaps a zombie, so its id stays in use.
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[0] == b"Z"
    return False


def _cpu_cgroups() -> Iterator[Path]:
    """This process's cgroup and all above it. A container may see its own as the root."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUP_MOUNTS / controllers / each for each in (group, *group.parents))


def _host() -> str:
    """The host name plus the PID namespace, since containers may share a host name."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{socket.gethostname().replace('.', '-')}-{namespace}"
