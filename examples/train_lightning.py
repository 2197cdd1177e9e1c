"""Train with Lightning, which itself sets the loader's epoch, and saves and restores its state.

torchrun --nproc-per-node 2 examples/train_lightning.py digits checkpoints --stop-after 5
torchrun --nproc-per-node 2 examples/train_lightning.py digits checkpoints
"""

import argparse
import os
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from shardyard_loaders import Images, Loader


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, classes))

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch["image"]), batch["label"])
        rank, epoch = self.global_rank, self.current_epoch
        print(f"rank {rank} epoch {epoch} loss {loss:.3f} from {batch['key'][0]}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def train(data: str, folder: Path, epochs: int, global_batch: int, stop_after: int | None) -> None:
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
        max_epochs=epochs,
        max_steps=stop_after or -1,
        callbacks=[
            ModelCheckpoint(folder, "last", every_n_train_steps=1, enable_version_counter=False)
        ],
        logger=False,
        enable_progress_bar=False,
    )
    dataset = Images(data, size=8, dtype=torch.float32)
    # The loader finds its rank once Lightning has started the process group.
    loader = Loader(dataset, global_batch // trainer.world_size, seed=0)
    checkpoint = folder / "last.ckpt"
    resume = checkpoint if checkpoint.exists() else None
    trainer.fit(Classifier(len(dataset.classes)), loader, ckpt_path=resume)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", help="a release (NAME or NAME@VERSION), or a path to labelled images"
    )
    parser.add_argument("folder", type=Path, help="the folder for the checkpoint")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--global-batch", type=int, default=64)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    train(**vars(parser.parse_args()))
