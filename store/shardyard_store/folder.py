"""A folder in which a file appears whole or not at all, whenever its writer is killed.

Only a rename or a hard link of one file is relied on. Both are atomic on NFS and Lustre, which
locks and renames of folders are not.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardyard_store.errors import StoreError
from shardyard_store.processes import has_ended, this_process

_SCRATCH = "scratch"
_NO_ROOM = "Free some space, then run the same command again."
_NO_ACCESS = "Get access to it, or name another store."
_CURES = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "Raise the limit on file size, or lower the size of a shard.",
    errno.EROFS: _NO_ACCESS,
    errno.EACCES: _NO_ACCESS,
    errno.EPERM: _NO_ACCESS,
}


class Folder:
    """Files under `root`, named by relative paths with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, name: str) -> Path:
        return self.root / name

    def read(self, name: str) -> bytes | None:
        """A file's bytes, or None if there is no such file."""
        with self.explained("read"), suppress(FileNotFoundError):
            return self.path(name).read_bytes()
        return None

    def size(self, name: str) -> int | None:
        """A file's size, or None if there is no such file."""
        with self.explained("read"), suppress(FileNotFoundError):
            return os.stat(f"{self.root}/{name}").st_size
        return None

    def names(self, folder: str) -> list[str]:
        """The sorted names directly inside `folder`, which need not exist."""
        with self.explained("read"), suppress(FileNotFoundError):
            return sorted(os.listdir(self.path(folder)))
        return []

    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file."""
        with self.scratch() as scratch:
            (scratch / "file").write_bytes(data)
            self.adopt(scratch / "file", name)

    def create(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. Of several racing callers, exactly one gets True."""
        target = self.path(name)
        with self.scratch() as scratch:
            draft = scratch / "file"
            draft.write_bytes(data)
            _sync(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(draft, target)
            except FileExistsError:
                # NFS may repeat a request whose reply was lost, and so report our own link.
                return draft.stat().st_nlink == 2
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                # Without hard links the file still appears whole, but a race can have two winners.
                if target.exists():
                    return False
                os.replace(draft, target)
            _sync(target.parent)
        return True

    def adopt(self, draft: Path, name: str) -> None:
        """Move a finished file from a `scratch` folder to its name, durably."""
        target = self.path(name)
        with self.explained("write to"):
            _sync(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft, target)
            _sync(target.parent)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder for drafts, on the same file system. It is removed afterwards."""
        path = self.path(f"{_SCRATCH}/{this_process()}.{uuid.uuid4().hex[:12]}")
        with self.explained("write to"):
            # Not tempfile, whose folders and files ignore the umask.
            path.mkdir(parents=True)
            try:
                yield path
            finally:
                shutil.rmtree(path, ignore_errors=True)

    def sweep_scratch(self) -> None:
        """Remove the drafts that killed processes of this machine left behind."""
        for name in self.names(_SCRATCH):
            if has_ended(name.rpartition(".")[0]):
                shutil.rmtree(self.path(f"{_SCRATCH}/{name}"), ignore_errors=True)

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn a failure of this folder's file system into a message with its cure."""
        try:
            yield
        except OSError as error:
            if isinstance(error.filename, str) and not self._holds(error.filename):
                raise  # it comes from the caller's own work, inside `scratch`
            cure = _CURES.get(error.errno or 0, "")
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise StoreError(f"Cannot {action} {self.root}: {cause}. {cure}".strip()) from error

    def _holds(self, name: str) -> bool:
        return Path(name).is_relative_to(self.root) or self.root.is_relative_to(name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems sync no folders
            raise
    finally:
        os.close(descriptor)
