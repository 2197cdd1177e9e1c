"""Moving batches to a device ahead of their use."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from shardyard_loaders.datasets.reader import Batch
from shardyard_loaders.workers.threads import single_threaded_executor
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
    batch: Batch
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
        self._executor = single_threaded_executor(1, "shardyard-device")

    def start(self, batch: Batch) -> Future[Moved]:
        return self._executor.submit(self._move, batch, self._device, self._stream)

    def finish(self, move: Future[Moved]) -> Batch:
        """Return the batch, safe to use on the caller's stream. The CPU waits for no CUDA copy."""
        batch, copied = move.result()
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Otherwise the side stream could reuse this memory while training still reads it.
            _map_tensors(lambda tensor: tensor.record_stream(stream), batch)
        return batch

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    @staticmethod
    def _move(batch: Batch, device: torch.device, stream: torch.cuda.Stream | None) -> Moved:
        if stream is None:
            return Moved(_map_tensors(lambda tensor: tensor.to(device), batch), None)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            # Pinning makes a copy, so the worker's buffer is free at once. torch reuses the pinned
            # memory only after the transfer from it has ended.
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
