"""Run as a script: a training job that does one thing to its workers, or has it done to it."""

import json
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np

from shardyard_loaders import Images, Loader, Samples


def workers():
    return [child.pid for child in multiprocessing.active_children()]


def start_methods(folder):
    """Under each: a lambda, a `break`, a whole epoch, and the end."""
    seen = {}
    for method in ("fork", "spawn", "forkserver"):
        multiprocessing.set_start_method(method, force=True)
        dataset = Images(folder, size=96, transform=lambda x: x.rotate(np.random.rand() * 90))
        loader = Loader(dataset, 4, workers=1)
        for _ in loader:
            break
        sums = [int(batch["image"].sum()) for batch in loader]
        during = len(workers())
        del loader
        seen[method] = [sums, during, len(workers())]
    return seen


def stuck(folder):
    """Workers deep in a transform, and a parent that waits for them until it is signalled."""

    def transform(image):
        if multiprocessing.parent_process() and Path(folder, "hold").exists():
            time.sleep(600)
        return image

    loader = Loader(Images(folder, size=96, transform=transform), 4, workers=2)
    list(loader)
    Path(folder, "hold").touch()
    batches = iter(loader)
    print(json.dumps(workers()), flush=True)
    next(batches)


def large_batches(folder):
    """About 100 MB a batch."""
    with Loader(Images(folder, size=2048), 8, workers=1, steps_per_epoch=3) as loader:
        sizes = [batch["image"].nbytes for batch in loader]
    shm = os.statvfs("/dev/shm")
    return {"sizes": sizes, "shm": shm.f_blocks * shm.f_frsize}


def many_shards(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    dataset, seen = Samples(folder), {}
    for backend in ("processes", "threads"):
        with Loader(dataset, 50, workers=2, backend=backend) as loader:
            seen[backend] = sum(
                a == b.decode()
                for each in loader
                for a, b in zip(each["key"], each["txt"], strict=True)
            )
    # Nor may a caller who keeps every batch run out of descriptors.
    with Loader(Images(f"{folder}/images", size=112), 1, workers=1, steps_per_epoch=1100) as loader:
        seen["kept"] = len(list(loader))
    return seen


def private_memory(folder):
    """The tree's anonymous memory at each tenth of an epoch."""
    sizes, samples = [], 0
    with Loader(Samples(folder), 2000, workers=4, backend="processes") as loader:
        for step, batch in enumerate(loader, 1):
            samples += len(batch["key"])
            if step % (len(loader) // 10) == 0:
                sizes.append(sum(map(_anonymous_bytes, [os.getpid(), *workers()])))
    return {"sizes": sizes, "samples": samples}


def _anonymous_bytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(x.split()[1]) << 10 for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem")))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
