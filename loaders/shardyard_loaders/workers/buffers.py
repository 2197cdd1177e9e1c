"""Memory for batches. It is used again, since page faults can cost more than filling it does."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

SMALL = 1 << 15
"""Below this many bytes the allocator recycles well enough, and a copy is cheap."""

_TRACKED = 64
_SPARE = 3
_NATIVE = {torch.uint8: np.uint8, torch.float32: np.float32}


class Block:
    """Memory that is lent to one tensor at a time."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.used = 0
        self._lease: weakref.ref[Any] | None = None

    @property
    def free(self) -> bool:
        return self._lease is None or self._lease() is None

    def lend(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Its first bytes. The block is free again once the tensor and all its views are gone.

        A tensor's storage keeps the array that it was made from alive, and every view of the
        tensor, in torch or in NumPy, keeps the storage alive.
        """
        # NumPy shapes it, since each view in torch costs as much as reading a small sample.
        native = _NATIVE.get(dtype)
        count = math.prod(shape) * (1 if native else dtype.itemsize)
        array = np.frombuffer(self.memory, native or np.uint8, count)
        array = array.reshape(shape) if native else array
        self.used, self._lease = array.nbytes, weakref.ref(array)
        tensor = torch.from_numpy(array)
        return tensor if native else tensor.view(dtype).view(tuple(shape))


class Buffers:
    """Hands out tensors whose memory is recycled, but never while anybody holds a view of it."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[Block]] = {}
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Batches of varying size share a power of two. Pages that are never touched cost nothing.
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
        return Block(torch.empty(capacity, dtype=torch.uint8, device="cpu").numpy())

    def _trim(self, blocks: list[Block]) -> None:
        """Forget blocks, so that a caller who once kept many batches does not pay for ever."""
        del blocks[:-_TRACKED]
        for block in [each for each in blocks if each.free][_SPARE:]:
            blocks.remove(block)


class FreshBuffers(Buffers):
    """For single items, which callers tend to keep."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")
