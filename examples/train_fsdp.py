"""Train with FSDP2, and save the model and the loader with torch.distributed.checkpoint.

torchrun --nproc-per-node 2 examples/train_fsdp.py digits checkpoints --stop-after 5
torchrun --nproc-per-node 4 examples/train_fsdp.py digits checkpoints
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shardyard_loaders import Images, Loader


def train(data: str, folder: Path, epochs: int, global_batch: int, stop_after: int | None) -> None:
    dataset = Images(data, size=8, dtype=torch.float32)
    loader = Loader(dataset, global_batch // dist.get_world_size(), seed=0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, len(dataset.classes)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def checkpoint() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}  # the loader as it is

    # A checkpoint is complete once it has its `.metadata`.
    step = max((int(each.parent.name) for each in folder.glob("*/.metadata")), default=0)
    if step:
        load(saved := checkpoint(), checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"rank {dist.get_rank()} epoch {epoch} loss {loss:.3f} from {batch['key'][0]}")
            step += 1
            save(checkpoint(), checkpoint_id=folder / str(step))
            if step == stop_after:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", help="a release (NAME or NAME@VERSION), or a path to labelled images"
    )
    parser.add_argument("folder", type=Path, help="the folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--global-batch", type=int, default=64)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
