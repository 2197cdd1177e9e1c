"""A read-only FUSE mount of a folder that behaves as nfs(5) describes an NFS client.

- A failed lookup is remembered until its folder is opened.
- Names and attributes are cached for a minute.
- A file that was removed or replaced in the folder itself gives ESTALE, even while it is open.

The kernel does the rest, such as sending SIGBUS for a mapped page that it cannot read. The messages
are those of <linux/fuse.h>.
"""

import ctypes
import errno
import os
import signal
import struct
import sys
import traceback
from collections import defaultdict
from contextlib import suppress

import pytest

LOOKUP, GETATTR, OPEN, READ, INIT, OPENDIR, READDIR = 1, 3, 14, 15, 26, 27, 28
UNANSWERED = (2, 36, 42)  # FORGET, INTERRUPT and BATCH_FORGET
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000
EVICT = "evict-pages"
NO_MOUNT = 77


def run_with_mount(folder, mount, function):
    """Call `function` in a child process, for which alone `mount` shows `folder`."""
    mount.mkdir()
    if not (child := os.fork()):
        status = NO_MOUNT
        try:
            device, status = _mount(mount), 1
            if not (server := os.fork()):
                _Server(folder, device).serve()
            os.close(device)
            function()
            os.kill(server, signal.SIGKILL)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == NO_MOUNT:
        pytest.skip("it needs /dev/fuse and the right to mount")
    assert status == 0, signal.strsignal(-status) if status < 0 else "see the child's traceback"


def evict_pages(mount):
    """Drop the files' cached pages, as a lack of memory would."""
    os.path.exists(mount / EVICT)


def _mount(mount):
    libc, device = ctypes.CDLL(None), os.open("/dev/fuse", os.O_RDWR)
    options = b"fd=%d,rootmode=40000,user_id=%d,group_id=%d" % (device, os.getuid(), os.getgid())
    if (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
        or libc.mount(b"test", bytes(mount), b"fuse", 0, options)
    ):
        raise PermissionError
    return device


class _Server:
    def __init__(self, folder, device):
        self._device = device
        self._nodes = [None, _identity(folder)]
        self._missing = defaultdict(set)

    def serve(self):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        while request := os.read(self._device, 1 << 21):
            _, operation, unique, node = struct.unpack_from("<IIQQ", request)
            if operation not in UNANSWERED:
                try:
                    self._send(0, unique, self._answer(operation, node, request[40:]))
                except OSError as error:
                    self._send(-error.errno, unique, b"")

    def _send(self, code, unique, body):
        with suppress(FileNotFoundError):  # the kernel no longer knows the request or the node
            os.write(self._device, struct.pack("<IiQ", 16 + len(body), code, unique) + body)

    def _answer(self, operation, node, body):
        if operation == INIT:
            return struct.pack("<IIIIHHI", 7, 22, 0, 0, 1, 1, 4096)
        if operation not in (LOOKUP, GETATTR, OPEN, READ, OPENDIR, READDIR):
            raise OSError(errno.ENOSYS, "")
        path = self._nodes[node][0]
        if not path.exists() or _identity(path) != self._nodes[node]:
            raise OSError(errno.ESTALE, "")
        if operation == LOOKUP:
            return self._look_up(path / os.fsdecode(body.rstrip(b"\0")))
        if operation == GETATTR:
            return struct.pack("<QII", 60, 0, 0) + _attributes(path)
        if operation in (OPEN, OPENDIR):
            self._missing.pop(path, None)
            return bytes(16)
        _, offset, size = struct.unpack_from("<QQI", body)
        if operation == READ:
            return path.read_bytes()[offset : offset + size]
        names = list(enumerate(sorted(os.listdir(bytes(path))), 1))[offset : offset + 1]
        entries = (struct.pack("<QQII", n, n, len(name), 0) + name for n, name in names)
        return b"".join(entry + bytes(-len(entry) % 8) for entry in entries)

    def _look_up(self, path):
        if path.name == EVICT:
            for node in range(2, len(self._nodes)):
                self._send(2, 0, struct.pack("<Qqq", node, 0, 0))  # FUSE_NOTIFY_INVAL_INODE
        if path.name in self._missing[path.parent] or not path.exists():
            self._missing[path.parent].add(path.name)
            raise OSError(errno.ENOENT, "")
        if (identity := _identity(path)) not in self._nodes:
            self._nodes.append(identity)
        return struct.pack("<4Q2I", self._nodes.index(identity), 0, 60, 60, 0, 0) + _attributes(
            path
        )


def _identity(path):
    status = path.stat()
    return path, status.st_ino, path.is_file() and status.st_ctime_ns


def _attributes(path):
    status = path.stat()
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    times = [seconds] * 3 + [nanoseconds] * 3
    return struct.pack(
        "<6Q10I", status.st_ino, status.st_size, 0, *times, status.st_mode, 1, *[0] * 5
    )
