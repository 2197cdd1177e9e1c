"""Messages, with file descriptors attached, between a worker process and its parent."""

import os
import select
import socket
import struct
import weakref
from collections.abc import Sequence

_LENGTH = struct.Struct("Q")
_MAX_DESCRIPTORS = 250

_open_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Channel:
    """One end of a socket pair. If the process at one end dies, the other end reads EOF."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._socket.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        _open_sockets.add(end)

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        framed = _LENGTH.pack(len(message)) + message
        sent = socket.send_fds(self._socket, [framed], descriptors) if descriptors else 0
        if sent < len(framed):
            self._socket.sendall(framed[sent:])

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for a message or EOF, and return whether one arrived."""
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> tuple[bytes, list[int]]:
        start, descriptors, flags, _ = socket.recv_fds(self._socket, 1, _MAX_DESCRIPTORS)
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
    """Close all channels in a forked child. An open copy would hide the owner's death."""
    for end in list(_open_sockets):
        end.close()


os.register_at_fork(after_in_child=_close_inherited)
