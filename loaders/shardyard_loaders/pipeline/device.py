"""Moving batches to a device ahead of their use."""

from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch

from shardyard_loaders.pipeline.nesting import map_tensors
from shardyard_loaders.workers.threads import TorchThreads
from shardyard_store.errors import UsageError


def parse_device(given: torch.device | str | int | None) -> torch.device | None:
    """Validate the `device` argument. Return None if batches stay on the CPU."""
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
    return None if device.type == "cpu" else device


class Moved(NamedTuple):
    batch: Any
    copied: torch.cuda.Event | None
    """Marks the end of the copy on the side stream. None for a device other than CUDA."""


class Mover:
    """Copies batches in its own thread. For CUDA it uses pinned memory and a side stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":
            # Each thread has its own current device, so look up the caller's now.
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._device = device
        self._thread = TorchThreads(1, "shardyard-device")

    def start(self, batch: Any) -> Future[Moved]:
        return self._thread.submit(partial(self._move, batch, self._device, self._stream))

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

    @staticmethod
    def _move(batch: Any, device: torch.device, stream: torch.cuda.Stream | None) -> Moved:
        if stream is None:
            return Moved(map_tensors(lambda tensor: tensor.to(device), batch), None)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            moved = map_tensors(partial(_copy_pinned, device=device), batch)
            return Moved(moved, stream.record_event())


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
