"""Identifying a process, so that a later one can clean up after it if it was killed."""

import os
import socket
from contextlib import suppress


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


def _host() -> str:
    """The host name plus the PID namespace, since containers may share a host name."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{socket.gethostname().replace('.', '-')}-{namespace}"
