"""Passing results from a worker process to its parent, without copying their large tensors.

The shared memory is anonymous. It is passed as a file descriptor, and the kernel frees it when the
last process that maps it exits. So no names can clash, nothing is left behind, and the size of
/dev/shm is no limit.
"""

import io
import mmap
import os
import pickle
import sys
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from shardyard_loaders.workers.attachments import (
    AttachingPickler,
    AttachingUnpickler,
    Attachment,
    anonymous_file,
)
from shardyard_loaders.workers.buffers import MIN_BUFFER_BYTES, Block, Buffers

# Each mapping holds a descriptor. A caller who keeps more blocks than this is given copies.
_MAX_HELD_BLOCKS = 8
_LOOSE = -1
"""In a pickle, the number of the block that collects the large tensors from outside the buffers."""
_ALIGNMENT = 64


class _SharedBlock(Block):
    def __init__(self, number: int, descriptor: int) -> None:
        super().__init__(mmap.mmap(descriptor, 0))
        self.number = number
        self.held_by_parent = False

    @property
    def free(self) -> bool:
        return not self.held_by_parent and super().free


class _Message(NamedTuple):
    lent: dict[int, int]
    """The number of bytes in use in each block, by block number."""
    pickled: bytes | int
    """The pickled result or, if that is long, the number of the block that holds it."""
    new_blocks: int
    """How many of the message's descriptors are new blocks. The rest are attachments."""
    loose: int | None
    """The block that `_LOOSE` stands for."""


class Sender(Buffers):
    """The worker's side: buffers whose blocks the parent maps too."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: list[_SharedBlock] = []
        self._unsent: list[int] = []

    def pack(self, result: Any) -> tuple[bytes, list[int]]:
        """Encode a result as a short message and descriptors. The caller must close those."""
        file = io.BytesIO()
        pickler = _Pickler(file, self._shared)
        pickler.dump(result)
        loose = None
        if pickler.loose:
            memory = self.empty([pickler.loose_bytes], torch.uint8)
            for tensor, strides, offset in pickler.loose:
                _view(memory, tensor.dtype, tensor.shape, strides, offset).copy_(tensor.detach())
            loose = pickler.persistent_id(memory)[0]
        pickled: bytes | int
        if file.tell() < MIN_BUFFER_BYTES:
            pickled = file.getvalue()
        else:
            # A long message would fill the socket, and block the worker until it is read.
            spilled = self.empty([file.tell()], torch.uint8)
            spilled.numpy()[:] = np.frombuffer(file.getbuffer(), np.uint8)
            pickled = pickler.persistent_id(spilled)[0]
        for number in pickler.lent:
            self._shared[number].held_by_parent = True
        blocks, self._unsent = self._unsent, []
        message = pickle.dumps(tuple(_Message(pickler.lent, pickled, len(blocks), loose)))
        return message, blocks + [os.dup(each.descriptor) for each in pickler.attached]

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            self._shared[number].held_by_parent = False

    def _allocate(self, capacity: int) -> Block:
        descriptor = anonymous_file("shardyard-batch")
        os.ftruncate(descriptor, capacity)
        self._shared.append(_SharedBlock(len(self._shared), descriptor))
        self._unsent.append(descriptor)
        return self._shared[-1]

    def _trim(self, blocks: list[Block]) -> None:
        """Keep all blocks. Their number is bounded, because the parent holds only a few."""


class Receiver:
    """The parent's side: unpacks one worker's results, and tracks which blocks are in use."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._held: list[int] = []

    def unpack(self, message: bytes, descriptors: list[int]) -> Any:
        lent, pickled, new_blocks, loose = _Message(*pickle.loads(message))
        for descriptor in descriptors[:new_blocks]:
            self._blocks.append(Block(mmap.mmap(descriptor, 0)))
            os.close(descriptor)
        holds_too_many = (
            sum(not self._blocks[number].free for number in self._held) >= _MAX_HELD_BLOCKS
        )
        self._held += lent
        memory = {number: self._blocks[number].lend([size]) for number, size in lent.items()}
        if isinstance(pickled, int):
            pickled = memory.pop(pickled).numpy().tobytes()
        if holds_too_many:
            memory = {number: tensor.clone() for number, tensor in memory.items()}
        if loose is not None:
            memory[_LOOSE] = memory[loose]
        return _Unpickler(pickled, descriptors[new_blocks:], memory).load()

    def released(self) -> list[int]:
        """Return the numbers of the blocks that have become free since the last call."""
        free = [number for number in self._held if self._blocks[number].free]
        self._held = [number for number in self._held if number not in free]
        return free


class _Pickler(AttachingPickler):
    """Pickles a tensor as its position in a block, or else as raw bytes. torch's way is slow."""

    def __init__(self, file: io.BytesIO, blocks: list[_SharedBlock]) -> None:
        super().__init__(file)
        self.lent: dict[int, int] = {}
        self.loose: list[tuple[torch.Tensor, tuple[int, ...], int]] = []
        """Large tensors that lie in no block, each with its strides and offset in `_LOOSE`."""
        self.loose_bytes = 0
        self._blocks = blocks

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            if isinstance(value, type) and value.__module__ == "__main__":
                # A spawned worker got a copy of this class, which pickle would not find by name.
                return None if "<locals>" in value.__qualname__ else value.__qualname__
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
        if value.nbytes >= MIN_BUFFER_BYTES:
            strides, offset = torch.empty_like(value, device="meta").stride(), self.loose_bytes
            self.loose.append((value, strides, offset))
            self.loose_bytes += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
            return _LOOSE, value.dtype, shape, strides, offset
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
        if isinstance(reference, str):
            return reduce(getattr, reference.split("."), sys.modules["__main__"])
        where, dtype, shape, strides, offset = reference
        if where is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if isinstance(where, int):
            return _view(self._memory[where], dtype, shape, strides, offset)
        return torch.frombuffer(where, dtype=dtype).as_strided(shape, strides)


def _view(
    memory: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int
) -> torch.Tensor:
    return memory.view(dtype).as_strided(shape, strides, offset // dtype.itemsize)
