"""A folder on a local or network disk. Writes are atomic, even if the writer is killed.

It relies only on renaming or hard-linking single files. Both are atomic on NFS and Lustre, whereas
locks and folder renames are not.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.io.arrow import map_table
from shardyard_store.io.folder import CHUNK_SIZE, Entry, Folder
from shardyard_store.io.locate import cache_folder
from shardyard_store.io.network_disk import looking_again
from shardyard_store.io.processes import has_ended, this_process

_SCRATCH = "scratch"
_FIX_NO_SPACE = "Free some space, then run the same command again."
_FIX_NO_ACCESS = "Get access to it, or name another store."
_FIXES = {
    errno.ENOSPC: _FIX_NO_SPACE,
    errno.EDQUOT: _FIX_NO_SPACE,
    errno.EFBIG: "Raise the limit on file size, or lower the size of a shard.",
    errno.EROFS: _FIX_NO_ACCESS,
    errno.EACCES: _FIX_NO_ACCESS,
    errno.EPERM: _FIX_NO_ACCESS,
}


class LocalFolder(Folder):
    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    def path(self, name: str) -> Path:
        return self.root / name

    def local(self, name: str) -> Path:
        return self.root / name

    def read(self, name: str) -> bytes | None:
        with self.translate_errors("read"), suppress(FileNotFoundError):
            return looking_again(Path.read_bytes, self.path(name))
        return None

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        with self._open(name) as file:
            file.seek(offset)
            return file.read(size)

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._open(name) as file:
            while chunk := file.read(CHUNK_SIZE):
                yield chunk

    def table(self, name: str, sha256: str = "") -> pa.Table:
        if self.size(name) is None:
            raise MissingError(self.where(name))
        return map_table(self.path(name))

    def size(self, name: str) -> int | None:
        with self.translate_errors("read"), suppress(FileNotFoundError):
            return looking_again(os.stat, f"{self.root}/{name}").st_size
        return None

    def names(self, folder: str) -> list[str]:
        with self.translate_errors("read"), suppress(FileNotFoundError):
            return sorted(looking_again(os.listdir, self.path(folder)))
        return []

    def walk(self, folder: str) -> Iterator[Entry]:
        found: list[os.DirEntry[str]] = []
        with self.translate_errors("read"), suppress(FileNotFoundError):
            found = looking_again(lambda path: list(os.scandir(path)), self.path(folder))
        for each in found:
            name = f"{folder}/{each.name}".lstrip("/")
            if each.is_dir(follow_symlinks=False):
                yield from self.walk(name)
                continue
            try:
                status = each.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            yield Entry(name, status.st_size, status.st_mtime)

    def write(self, name: str, data: bytes) -> None:
        with self.scratch() as scratch:
            (scratch / "file").write_bytes(data)
            self.adopt(scratch / "file", name)

    def create(self, name: str, data: bytes) -> bool:
        target = self.path(name)
        with self.scratch() as scratch:
            draft = scratch / "file"
            draft.write_bytes(data)
            _fsync(draft)
            try:
                _move_into_place(os.link, draft, target)
            except FileExistsError:
                # NFS may repeat a request whose reply was lost, and so report our own link.
                return draft.stat().st_nlink == 2
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                # Without hard links the file still appears whole, but a race can have two winners.
                if target.exists():
                    return False
                _move_into_place(os.replace, draft, target)
            _fsync(target.parent)
        return True

    def adopt(self, draft: Path, name: str) -> None:
        target = self.path(name)
        with self.translate_errors("write to"):
            _fsync(draft)
            _move_into_place(os.replace, draft, target)
            _fsync(target.parent)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with self.translate_errors("write to"):
                self.path(name).unlink(missing_ok=True)
            with suppress(OSError):  # stop at the first parent that is not empty
                for parent in Path(name).parents[:-2]:
                    self.path(str(parent)).rmdir()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        path = self.path(f"{_SCRATCH}/{this_process()}.{uuid.uuid4().hex[:12]}")
        with self.translate_errors("write to"):
            # tempfile is not used, because its folders and files ignore the umask.
            path.mkdir(parents=True)
            try:
                yield path
            finally:
                shutil.rmtree(path, ignore_errors=True)

    def sweep_scratch(self) -> None:
        for name in self.names(_SCRATCH):
            if has_ended(name.rpartition(".")[0]):
                shutil.rmtree(self.path(f"{_SCRATCH}/{name}"), ignore_errors=True)

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Turn an OSError about this folder into a StoreError that says how to fix it."""
        try:
            yield
        except OSError as error:
            if isinstance(error.filename, str) and not self._is_own_path(error.filename):
                raise  # the caller failed on some other file while it used `scratch`
            fix = _FIXES.get(error.errno or 0, "")
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise StoreError(f"Cannot {action} {self.root}: {cause}. {fix}".strip()) from error

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        with self.translate_errors("read"):
            try:
                with looking_again(lambda path: path.open("rb"), self.path(name)) as file:
                    yield file
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                raise MissingError(self.where(name)) from None

    def _is_own_path(self, name: str) -> bool:
        return Path(name).is_relative_to(self.root) or self.root.is_relative_to(name)


def work_folder(store: Folder) -> LocalFolder:
    """The folder for a build's downloads, unpacked sources and hashes.

    It is the store itself if that is local, and otherwise a folder in the node's cache.
    """
    if isinstance(store, LocalFolder):
        return store
    return LocalFolder(cache_folder() / "builds" / hash_json(store.location)[:16])


def _move_into_place(move: Callable[[Path, Path], None], draft: Path, target: Path) -> None:
    """Create the target's folder and move the draft, retrying if `remove` deletes the folder."""
    for attempts_left in range(4, -1, -1):
        try:
            with suppress(FileExistsError):
                target.parent.mkdir(parents=True, exist_ok=True)
            return move(draft, target)
        except FileNotFoundError:
            if not attempts_left:
                raise
    return None


def _fsync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return  # the folder was just removed, or the draft is missing and its move will fail
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not all file systems sync folders
            raise
    finally:
        os.close(descriptor)
