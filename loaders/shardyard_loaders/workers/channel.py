"""Messages, with file descriptors attached, between a worker process and its parent."""

import os
import select
import socket
import struct
import weakref
from collections.abc import Sequence

_LENGTH = struct.Struct("Q")
_MOST_DESCRIPTORS = 250

_private: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Channel:
    """One end of a pair of sockets. Each end sees the other's death as the end of the file."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._socket.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        _private.add(end)

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        framed = _LENGTH.pack(len(message)) + message
        sent = socket.send_fds(self._socket, [framed], descriptors) if descriptors else 0
        if sent < len(framed):
            self._socket.sendall(framed[sent:])

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the end, has come within that time."""
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> tuple[bytes, list[int]]:
        start, descriptors, flags, _ = socket.recv_fds(self._socket, 1, _MOST_DESCRIPTORS)
        if not start:
            raise EOFError
        if flags & socket.MSG_CTRUNC:
            raise OSError("Too many open files to receive a batch. Raise `ulimit -n`.")
        (length,) = _LENGTH.unpack(start + self._read(_LENGTH.size - 1))
        return self._read(length), descriptors

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


def _close_inherited() -> None:
    """A copy of an end in some forked child would hide its owner's death from the other end."""
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_close_inherited)
