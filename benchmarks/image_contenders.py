"""What `Images` is measured against. Each function gives a contender that reads one epoch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.harness import Contender
from shardyard_loaders.datasets.images.preprocessing import resize_and_crop
from shardyard_store.formats.images.decoding import Pixels

SIZE = 256
BATCH = 64

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def tuned_decode(data: bytes | memoryview, into: Pixels) -> None:
    """Shardyard's decoder and resize, without its checks."""
    if simplejpeg.decode_jpeg_header(data)[:2] == (SIZE, SIZE):
        simplejpeg.decode_jpeg(data, buffer=into)
    else:
        into[...] = resize_and_crop(simplejpeg.decode_jpeg(data), SIZE, SIZE)


def bare(jpegs: Sequence[bytes]) -> Contender:
    """The ceiling: from memory into one buffer, with no reading, order, labels or batches."""
    into = np.empty((SIZE, SIZE, 3), np.uint8)

    def run() -> int:
        for data in jpegs:
            tuned_decode(data, into)
        return len(jpegs)

    return run


def stock_webdataset(folder: Path, workers: int) -> Contender:
    return partial(_count, stock_loader(sorted(map(str, folder.glob("*.tar"))), workers))


def stock_loader(tars: Sequence[str], workers: int, **options: Any) -> Iterable[Any]:
    dataset = (
        webdataset.WebDataset(tars, shardshuffle=100)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(_resize_and_to_tensor)
    )
    options = {"batch_size": BATCH} | options
    return DataLoader(dataset, num_workers=workers, persistent_workers=True, **options)


def _resize_and_to_tensor(image: Image.Image) -> torch.Tensor:
    """What torchvision's Resize, CenterCrop and ToTensor do, without needing it installed."""
    if image.size != (SIZE, SIZE):
        width, height = (SIZE * side // min(image.size) for side in image.size)
        left, top = round((width - SIZE) / 2), round((height - SIZE) / 2)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        image = image.crop((left, top, left + SIZE, top + SIZE))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)


def tuned_litdata(jpegs: Sequence[bytes], folder: Path, workers: int) -> Contender:
    """Shuffled, from its own format, decoding straight into the shared memory of each batch."""
    write_litdata(jpegs, folder)
    return partial(_count, litdata_loader(str(folder), workers))


def write_litdata(jpegs: Sequence[bytes], folder: Path) -> None:
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=256)
    for number, data in enumerate(jpegs):
        cache[number] = {"jpg": data, "cls": number % 1000}
    cache.done()
    cache.merge()


def litdata_loader(location: str, workers: int, **options: Any) -> Iterable[Any]:
    from litdata import StreamingDataLoader, StreamingDataset

    loader: Iterable[Any] = StreamingDataLoader(
        StreamingDataset(location, shuffle=True, **options),
        batch_size=BATCH,
        num_workers=workers,
        persistent_workers=True,
        collate_fn=_decode_to_shared_memory,
    )
    return loader


def _decode_to_shared_memory(samples: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    # As torch's default_collate allocates, which saves a copy on the way out of the worker.
    storage = torch.UntypedStorage._new_shared(len(samples) * SIZE * SIZE * 3)
    images = torch.empty(0, dtype=torch.uint8).set_(storage).view(-1, SIZE, SIZE, 3)
    for sample, row in zip(samples, images.numpy(), strict=True):
        tuned_decode(sample["jpg"], row)
    return images.permute(0, 3, 1, 2), torch.tensor([sample["cls"] for sample in samples])


def tuned_spdl(folder: Path, workers: int) -> Contender:
    """Unshuffled, with its own tar reader, decoding straight into each batch in threads."""
    from spdl.io import iter_tarfile
    from spdl.pipeline import PipelineBuilder

    def groups() -> Iterator[list[tuple[bytes, int]]]:
        """Whole batches, since each item that crosses its event loop has a cost."""
        group = []
        for path in sorted(folder.glob("*.tar")):
            with open(path, "rb") as file:
                members = iter_tarfile(file)
                for (_, label), (_, data) in zip(members, members, strict=True):
                    group.append((data, int(label)))
                    if len(group) == BATCH:
                        yield group
                        group = []

    def decode(group: list[tuple[bytes, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images = np.empty((len(group), SIZE, SIZE, 3), np.uint8)
        for (data, _), row in zip(group, images, strict=True):
            tuned_decode(data, row)
        return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor([g[1] for g in group])

    def run() -> int:
        builder = PipelineBuilder().add_source(groups()).pipe(decode, concurrency=workers)
        pipeline = builder.add_sink(2 * workers).build(num_threads=workers + 1)
        with pipeline.auto_stop():
            return _count(pipeline.get_iterator(timeout=60))

    return run


def _count(batches: Iterable[Sequence[torch.Tensor]]) -> int:
    return sum(len(batch[0]) for batch in batches)
