"""`convert_dataset` beside the plain way: a DataLoader that feeds `webdataset.ShardWriter`."""

import argparse
import io
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import webdataset
from PIL import Image

from benchmarks import harness, photos
from benchmarks.harness import Target
from shardyard_assets.convert import PIL_to_bytes, convert_dataset, path_to_bytes

OURS, PLAIN = "convert_dataset", "DataLoader and ShardWriter"


@dataclass(frozen=True)
class Pairs:
    images: Sequence[Any]
    transform: Callable[[Any], Any] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = self.images[index]
        return self.transform(image) if self.transform else image, index % 1000


def with_pillow(image: Image.Image, suffix: str) -> bytes:
    file = io.BytesIO()
    image.save(file, suffix, **({"lossless": True} if suffix == "webp" else {}))
    return file.getvalue()


def plain(images: Sequence[Any], suffix: str, folder: Path, workers: int) -> int:
    """As CLIP_benchmark's converter is best used: workers encode, and files go by their paths."""
    copies = suffix == "jpg"
    dataset: Any = Pairs(images, None if copies else partial(with_pillow, suffix=suffix))
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers)
    folder.mkdir()
    with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=10_000, verbose=0) as sink:
        for number, (image, label) in enumerate(loader):
            data = Path(image).read_bytes() if copies else image
            sink.write({"__key__": f"s{number:07d}", suffix: data, "cls": label})
    return len(images)


def ours(images: Sequence[Any], suffix: str, folder: Path) -> int:
    transform = path_to_bytes if suffix == "jpg" else PIL_to_bytes(suffix)
    convert_dataset(Pairs(images), "test", folder, transform=transform, verbose=False)
    return len(images)


def compare(
    title: str, images: Sequence[Any], suffix: str, bound: float, given: argparse.Namespace
) -> list[Target]:
    with tempfile.TemporaryDirectory() as root:
        outputs: dict[str, list[Path]] = {OURS: [], PLAIN: []}

        def fresh(name: str) -> Path:
            """Each run writes to a new folder, so that none pays for removing another's."""
            outputs[name].append(Path(root, f"{name} {len(outputs[name])}"))
            return outputs[name][-1]

        contenders = {
            PLAIN: lambda: plain(images, suffix, fresh(PLAIN), given.workers),
            OURS: lambda: ours(images, suffix, fresh(OURS)),
        }
        runs = harness.alternate(contenders, given.rounds)
        sizes = {name: content_bytes(folders[0]) for name, folders in outputs.items()}
    harness.print_rates(title, runs)
    return [
        Target.of_rates(title, PLAIN, runs[OURS], runs[PLAIN], bound),
        Target(
            f"{title}: size",
            PLAIN,
            sizes[OURS] / sizes[PLAIN],
            1.05,
            True,
            *(f"{sizes[name] / 1e6:.1f} MB" for name in (OURS, PLAIN)),
        ),
    ]


def content_bytes(folder: Path) -> int:
    """Without the headers, of which ShardWriter's are three times as large."""
    total = 0
    for path in folder.rglob("*.tar"):
        with tarfile.open(path) as tar:
            total += sum(member.size for member in tar)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=4000, help="to copy")
    parser.add_argument("--images", type=int, default=100, help="to encode")
    parser.add_argument("--workers", type=int, default=2, help="the DataLoader's")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    harness.print_machine("torch", "pillow", "webdataset")
    images = list(photos.crops(given.images, 256, 256))
    jpegs = list(map(photos.as_jpeg, images))
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{number}.jpg" for number in range(given.files)]
        for file, jpeg in zip(files, cycle(jpegs), strict=False):
            Path(file).write_bytes(jpeg)
        targets = compare("`convert`, copying JPEG files", files, "jpg", 10, given)[:1]
    targets += compare("`convert` to lossless WebP", images, "webp", 6, given)
    targets += compare("`convert` to PNG", images * 3, "png", 3, given)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
