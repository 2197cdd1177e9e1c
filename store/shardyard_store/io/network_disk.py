"""Reading files that another node may create or remove, as on NFS.

An NFS client remembers for up to a minute that a name does not exist. And once another node has
removed a file, its readers get ESTALE, or SIGBUS if they mapped it.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

P = TypeVar("P", bound=str | os.PathLike[str])
R = TypeVar("R")

# Lustre, GPFS and CephFS keep a removed file until every node has closed it.
_LOSE_OPEN_FILES = ("nfs", "cifs", "smb", "9p", "fuse", "virtiofs")


def looking_again(call: Callable[[P], R], path: P) -> R:
    """Return `call(path)`. If the file seems to be missing, ask the server before believing it."""
    try:
        return call(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
    _revalidate(Path(path).absolute().parent)
    return call(path)


def can_map(path: str | os.PathLike[str]) -> bool:
    """Whether a mapping of this file stays readable if the file is removed."""
    return not _file_system(looking_again(os.stat, path).st_dev).startswith(_LOSE_OPEN_FILES)


def map_file(path: str | os.PathLike[str]) -> pa.Buffer:
    """Memory-map a file that `gc` may remove, or read it where a mapping would not survive that."""
    with (pa.memory_map if can_map(path) else pa.OSFile)(os.fspath(path)) as file:
        return file.read_buffer()


def _revalidate(folder: Path) -> None:
    """Open a folder, which makes an NFS client drop its cached lookups if the folder changed."""
    try:
        os.close(os.open(folder, os.O_RDONLY))
    except OSError:
        if folder != folder.parent:  # the folder may be new, too
            _revalidate(folder.parent)
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY))


@cache
def _file_system(device: int) -> str:
    """The type of the file system on a device, or "" if Linux does not list it."""
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for fields in map(bytes.split, mounts):
            if fields[2] == number:
                return fields[fields.index(b"-") + 1].decode(errors="replace")
    return ""
