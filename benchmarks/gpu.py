"""How busy a loader keeps a GPU: training on its batches, beside training on one that stays there.

The model is a stack of convolutions, light enough for loading to matter.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import cycle, islice, pairwise, repeat
from pathlib import Path

import torch
from torch import nn

from benchmarks import harness, photos
from benchmarks import image_contenders as others
from benchmarks.harness import Contender
from benchmarks.image_contenders import SIZE
from shardyard_loaders import Images, Loader

RESIDENT = "a batch that stays on the GPU"
BATCH = 256


def training(batches: Iterator[torch.Tensor], steps: int) -> Contender:
    widths = [3, 64, 128, 256, 512, 1024]
    layers = [each for a, b in pairwise(widths) for each in (nn.Conv2d(a, b, 3, 2, 1), nn.ReLU())]
    model = nn.Sequential(*layers).cuda().to(torch.bfloat16, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def run() -> int:
        for images in islice(batches, steps):
            images = images.to(torch.bfloat16, memory_format=torch.channels_last) / 255
            optimizer.zero_grad()
            (loss := model(images).mean()).backward()
            optimizer.step()
            loss.item()  # as in a loop that logs
        return steps * BATCH

    return run


def endless(loader: Iterable[dict[str, torch.Tensor]]) -> Iterator[torch.Tensor]:
    while True:
        for batch in loader:
            yield batch["image"].cuda()


def stock(tars: Path, workers: int) -> Iterator[torch.Tensor]:
    names = sorted(map(str, tars.glob("*.tar")))
    loader = others.stock_loader(names, workers, batch_size=BATCH, pin_memory=True)
    while True:
        for images, _ in loader:
            yield images.cuda(non_blocking=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    harness.print_machine("torch", "simplejpeg", "webdataset")
    print(torch.cuda.get_device_name())
    jpegs = list(map(photos.as_jpeg, photos.crops(512, SIZE, SIZE)))
    samples = ({"jpg": each, "cls": b"0"} for each in islice(cycle(jpegs), given.steps * BATCH))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loaders:
        os.environ["SHARDYARD_CACHE"] = f"{folder}/cache"
        tars = photos.write_tars(Path(folder) / "tars", samples, BATCH)

        def ours(device: str | None) -> Iterator[torch.Tensor]:
            loader = Loader(Images(tars, size=SIZE), BATCH, workers=given.workers, device=device)
            return endless(loaders.enter_context(loader))

        batches = {
            RESIDENT: repeat(next(ours(None))),
            '`device="cuda"`': ours("cuda"),
            "no `device`, then `.cuda()`": ours(None),
            "webdataset, Pillow, ToTensor, `pin_memory`": stock(tars, given.workers),
        }
        contenders = {name: training(each, given.steps) for name, each in batches.items()}
        runs = harness.alternate(contenders, given.rounds)
    harness.print_rates(f"training on 256x256 JPEGs, {given.workers} workers", runs)
    shares = (harness.ratio(each, runs[RESIDENT], wall=True) for each in runs.values())
    rows = [[name, f"{share:.2f}"] for name, share in zip(runs, shares, strict=True)]
    harness.print_table(["batches", "share of the GPU's pace"], rows)


if __name__ == "__main__":
    main()
