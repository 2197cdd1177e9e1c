"""Moving batches to a device ahead of their use."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch

from shardyard_loaders.datasets.collate import is_plain
from shardyard_loaders.datasets.deferred import CopyToDevice
from shardyard_loaders.pipeline.nesting import map_tensors
from shardyard_loaders.pipeline.registration import InFlight, Registrations, wants_registration
from shardyard_loaders.workers.threads import TorchThreads
from shardyard_store.errors import UsageError


def parse_device(given: torch.device | str | int | None) -> torch.device | None:
    """Validate the `device` argument."""
    if given is None:
        return None
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={given!r} names no device: {error}") from error
    # Counting devices does not initialise CUDA, which should happen after the workers are forked.
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"device={given!r}, but torch sees {count} CUDA devices. "
            "Check CUDA_VISIBLE_DEVICES and the build of torch, or leave `device` out."
        )
    return device


def with_index(device: torch.device) -> torch.device:
    """Each thread has its own current CUDA device, so look up the caller's."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


class Moved(NamedTuple):
    batch: Any
    copied: torch.cuda.Event | None
    """Marks the end of the copy on the side stream. None for a device other than CUDA."""


class Mover:
    """Copies batches, and computes their deferred fields, in its own thread.

    For CUDA it uses page-locked memory and a side stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device = with_index(device)
        self._stream = None
        self._move: Callable[[Any], Moved] = partial(_move_plainly, device=device)
        self._close_transfer: Callable[[], object] = lambda: None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._move = transfer = _CudaTransfer(device, self._stream)
            self._close_transfer = closer = weakref.finalize(self, transfer.close, os.getpid())
            closer.atexit = False
        self._thread = TorchThreads(1, "shardyard-device")

    def start(self, batch: Any) -> Future[Moved]:
        return self._thread.submit(partial(self._move, batch))

    def finish(self, move: Future[Moved]) -> Any:
        """Return the batch, safe to use on the caller's stream. The CPU waits for no CUDA copy."""
        batch, copied = move.result()
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Otherwise the side stream could reuse this memory while training still reads it.
            batch = map_tensors(partial(_hand_over, stream=stream), batch)
        return batch

    def close(self) -> None:
        self._thread.close()
        self._close_transfer()


def _move_plainly(batch: Any, device: torch.device) -> Moved:
    return Moved(_on_device(batch, device, lambda tensor: tensor.to(device)), None)


def _on_device(batch: Any, device: torch.device, copy: CopyToDevice) -> Any:
    def move(value: Any) -> Any:
        return copy(value) if isinstance(value, torch.Tensor) else value.compute(device, copy)

    return map_tensors(move, batch)


class _CudaTransfer:
    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self._device = device
        self._stream = stream
        self._registrations = Registrations() if wants_registration() else None
        self._in_flight = InFlight()

    def __call__(self, batch: Any) -> Moved:
        sources: list[object] = []
        """What the stream reads from the workers' buffers."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if (
                self._registrations
                and is_plain(tensor)
                and (block := self._registrations.register(tensor))
            ):
                sources.append((tensor, block))
                return tensor.to(self._device, non_blocking=True)
            return _copy_pinned(tensor, self._device)

        def move(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                sources.append(value)  # a decoder may read its bytes after the call has returned
            return _on_device(value, self._device, copy)

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                moved = map_tensors(move, batch)
            finally:
                copied = self._stream.record_event()
                if sources:
                    self._in_flight.hold(copied, sources)
        return Moved(moved, copied)

    def close(self, owner_pid: int) -> None:
        if os.getpid() == owner_pid:
            self._in_flight.close()
            if self._registrations:
                self._registrations.close()


def _copy_pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not _is_dense(tensor):
        return tensor
    if 0 in tensor.stride():  # pinning keeps the strides, and cannot write to those of `expand`
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # Pinning makes a copy, so the worker's buffer is free at once. torch reuses the pinned memory
    # only after the transfer from it has ended.
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def _hand_over(tensor: torch.Tensor, stream: torch.cuda.Stream) -> torch.Tensor:
    if not _is_dense(tensor):
        return tensor.to(stream.device)
    tensor.record_stream(stream)
    return tensor


def _is_dense(tensor: torch.Tensor) -> bool:
    """Only dense tensors have `record_stream`. Others are copied on the caller's stream."""
    return tensor.layout == torch.strided and not tensor.is_nested
