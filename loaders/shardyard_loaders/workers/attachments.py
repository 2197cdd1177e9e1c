"""Anonymous files that are sent to another process with a task or a result, without a copy."""

import io
import os
import pickle
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, Self

_open: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


def anonymous_file(purpose: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(purpose)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Attachment:
    """Owns an anonymous file's descriptor. The kernel frees the file when all copies are closed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        _open.add(self)

    @classmethod
    def new(cls, purpose: str) -> Self:
        return cls(anonymous_file(purpose))

    def close(self, close: Any = os.close) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            close(descriptor)

    __del__ = close


class AttachingPickler(pickle.Pickler):
    """Collects attachments in `attached`, and pickles each as its index there."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.attached: list[Attachment] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Attachment:
            return None
        self.attached.append(value)
        return len(self.attached) - 1


class AttachingUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, descriptors: Sequence[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._attached = list(map(Attachment, descriptors))

    def persistent_load(self, reference: Any) -> Any:
        return self._attached[reference]


def _close_inherited() -> None:
    """Close all attachments in a forked child, which would otherwise keep their memory in use."""
    for attachment in list(_open):
        attachment.close()


os.register_at_fork(after_in_child=_close_inherited)
