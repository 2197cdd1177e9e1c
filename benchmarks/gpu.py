"""The standard recipe on a GPU: decoding beside the bare decoder, and feeding a ResNet-18.

`--device cpu --batch 8 --steps 2 --rounds 1 --workers 1` tries it out with no GPU.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, cycle, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from torch import nn

from benchmarks import harness, photos
from benchmarks import image_contenders as others
from benchmarks.harness import Contender, Target
from benchmarks.image_contenders import CROP, MEAN, RECIPE, STD
from benchmarks.images import Bench
from shardyard_loaders import Loader
from shardyard_loaders.datasets.images.crops import RandomResized
from shardyard_loaders.datasets.images.device_decoder import DeviceDecoder
from shardyard_loaders.datasets.images.preprocessing import RATIO, SCALE
from shardyard_loaders.pipeline.device import with_index
from shardyard_loaders.pipeline.registration import TRANSFER_VARIABLE

RESIDENT, DECODED, BARE = "a batch that stays there", '`decode="gpu"`', "its decoder, bare"
_DECODING_CORES = 4

Batches = Iterator[torch.Tensor]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3)
        self.layers = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.layers(features) + self.shortcut(features))


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )


def training(batches: Batches, steps: int, device: torch.device) -> Contender:
    model = resnet18().to(device, torch.bfloat16).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def run() -> int:
        samples = 0
        for images in islice(batches, steps):
            images = images.to(device, non_blocking=True)
            images = images.to(torch.bfloat16, memory_format=torch.channels_last)
            optimizer.zero_grad()
            (loss := model(images).logsumexp(1).mean()).backward()
            optimizer.step()
            loss.item()  # as in a loop that logs
            samples += len(images)
        return samples

    return run


def taking(batches: Iterator[Sequence[Any]], steps: int, device: torch.device) -> Contender:
    def run() -> int:
        samples = sum(map(len, islice(batches, steps)))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return samples

    return run


def bare(jpegs: Sequence[bytes], batch: int, device: torch.device) -> Iterator[list[Any]]:
    """The library's call alone, on the same kind of regions, from memory."""
    print((decoder := DeviceDecoder(device)).name)
    shapes = (simplejpeg.decode_jpeg_header(each)[:2] for each in jpegs)
    draw = RandomResized(SCALE, RATIO).window
    boxes = cycle([draw(shape, (CROP, CROP), n).source for n, shape in enumerate(shapes)])
    files = cycle([np.frombuffer(each, np.uint8) for each in jpegs])
    while True:
        yield decoder._decode(list(islice(files, batch)), list(islice(boxes, batch)))


def started(loader: Iterable[Any], field: str | int, transfer: str = "pinned") -> Batches:
    os.environ[TRANSFER_VARIABLE] = transfer  # a loader reads it at its first batch
    batches = (batch[field] for batch in chain.from_iterable(repeat(loader)))
    next(batches)
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    for name, default in {"workers": 12, "batch": 256, "steps": 32, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    device, batch, steps, rounds = with_index(given.device), given.batch, given.steps, given.rounds
    harness.print_machine("torch", "simplejpeg", "webdataset")
    count = max(2 * steps, given.workers) * batch
    distinct = photos.like_imagenet(min(count, 512))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loaders:
        os.environ["SHARDYARD_CACHE"] = f"{folder}/cache"
        bench = Bench(Path(folder), count, given.workers, rounds, False, loaders)
        tars = bench.tars([photos.numbered(distinct[n % 512], n) for n in range(count)])
        release = bench.release("photos", tars)

        def ours(workers: int, transfer: str = "pinned", **options: Any) -> Batches:
            dataset = release(**RECIPE.options, mean=MEAN, std=STD, dtype=torch.bfloat16, **options)
            loader = Loader(dataset, batch, workers=workers, device=device, steps_per_epoch=1 << 30)
            return started(loaders.enter_context(loader), "image", transfer)

        # Threads and processes inherit the cores of the thread that starts them.
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(cores)[:_DECODING_CORES])
        batches = {DECODED: ours(2, decode="gpu"), BARE: bare(distinct, batch, device)}
        decoding = harness.alternate(
            {n: taking(b, steps, device) for n, b in batches.items()}, rounds
        )
        harness.print_rates(f"decoding, on {_DECODING_CORES} cores", decoding)
        os.sched_setaffinity(0, cores)

        names = sorted(map(str, tars.glob("*.tar")))
        options = {"batch_size": batch, "pin_memory": device.type == "cuda"}
        usual = others.stock_loader(names, given.workers, RECIPE, **options)
        batches = {
            DECODED: ours(2, decode="gpu"),
            RESIDENT: repeat(next(batches[DECODED])),
            "decoded by the workers": ours(given.workers),
            "the same, with registered buffers": ours(given.workers, "registered"),
            "webdataset and Pillow, `pin_memory`": started(usual, 0),
        }
        runs = harness.alternate(
            {n: training(b, steps, device) for n, b in batches.items()}, rounds
        )
    harness.print_rates(f"ResNet-18 in bfloat16, {given.workers} workers", runs)
    fed = runs[DECODED], runs[RESIDENT]
    harness.print_targets(
        [
            Target.of_rates(DECODED, BARE, *decoding.values(), 0.85, wall=True),
            Target.of_rates(f"ResNet-18, {DECODED}", RESIDENT, *fed, 0.95, wall=True),
        ]
    )


if __name__ == "__main__":
    main()
