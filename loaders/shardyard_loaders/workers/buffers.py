"""Reusable memory for batches. Page faults in new memory can cost more than filling it."""

import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

MIN_BUFFER_BYTES = 1 << 15
"""Smaller tensors get no buffer: the allocator reuses their memory, and copying them is cheap."""

_MAX_TRACKED_BLOCKS = 64
_MAX_FREE_BLOCKS = 3
_NUMPY_DTYPES = {torch.uint8: np.uint8, torch.float32: np.float32}


class Block:
    """Memory that is lent to one tensor at a time."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data
        self.used = 0
        self._lease: weakref.ref[Any] | None = None
        _by_address[self.address] = self

    @property
    def free(self) -> bool:
        return self._lease is None or self._lease() is None

    def lend(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Return a tensor over the block's first bytes.

        The block is free again once the tensor and all its views are gone. A tensor's storage keeps
        the array that it was made from alive, and every view of the tensor, in torch or in NumPy,
        keeps the storage alive.
        """
        # Reshape in NumPy, because each view in torch costs as much as reading a small sample.
        native = _NUMPY_DTYPES.get(dtype)
        count = math.prod(shape) * (1 if native else dtype.itemsize)
        array = np.frombuffer(self.memory, native or np.uint8, count)
        array = array.reshape(shape) if native else array
        self.used, self._lease = array.nbytes, weakref.ref(array)
        tensor = torch.from_numpy(array)
        return tensor if native else tensor.view(dtype).view(tuple(shape))


_by_address: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


def block_of(tensor: torch.Tensor) -> Block | None:
    """Return the block that lent this tensor, or the tensor that it is a view of."""
    return _by_address.get(tensor.untyped_storage().data_ptr())


class Buffers:
    """Allocates tensors from reusable blocks. A block is reused only when no view of it is left."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[Block]] = {}
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_BUFFER_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Round up to a power of two, so that batches of varying size share blocks. Untouched pages
        # cost nothing.
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            blocks = self._blocks.setdefault(capacity, [])
            block = next((each for each in blocks if each.free), None)
            if block is None:
                blocks.append(block := self._allocate(capacity))
            tensor = block.lend(shape, dtype)
            self._trim(blocks)
        return tensor

    def _allocate(self, capacity: int) -> Block:
        # CUDA locks whole pages, so a block shares none with other memory.
        memory = torch.empty(capacity + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
        start = -memory.data_ptr() % mmap.PAGESIZE
        return Block(memory.numpy()[start : start + capacity])

    def _trim(self, blocks: list[Block]) -> None:
        """Drop surplus blocks, so that keeping many batches once does not hold memory for ever."""
        del blocks[:-_MAX_TRACKED_BLOCKS]
        for block in [each for each in blocks if each.free][_MAX_FREE_BLOCKS:]:
            blocks.remove(block)


class FreshBuffers(Buffers):
    """Allocates new memory every time. It is for single items, which callers tend to keep."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")
