"""What `Images` is measured against: the usual Pillow recipe, and loaders with a tuned decoder."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from shardyard_loaders.datasets.images.crops import RandomResized, covering_window
from shardyard_loaders.datasets.images.preprocessing import RATIO, SCALE, resample
from shardyard_store.formats.images.decoding import Pixels

SIZE, CROP = 256, 224
BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BOXES = RandomResized(SCALE, RATIO)
_MEAN, _STD = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


class Work(NamedTuple):
    """One way to prepare an image, as each kind of contender does it."""

    side: int
    options: dict[str, Any]
    """Those of `Images`."""
    usual: Callable[[Image.Image], torch.Tensor]
    """What torchvision's transforms do, without needing it installed."""
    tuned: Callable[[bytes, Pixels], None]
    """simplejpeg and Shardyard's resize, with no checks, into a row of the batch."""


def _to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)


def _usual_centre(image: Image.Image) -> torch.Tensor:
    if image.size != (SIZE, SIZE):
        width, height = (SIZE * side // min(image.size) for side in image.size)
        left, top = round((width - SIZE) / 2), round((height - SIZE) / 2)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        image = image.crop((left, top, left + SIZE, top + SIZE))
    return _to_tensor(image)


def _tuned_centre(data: bytes, into: Pixels) -> None:
    if (shape := simplejpeg.decode_jpeg_header(data)[:2]) == (SIZE, SIZE):
        simplejpeg.decode_jpeg(data, buffer=into)
    else:
        window = covering_window(shape, (SIZE, SIZE), None)
        into[...] = resample(simplejpeg.decode_jpeg(data), window, "bicubic")


def _usual_recipe(image: Image.Image) -> torch.Tensor:
    window = _BOXES.window(image.size[::-1], (CROP, CROP), random.getrandbits(64))
    top, left, height, width = window.source
    image = image.crop((left, top, left + width, top + height))
    image = image.resize((CROP, CROP), Image.Resampling.BILINEAR)
    if random.getrandbits(1):
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return _to_tensor(image).sub_(_MEAN).div_(_STD)


def _tuned_recipe(data: bytes, into: Pixels) -> None:
    pixels = simplejpeg.decode_jpeg(data)
    window = _BOXES.window(pixels.shape[:2], (CROP, CROP), random.getrandbits(64))
    pixels = resample(pixels, window, "bilinear")
    into[...] = torch.from_numpy(pixels).flip(1).numpy() if random.getrandbits(1) else pixels


CENTRE = Work(SIZE, {"size": SIZE}, _usual_centre, _tuned_centre)
RECIPE = Work(
    CROP,
    {"size": CROP, "crop": "random_resized", "interpolation": "bilinear", "flip": True},
    _usual_recipe,
    _tuned_recipe,
)


def endless(loader: Iterable[Sequence[torch.Tensor]]) -> Iterator[int]:
    """Yield the size of each batch, epoch after epoch."""
    while True:
        yield from (len(batch[0]) for batch in loader)


def bare(jpegs: Sequence[bytes], work: Work) -> Iterator[int]:
    """The ceiling: from memory into one buffer, with no reading, order, labels or batches."""
    into, files = np.empty((work.side, work.side, 3), np.uint8), cycle(jpegs)
    while True:
        for data in islice(files, BATCH):
            work.tuned(data, into)
        yield BATCH


def stock_loader(
    tars: Sequence[str], workers: int, work: Work = CENTRE, **options: Any
) -> Iterable[Any]:
    dataset = (
        webdataset.WebDataset(tars, shardshuffle=100)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(work.usual)
    )
    options = {"batch_size": BATCH} | options
    return DataLoader(dataset, num_workers=workers, persistent_workers=True, **options)


def write_litdata(jpegs: Sequence[bytes], folder: Path) -> None:
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=256)
    for number, data in enumerate(jpegs):
        cache[number] = {"jpg": data, "cls": number % 1000}
    cache.done()
    cache.merge()


def litdata_loader(
    location: str, workers: int, work: Work = CENTRE, **options: Any
) -> Iterable[Any]:
    """Shuffled, from its own format, decoding straight into the shared memory of each batch."""
    from litdata import StreamingDataLoader, StreamingDataset

    loader: Iterable[Any] = StreamingDataLoader(
        StreamingDataset(location, shuffle=True, **options),
        batch_size=BATCH,
        num_workers=workers,
        persistent_workers=True,
        collate_fn=partial(_decode_to_shared_memory, work),
    )
    return loader


def _decode_to_shared_memory(
    work: Work, samples: list[dict[str, Any]]
) -> tuple[torch.Tensor, torch.Tensor]:
    # As torch's default_collate allocates, which saves a copy on the way out of the worker.
    storage = torch.UntypedStorage._new_shared(len(samples) * work.side**2 * 3)
    images = torch.empty(0, dtype=torch.uint8).set_(storage).view(-1, work.side, work.side, 3)
    for sample, row in zip(samples, images.numpy(), strict=True):
        work.tuned(sample["jpg"], row)
    return images.permute(0, 3, 1, 2), torch.tensor([sample["cls"] for sample in samples])


def spdl_batches(folder: Path, workers: int, work: Work, running: ExitStack) -> Iterator[int]:
    """Unshuffled, with its own tar reader, decoding straight into each batch in threads."""
    from spdl.io import iter_tarfile
    from spdl.pipeline import PipelineBuilder

    def groups() -> Iterator[list[tuple[bytes, int]]]:
        """Whole batches, since each item that crosses its event loop has a cost."""
        group = []
        for path in cycle(sorted(folder.glob("*.tar"))):
            with open(path, "rb") as file:
                members = iter_tarfile(file)
                for (_, label), (_, data) in zip(members, members, strict=True):
                    group.append((data, int(label)))
                    if len(group) == BATCH:
                        yield group
                        group = []

    def decode(group: list[tuple[bytes, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images = np.empty((len(group), work.side, work.side, 3), np.uint8)
        for (data, _), row in zip(group, images, strict=True):
            work.tuned(data, row)
        return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor([g[1] for g in group])

    builder = PipelineBuilder().add_source(groups()).pipe(decode, concurrency=workers)
    pipeline = builder.add_sink(2 * workers).build(num_threads=workers + 1)
    running.enter_context(pipeline.auto_stop())
    yield from endless(pipeline.get_iterator(timeout=60))
