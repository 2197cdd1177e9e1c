"""Moving batches to a device ahead of their use."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from shardyard_loaders.datasets.base import Batch
from shardyard_loaders.workers.threads import single_threaded_executor
from shardyard_store.errors import UsageError


def parse_device(given: torch.device | str | int | None) -> torch.device | None:
    """None where batches stay as they are read."""
    if given is None:
        return None
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={given!r} names no device: {error}") from error
    # Counting does not start CUDA, which is better done after the workers are forked.
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"device={given!r}, but torch sees {count} CUDA devices. "
            "Check CUDA_VISIBLE_DEVICES and the build of torch, or leave `device` out."
        )
    return None if device.type == "cpu" else device


class Moved(NamedTuple):
    batch: Batch
    copied: torch.cuda.Event | None


class Mover:
    """Copies in a thread of its own and, for CUDA, from pinned memory on a side stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":
            # Each thread has its own current device, and it is the caller's that is meant.
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._device = device
        self._executor = single_threaded_executor(1, "shardyard-device")

    def start(self, batch: Batch) -> Future[Moved]:
        return self._executor.submit(self._move, batch, self._device, self._stream)

    def finish(self, move: Future[Moved]) -> Batch:
        """The batch, safe to use on the caller's current stream. The CPU waits for no copy."""
        batch, copied = move.result()
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Else the side stream could be given this memory again while training still reads it.
            _map_tensors(lambda tensor: tensor.record_stream(stream), batch)
        return batch

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    @staticmethod
    def _move(batch: Batch, device: torch.device, stream: torch.cuda.Stream | None) -> Moved:
        if stream is None:
            return Moved(_map_tensors(lambda tensor: tensor.to(device), batch), None)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            # Pinning copies, which frees the worker's buffer at once. torch recycles the pinned
            # memory, and not before the transfer from it has ended.
            moved = _map_tensors(lambda t: t.pin_memory().to(device, non_blocking=True), batch)
            return Moved(moved, stream.record_event())


def _map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _map_tensors(function, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, each) for each in value)
    return value
