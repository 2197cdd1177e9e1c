"""Page-locking the workers' buffers, so that a GPU copies from them with no copy on the host."""

import os
import weakref
from collections import deque
from typing import Any

import torch

from shardyard_loaders.workers.buffers import Block, block_of
from shardyard_store.errors import UsageError

TRANSFER_VARIABLE = "SHARDYARD_TRANSFER"
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every CUDA context
_MAX_IN_FLIGHT = 2


def wants_registration() -> bool:
    if (value := os.environ.get(TRANSFER_VARIABLE) or "pinned") not in ("pinned", "registered"):
        raise UsageError(f"{TRANSFER_VARIABLE} must be 'pinned' or 'registered', not {value!r}.")
    return value == "registered"


class Registrations:
    """The blocks that are registered with CUDA. One that is dropped is unregistered first."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[Block, tuple[int, Any]] = (
            weakref.WeakKeyDictionary()
        )
        """Each block's registered bytes, and the function that unregisters them."""

    def register(self, tensor: torch.Tensor) -> Block | None:
        """Register the block that holds a tensor, unless it is already. None if there is none."""
        if (block := block_of(tensor)) is None:
            return None
        size, unregister = self._blocks.get(block, (0, None))
        if size < block.used:
            # A block's unused pages cost nothing until they are locked, so lock all of it only if
            # its batches vary in size.
            size = len(block.memory) if unregister else block.used
            if unregister:
                unregister()
            cudart: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            if code := int(cudart.cudaHostRegister(block.address, size, _PORTABLE)):
                raise UsageError(
                    f"CUDA could not lock a buffer of {size:,} bytes (error {code}). "
                    f"Lower `workers`, or unset {TRANSFER_VARIABLE}."
                )
            unregister = weakref.finalize(
                block, _unregister, block.address, block.memory, os.getpid()
            )
            unregister.atexit = False  # CUDA may be gone by then
            self._blocks[block] = size, unregister
        return block

    def close(self) -> None:
        for _, unregister in list(self._blocks.values()):
            unregister()
        self._blocks.clear()


def _unregister(address: int, memory: object, owner_pid: int) -> None:
    """Unregister a block. The reference to `memory` keeps it mapped until then."""
    if os.getpid() == owner_pid:
        torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


class InFlight:
    """Keeps what a stream still reads from the host, so that no worker fills that memory again."""

    def __init__(self) -> None:
        self._held: deque[tuple[Any, object]] = deque()

    def hold(self, event: Any, sources: object) -> None:
        """Keep `sources` until the CUDA event has passed. Too many transfers make it wait."""
        self._held.append((event, sources))
        while self._held and (len(self._held) > _MAX_IN_FLIGHT or self._held[0][0].query()):
            self._release_oldest()

    def close(self) -> None:
        while self._held:
            self._release_oldest()

    def _release_oldest(self) -> None:
        self._held[0][0].synchronize()
        self._held.popleft()
