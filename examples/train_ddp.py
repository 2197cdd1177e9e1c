"""Train with DistributedDataParallel, resumable at any step and on any number of ranks.

torchrun --nproc-per-node 2 examples/train_ddp.py digits checkpoints --stop-after 5
torchrun --nproc-per-node 4 examples/train_ddp.py digits checkpoints
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardyard_loaders import Images, Loader


def train(data: str, folder: Path, epochs: int, global_batch: int, stop_after: int | None) -> None:
    # The standard recipe for classifiers. On ImageNet, take size=224 and a real model.
    dataset = Images(
        data,
        size=8,
        crop="random_resized",
        interpolation="bilinear",
        flip=True,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        dtype=torch.float32,
    )
    # The rank and the world size come from the process group.
    loader = Loader(dataset, global_batch // dist.get_world_size(), seed=0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, len(dataset.classes)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = folder / "last.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    ddp_model = DistributedDataParallel(model)

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.cross_entropy(ddp_model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"rank {dist.get_rank()} epoch {epoch} loss {loss:.3f} from {batch['key'][0]}")
            if dist.get_rank() == 0:  # the loader's state is the same on every rank
                folder.mkdir(parents=True, exist_ok=True)
                torch.save({name: p.state_dict() for name, p in parts.items()}, folder / "draft")
                (folder / "draft").replace(checkpoint)
            if loader.stats.batches == stop_after:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", help="a release (NAME or NAME@VERSION), or a path to labelled images"
    )
    parser.add_argument("folder", type=Path, help="the folder for the checkpoint")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--global-batch", type=int, default=64)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
