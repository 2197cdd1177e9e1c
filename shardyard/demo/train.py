"""Train a small classifier on the digits, joined with their latents. Run it under torchrun."""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardyard_loaders import Images, Join, Loader, Posteriors

EPOCHS = 10
LATENTS = "digit_latents"
_FEATURES = 3 * 8 * 8 + 2 * 2 * 2


def _open(ref: str, split: str, store: str) -> Join:
    """Pair each image with its own latent, by key."""
    images = Images(ref, split=split, store=store, dtype=torch.float32)
    return Join({"digit": images, "vae": Posteriors(LATENTS, split=split, store=store)})


def _features(batch: dict[str, Any]) -> torch.Tensor:
    return torch.cat([batch["digit"]["image"].flatten(1), batch["vae"]["latent"].flatten(1)], dim=1)


def train(ref: str, store: str) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(_FEATURES, 128), nn.ReLU(), nn.Linear(128, 10))
    ddp_model = DistributedDataParallel(model)
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    digits = _open(ref, "train", store)
    with Loader(digits, batch_size=32, seed=0) as loader:
        for epoch in range(EPOCHS):
            loader.set_epoch(epoch)
            total = torch.zeros(())
            for batch in loader:
                logits = ddp_model(_features(batch))
                loss = nn.functional.cross_entropy(logits, batch["digit"]["label"])
                optimiser.zero_grad()
                torch.autograd.backward(loss)
                optimiser.step()
                total += loss.detach()
            dist.all_reduce(total)
            _print_on_rank_0(
                f"epoch {epoch + 1}: loss {total / len(loader) / dist.get_world_size():.3f}"
            )
    return model


@torch.no_grad()
def evaluate(model: nn.Module, ref: str, store: str) -> None:
    digits = _open(ref, "test", store)
    results: list[tuple[str, bool]] = []
    with Loader(digits, batch_size=32, shuffle=False) as loader:
        for batch in loader:
            is_correct = model(_features(batch)).argmax(dim=1) == batch["digit"]["label"]
            results += zip(batch["key"], is_correct.tolist(), strict=True)
    ranks: list[list[tuple[str, bool]]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(ranks, results)
    seen = [sample for rank in ranks for sample in rank]
    if not len(seen) == len(dict(seen)) == len(digits):
        raise SystemExit(
            f"Saw {len(seen)} test samples, {len(dict(seen))} distinct, of {len(digits)}."
        )
    correct = sum(is_correct for _, is_correct in seen)
    _print_on_rank_0(
        f"test accuracy {correct / len(seen):.1%}: {correct} of {len(seen)} samples, "
        f"each counted once, on {len(ranks)} ranks"
    )


def _print_on_rank_0(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ref", "store", "init_method"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", arguments.init_method, rank=rank, world_size=world_size)
    evaluate(train(arguments.ref, arguments.store), arguments.ref, arguments.store)
    dist.destroy_process_group()
