"""Run under torchrun, with NCCL. All ranks use the first GPU, so only one may communicate."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from shardyard_loaders import Images, Loader
from shardyard_store import ShardyardError
from tests.loaders.rank_scenarios import learn, new_model


def train(tars):
    dataset, weights = Images(tars, size=6, crop="random", flip=True), []
    for device in ("cpu", "cuda"):
        model, optimizer = new_model()
        shared = model.to(device)
        if device == "cuda":
            shared = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0])
        with Loader(dataset, 4, workers=2, steps_per_epoch=20, device=device) as loader:
            for batch in loader:
                learn(shared, optimizer, batch)
        weights.append(model[1].weight.cpu())
    torch.testing.assert_close(*weights)
    assert not torch.allclose(weights[0], new_model()[0][1].weight)


def disagree(tars):
    assert len(next(iter(Loader(Images(tars), 2, workers=1, device="cuda")))["image"]) == 2
    with pytest.raises(ShardyardError, match="loaders differ"):
        next(iter(Loader(Images(tars), 2, seed=dist.get_rank(), device="cuda")))


if __name__ == "__main__":
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    dist.init_process_group("nccl")
    globals()[sys.argv[1]](sys.argv[2])
    print("as expected")
    dist.destroy_process_group()
