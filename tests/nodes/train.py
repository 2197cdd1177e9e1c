"""Run by torchrun: a training loop that resumes from its checkpoint, and logs each step's batch."""

import json
import os
import socket
import sys
import time
import warnings
import zlib
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from shardyard_loaders import Images, Loader
from shardyard_store.errors import UsageError

GLOBAL_BATCH, STEPS, SAVE_EVERY, CUT_AT = 12, 12, 3, 5


def make_loader(store, world_size, seed=7):
    images = Images("pets", "train", store=store, size=12, crop="random")
    return Loader(images, GLOBAL_BATCH // world_size, seed=seed, workers=1)


def batches(loader):
    """Each batch's keys with a checksum of their pixels, epoch after epoch."""
    while True:
        for batch in loader:
            samples = zip(batch["key"], batch["image"].numpy(), strict=True)
            yield [[key, zlib.crc32(pixels.tobytes())] for key, pixels in samples]


def wait_for_peers(shared, step):
    """After the cut, node1's rank fails, and node2's hangs as it would under NCCL.

    torchrun counts the first restart and not the second, so the nodes' counts come to differ.
    """
    after_cut = step == CUT_AT and dist.get_world_size() == 3
    if after_cut:
        (shared / f"{socket.gethostname()}.paused").touch()
        while not (shared / "cut").exists():
            time.sleep(0.05)
    try:
        dist.all_reduce(torch.ones(1), async_op=True).wait(
            timedelta(seconds=2 if after_cut else 200)
        )
    except RuntimeError:
        if socket.gethostname() == "node1":
            os._exit(1)
        time.sleep(400)


def main(store, shared):
    warnings.filterwarnings("error", "Only .* ranks have made this loader")
    # torchrun keeps its store over a restart, where gloo may find a dead rank's address and fail.
    keys, rank, world_size = next(dist.rendezvous("env://"))
    keys = dist.PrefixStore(f"{world_size} ranks", keys)
    dist.init_process_group("gloo", store=keys, rank=rank, world_size=world_size)
    loader, start, checkpoint = make_loader(store, world_size), 0, shared / "checkpoint.json"
    if checkpoint.exists():
        start, state = json.loads(checkpoint.read_text())
        loader.load_state_dict(state)
    for step, batch in zip(range(start, STEPS), batches(loader), strict=False):
        wait_for_peers(shared, step)
        (shared / f"{world_size}-{step}-{rank}.batch").write_text(json.dumps(batch))
        if rank == 0 and (step + 1) % SAVE_EVERY == 0:
            checkpoint.write_text(json.dumps([step + 1, loader.state_dict()]))
    odd = make_loader(store, world_size, seed=rank)
    dist.barrier()
    try:
        next(iter(odd))
    except UsageError as error:
        print(f"restart {os.environ['TORCHELASTIC_RESTART_COUNT']}: {error}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
