"""Train with Accelerate. `prepare` leaves the loader as is; once registered, it is checkpointed.

torchrun --nproc-per-node 2 examples/train_accelerate.py digits checkpoints --stop-after 5
torchrun --nproc-per-node 2 examples/train_accelerate.py digits checkpoints
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from shardyard_loaders import Images, Loader


def train(
    accelerator: Accelerator,
    data: str,
    folder: Path,
    epochs: int,
    global_batch: int,
    stop_after: int | None,
) -> None:
    dataset = Images(data, size=8, dtype=torch.float32)
    batch_size = global_batch // accelerator.num_processes
    loader = Loader(dataset, batch_size, seed=0, device=accelerator.device)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, len(dataset.classes)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if (folder / "last").exists():
        accelerator.load_state(folder / "last")

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            rank = accelerator.process_index
            print(f"rank {rank} epoch {epoch} loss {loss:.3f} from {batch['key'][0]}")
            accelerator.save_state(folder / "last")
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
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(accelerator, **vars(arguments))
    accelerator.end_training()
