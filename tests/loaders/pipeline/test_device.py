from types import SimpleNamespace

import torch

from shardyard_loaders.pipeline.device import _copy_pinned, _hand_over

CPU = torch.device("cpu")


def test_an_expanded_tensor_can_be_pinned(monkeypatch):
    def pin_memory(tensor):  # as torch's, which needs an accelerator
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    assert _copy_pinned(torch.arange(2).expand(2, 2), CPU).tolist() == [[0, 1], [0, 1]]


def test_a_sparse_tensor_is_copied_on_the_caller_s_stream():
    sparse = torch.eye(2).to_sparse()
    assert _copy_pinned(sparse, torch.device("meta")) is sparse
    assert _hand_over(sparse, SimpleNamespace(device=torch.device("meta"))).is_meta
