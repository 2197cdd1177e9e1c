"""The loader's CUDA transfer, on a stand-in for CUDA's runtime. `test_cuda` runs it on a GPU."""

import ctypes
import gc
import mmap
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from shardyard_loaders import Images, Loader
from shardyard_loaders.pipeline.registration import TRANSFER_VARIABLE, Registrations
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store import ShardyardError

_ALREADY_REGISTERED, _NOT_REGISTERED, _NO_MEMORY = 712, 713, 2


class Runtime:
    """As CUDA's manual describes it, with a stream that copies only when it is waited for."""

    def __init__(self):
        self.locked, self.queue, self.faults = {}, [], []
        self.registrations = self.direct = self.most_queued = 0
        self.full = False

    def cudaHostRegister(self, address, size, flags):
        pages = set(range(address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE + 1))
        if any(pages & taken for _, taken in self.locked.values()):
            return _ALREADY_REGISTERED
        if not self.full:
            self.locked[address] = size, pages
            self.registrations += 1
        return _NO_MEMORY if self.full else 0

    def cudaHostUnregister(self, address):
        ctypes.string_at(address, 1)  # it must still be mapped
        return 0 if self.locked.pop(address, None) else _NOT_REGISTERED

    def is_locked(self, address, size):
        return any(at <= address <= at + n - size for at, (n, _) in self.locked.items())

    def copy(self, tensor, device, non_blocking=False):
        address, size = tensor.data_ptr(), tensor.nbytes
        if self.is_locked(address, size):
            self.direct += 1
            self.queue.append((address, ctypes.string_at(address, size)))
            self.most_queued = max(self.most_queued, len(self.queue))
        return tensor.clone()

    def record_event(self):
        end = self.direct

        def synchronize():
            while self.direct - len(self.queue) < end:
                address, content = self.queue.pop(0)
                size = len(content)
                if not self.is_locked(address, size) or ctypes.string_at(address, size) != content:
                    self.faults.append(address)

        return SimpleNamespace(query=lambda: False, synchronize=synchronize)


@pytest.fixture
def cuda(monkeypatch):
    runtime = Runtime()
    for name, value in {
        "cudart": lambda: runtime,
        "device_count": lambda: 1,
        "Stream": lambda device: runtime,
        "device": nullcontext,
        "stream": nullcontext,
        "current_stream": lambda device: SimpleNamespace(wait_event=id),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: runtime.copy(*a, **k))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    return runtime


@pytest.mark.parametrize(("workers", "backend"), [(0, None), (2, "threads"), (2, "processes")])
def test_a_buffer_is_registered_once_and_not_filled_during_its_copy(
    tars, cuda, monkeypatch, workers, backend
):
    monkeypatch.setenv(TRANSFER_VARIABLE, "registered")
    dataset, steps = Images(tars, size=64, crop="random", flip=True), {"steps_per_epoch": 60}
    expected = Loader(dataset, 4, workers=0, **steps)
    with Loader(dataset, 4, workers=workers, backend=backend, device=0, **steps) as loader:
        for found, batch in zip(loader, expected, strict=True):
            assert torch.equal(found["image"], batch["image"])
    assert (cuda.direct, cuda.most_queued) == (60, 3)
    assert cuda.registrations < 20
    assert (cuda.faults, cuda.queue, cuda.locked) == ([], [], {})


def test_by_default_nothing_is_registered(tars, cuda):
    assert len(list(Loader(Images(tars, size=64), 4, workers=0, device=0))) == 5
    assert cuda.registrations == 0


def test_a_block_is_locked_as_far_as_it_is_used_and_unlocked_when_it_is_dropped(cuda):
    buffers, registrations = Buffers(), Registrations()
    for size, locked in ((40_000, 40_000), (35_000, 40_000), (50_000, 65_536), (60_000, 65_536)):
        assert registrations.register(buffers.empty([size], torch.uint8)[100:])
        assert [each for each, _ in cuda.locked.values()] == [locked]
    assert registrations.register(torch.empty(40_000)) is None
    del buffers
    gc.collect()
    assert (cuda.registrations, cuda.locked) == (2, {})


@pytest.mark.parametrize(
    ("value", "message"), [("yes", "must be 'pinned' or"), ("registered", "could not lock")]
)
def test_failures_are_explained(tars, cuda, monkeypatch, value, message):
    monkeypatch.setenv(TRANSFER_VARIABLE, value)
    cuda.full = True
    with pytest.raises(ShardyardError, match=message):
        next(iter(Loader(Images(tars, size=64), 4, workers=0, device=0)))
