"""Run under torchrun: many scenarios in one launch, each rank writing what it saw to a file."""

import hashlib
import json
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from shardyard_loaders import Images, Loader, Mix, SkipSample, ranks
from shardyard_store import ShardyardError

GLOBAL_BATCH, EPOCHS = 8, 3


def mixed_loader(root, batch_size, **options):
    a = Images(root / "uneven", size=6, crop="random", flip=True, limit=40)
    b = Images(root / "21", size=6, crop="random", dtype=torch.float32)
    return Loader(Mix({"a": (a, 1), "b": (b, 1)}), batch_size, seed=7, **options)


def caption(item):
    if random.random() < 0.1:
        raise SkipSample
    return item | {"text": "ab"[: random.randint(1, 2)] + f"{torch.rand(()):.3f}"}


def tokenise(items):
    tokens = [torch.tensor(list(item["text"].encode())) for item in items]
    images = torch.stack([item["image"] for item in items])
    return [item["key"] for item in items], images, pad_sequence(tokens, batch_first=True)


def bucketed_loader(root, batch_size, **options):
    dataset = Images(root / "shapes", buckets=[(4, 8), (6, 6), (8, 4)], crop="random", flip=True)
    options |= {"drop_last": False, "collate_fn": tokenise}
    return Loader(dataset.map(caption), batch_size, seed=7, **options)


def bucketed_digests(batch):
    return [
        [key, list(image.shape), image.flatten().tolist(), tokens[tokens > 0].tolist()]
        for key, image, tokens in zip(*batch, strict=True)
    ]


def digests(batch):
    return [
        [batch["source"], key, hashlib.sha256(image.numpy().tobytes()).hexdigest()]
        for key, image in zip(batch["key"], batch["image"], strict=True)
    ]


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 6 * 6, 1))
    return model, torch.optim.SGD(model.parameters(), lr=1e-6)


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    (model(batch["image"].float())[:, 0] - batch["label"]).square().mean().backward()
    optimizer.step()


def reduced_in_every_step(dataset, batch_size, **options):
    """If ranks took different numbers of steps, this would hang."""
    keys, total = [], 0
    with Loader(dataset, batch_size, workers=2, **options) as loader:
        for batch in loader:
            keys.append(batch["key"])
            dist.all_reduce(labels := batch["label"].sum())
            total += int(labels)
        return {"keys": keys, "len": len(loader), "label_sum": total}


def disagreement(dataset, **options):
    try:
        next(iter(Loader(dataset, 1, workers=0, **options)))
    except ShardyardError as error:
        return str(error)


def resumed(dataset, rank, loading):
    """Rank 0 looks at a batch first. Then the ranks in `loading` load a state, and all train."""
    loader = Loader(dataset, 1, workers=0)
    start = loader.state_dict()
    loader.set_epoch(3)
    later = loader.state_dict()
    loader.load_state_dict(start)
    if rank == 0:
        next(iter(loader))
    if rank in loading:
        loader.load_state_dict(later)
    next(batches := iter(loader))
    dist.barrier()
    try:
        next(batches)
    except ShardyardError as error:
        return str(error)
    finally:
        dist.barrier()


def short_scenarios(root, rank):
    seen = {
        "ten, training": reduced_in_every_step(Images(root / "10"), 1),
        "ten, evaluation": reduced_in_every_step(Images(root / "10"), 2, shuffle=False),
        "uneven": reduced_in_every_step(Images(root / "uneven"), 8),
        "21": reduced_in_every_step(Images(root / "21"), 4, shuffle=False),
        "3": reduced_in_every_step(Images(root / "21", limit=3), 4, shuffle=False),
        "versions": disagreement(Images(root / ("10" if rank == 1 else "21"))),
        "seeds": disagreement(Images(root / "21"), seed=rank),
        "weights": disagreement(
            Mix({n: (Images(root / "21"), 1 + rank * (n == "a")) for n in "ab"})
        ),
        "exclude": disagreement(Images(root / "21"), exclude=["0001"] * rank),
        "one resumed": resumed(Images(root / "21"), rank, loading=[0]),
        "all resumed": resumed(Images(root / "21"), rank, loading=range(4)),
    }
    shared = Loader(Images(root / "21"), 1, workers=0)
    if rank == 0:  # neither may wait for the others
        seen["peek"] = next(iter(shared))["key"]
        seen["alone"] = len(list(Loader(Images(root / "21"), 1, rank=0, world_size=1, workers=0)))
    dist.barrier()
    ranks._GATHER_TIMEOUT = 0.1
    if rank == 0:
        with warnings.catch_warnings(record=True) as caught:
            next(iter(Loader(Images(root / "21"), 1, workers=0)))
        seen["lonely"] = str(caught[0].message)
    dist.barrier()
    if rank != 0:  # they come late, and still compare
        seen["late"] = disagreement(Images(root / "10"))
    ranks._GATHER_TIMEOUT = 60
    return seen


def train(root, out, rank, world_size, kill_after):
    loader = mixed_loader(root, GLOBAL_BATCH // world_size, workers=4 // world_size)
    buckets = bucketed_loader(root, GLOBAL_BATCH // world_size, workers=1)
    model, optimizer = new_model()
    if (root / "checkpoint.pt").exists():
        checkpoint = torch.load(root / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
        buckets.load_state_dict(checkpoint["buckets"])
    bucketed = (batch for _ in range(EPOCHS) for batch in buckets)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            learn(shared, optimizer, batch)
            with open(out / f"steps{rank}.jsonl", "a") as file:
                print(json.dumps([digests(batch), loader.state_dict()]), file=file)
            with open(out / f"buckets{rank}.jsonl", "a") as file:
                print(
                    json.dumps([bucketed_digests(next(bucketed)), buckets.state_dict()]), file=file
                )
            if rank == 0:
                checkpoint = {"model": model.state_dict(), "loader": loader.state_dict()}
                checkpoint["buckets"] = buckets.state_dict()
                torch.save(checkpoint, root / "checkpoint.pt")
            dist.barrier()
            if loader.stats.batches == kill_after:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root, rank, world_size = Path(sys.argv[1]), dist.get_rank(), dist.get_world_size()
    out = root / f"on{world_size}"
    out.mkdir(exist_ok=True)
    (out / f"{rank}.json").write_text(json.dumps(short_scenarios(root, rank)))
    train(root, out, rank, world_size, kill_after=int(sys.argv[2]))
    dist.destroy_process_group()
