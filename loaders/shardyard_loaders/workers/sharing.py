"""Results that cross from a worker process to its parent without a copy of their large tensors.

The memory has no name: it is passed as a file descriptor, and the kernel frees it when the last
process that maps it ends. So nothing can clash or be left behind, and /dev/shm's size is no limit.
"""

import io
import mmap
import os
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from shardyard_loaders.workers.attachments import (
    AttachingPickler,
    AttachingUnpickler,
    Attachment,
    nameless_file,
)
from shardyard_loaders.workers.buffers import SMALL, Block, Buffers

# Each mapping holds a descriptor. A caller who keeps more blocks than this is given copies.
_MOST_HELD = 8


class _SharedBlock(Block):
    def __init__(self, number: int, descriptor: int) -> None:
        super().__init__(mmap.mmap(descriptor, 0))
        self.number = number
        self.address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.with_parent = False

    @property
    def free(self) -> bool:
        return not self.with_parent and super().free


class _Message(NamedTuple):
    lent: dict[int, int]
    """The bytes in use, by the number of the block."""
    pickled: bytes | int
    """The result, or the number of the block that holds it."""
    new_blocks: int
    """So many of the descriptors are theirs. The rest are attachments."""


class Sender(Buffers):
    """The worker's side: buffers whose blocks the parent maps too."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: list[_SharedBlock] = []
        self._unsent: list[int] = []

    def pack(self, result: Any) -> tuple[bytes, list[int]]:
        """A short message, and the descriptors that go with it, which the caller must close."""
        file = io.BytesIO()
        pickler = _Pickler(file, self._shared)
        pickler.dump(result)
        pickled: bytes | int
        if file.tell() < SMALL:
            pickled = file.getvalue()
        else:
            # A long message would fill the socket, and stop the worker until it is read.
            spilled = self.empty([file.tell()], torch.uint8)
            spilled.numpy()[:] = np.frombuffer(file.getbuffer(), np.uint8)
            pickled = pickler.persistent_id(spilled)[0]
        for number in pickler.lent:
            self._shared[number].with_parent = True
        blocks, self._unsent = self._unsent, []
        message = pickle.dumps(tuple(_Message(pickler.lent, pickled, len(blocks))))
        return message, blocks + [os.dup(each.descriptor) for each in pickler.attached]

    def take_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self._shared[number].with_parent = False

    def _allocate(self, capacity: int) -> Block:
        descriptor = nameless_file("shardyard-batch")
        os.ftruncate(descriptor, capacity)
        self._shared.append(_SharedBlock(len(self._shared), descriptor))
        self._unsent.append(descriptor)
        return self._shared[-1]

    def _trim(self, blocks: list[Block]) -> None:
        """The parent bounds their number, by holding only a few."""


class Receiver:
    """The parent's side, for one worker."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._held: list[int] = []

    def unpack(self, message: bytes, descriptors: list[int]) -> Any:
        lent, pickled, new_blocks = _Message(*pickle.loads(message))
        for descriptor in descriptors[:new_blocks]:
            self._blocks.append(Block(mmap.mmap(descriptor, 0)))
            os.close(descriptor)
        crowded = sum(not self._blocks[number].free for number in self._held) >= _MOST_HELD
        self._held += lent
        memory = {number: self._blocks[number].lend([size]) for number, size in lent.items()}
        if isinstance(pickled, int):
            pickled = memory.pop(pickled).numpy().tobytes()
        if crowded:
            memory = {number: tensor.clone() for number, tensor in memory.items()}
        return _Unpickler(pickled, descriptors[new_blocks:], memory).load()

    def released(self) -> list[int]:
        """The blocks that the caller has let go of since the last call."""
        free = [number for number in self._held if self._blocks[number].free]
        self._held = [number for number in self._held if number not in free]
        return free


class _Pickler(AttachingPickler):
    """Writes a tensor as its place in a block, or else as plain bytes: torch's own way is slow."""

    def __init__(self, file: io.BytesIO, blocks: list[_SharedBlock]) -> None:
        super().__init__(file)
        self.lent: dict[int, int] = {}
        self._blocks = blocks

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return super().persistent_id(value) if type(value) is Attachment else None
        if value.layout != torch.strided or not value.is_cpu:
            return None
        shape, address = tuple(value.shape), value.data_ptr()
        for block in self._blocks:
            if 0 <= (offset := address - block.address) < block.used:
                self.lent[block.number] = block.used
                return block.number, value.dtype, shape, value.stride(), offset
        if not value.numel():
            return None, value.dtype, shape, None, 0
        # Unlike `contiguous`, this keeps a channels-last tensor as it is.
        dense = torch.empty_like(value).copy_(value.detach())
        content = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return bytearray(content.data), value.dtype, shape, dense.stride(), 0


class _Unpickler(AttachingUnpickler):
    def __init__(self, data: bytes, attached: list[int], memory: dict[int, torch.Tensor]) -> None:
        super().__init__(data, attached)
        self._memory = memory

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return super().persistent_load(reference)
        where, dtype, shape, strides, offset = reference
        if where is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if isinstance(where, int):
            flat = self._memory[where].view(dtype)
        else:
            flat = torch.frombuffer(where, dtype=dtype)
        return flat.as_strided(shape, strides, offset // dtype.itemsize)
