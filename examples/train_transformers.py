"""Train with Hugging Face's Trainer, which resumes the loader at the exact step.

torchrun --nproc-per-node 2 examples/train_transformers.py digits checkpoints --stop-after 5
torchrun --nproc-per-node 4 examples/train_transformers.py digits checkpoints
"""

import argparse
import gc
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainingArguments

from shardyard_loaders import Images, Loader


def collate(items: list[dict[str, Any]]) -> dict[str, Any]:
    """Give the fields the names of the model's arguments. This runs in the workers."""
    return {
        "pixel_values": torch.stack([item["image"] for item in items]),
        "labels": torch.stack([item["label"] for item in items]),
        "key": [item["key"] for item in items],
    }


class Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(3 * 8 * 8, classes)

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> Any:
        logits = self.linear(pixel_values.flatten(1))
        return {"loss": nn.functional.cross_entropy(logits, labels)}


class ExactTrainer(Trainer):
    global_batch: int
    stop_after: int | None

    def get_train_dataloader(self) -> Any:
        """This is all that the Trainer needs. It sets the epoch, and skips to the saved step."""
        batch_size = self.global_batch // self.args.world_size
        return Loader(self.train_dataset, batch_size, seed=self.args.seed, collate_fn=collate)

    def training_step(self, model: Any, inputs: dict[str, Any], *others: Any) -> torch.Tensor:
        keys = inputs.pop("key")
        loss = super().training_step(model, inputs, *others)
        rank, epoch = self.args.process_index, int(self.state.epoch or 0)
        print(f"rank {rank} epoch {epoch} loss {loss:.3f} from {keys[0]}")
        self.control.should_training_stop = self.state.global_step + 1 == self.stop_after
        return loss


def train(data: str, folder: Path, epochs: int, global_batch: int, stop_after: int | None) -> None:
    dataset = Images(data, size=8, dtype=torch.float32)
    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=epochs,
        learning_rate=1e-2,
        seed=0,
        save_steps=1,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = ExactTrainer(Classifier(len(dataset.classes)), arguments, train_dataset=dataset)
    trainer.global_batch, trainer.stop_after = global_batch, stop_after
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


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
    if dist.is_initialized():
        gc.collect()  # free the Trainer's DDP model first: it must not outlive its process group
        dist.destroy_process_group()
