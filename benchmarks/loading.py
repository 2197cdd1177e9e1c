"""What the open loader costs: any torch dataset, selections, sampling options, views and joins.

The data is synthetic and cheap to read, so that no overhead can hide behind decoding.
"""

import argparse
import io
import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks import harness, photos
from shardyard_assets.building.build import build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_loaders import Images, Join, Loader, Records

BATCH, SAMPLES, SIDE = 64, 4096, 128
FUNCTIONS = """
import numpy as np

def latent(sample, rng):
    return {"latent": rng.standard_normal((4, 32, 32), np.float32), "label": int(sample["cls"])}

def states(sample, rng):
    return {"hidden": rng.standard_normal((16, 256), np.float32)}
"""


class Slices(TensorDataset):
    """The cheapest dataset of a user's own: `Loader` calls a subclass's `__getitem__`."""


class Augmented(Dataset[tuple[torch.Tensor, int]]):
    """Random crops and flips of 32-pixel images in memory, drawn from all three generators."""

    def __init__(self) -> None:
        self.pixels = np.random.default_rng(0).integers(0, 256, (SAMPLES, 3, 40, 40), np.uint8)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = random.randrange(9), np.random.randint(9)
        image = torch.from_numpy(self.pixels[index, :, top : top + 32, left : left + 32])
        return (image.flip(2) if torch.rand(()) < 0.5 else image) / 255, index % 10


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """JPEGs in memory, decoded by Pillow and flipped at random."""

    def __init__(self) -> None:
        self.jpegs = list(map(photos.as_jpeg, photos.crops(64, SIDE, SIDE)))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = np.array(Image.open(io.BytesIO(self.jpegs[index % 64])))
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        return image.flip(2) if torch.rand(()) < 0.5 else image, index % 10


def prepare(folder: Path) -> Path:
    """Return the store. What an earlier run left in the folder is used again."""
    if not (folder / "tars").exists():
        jpegs = list(map(photos.as_jpeg, photos.crops(64, SIDE, SIDE)))
        samples = (
            {"jpg": photos.numbered(jpegs[n % 64], n), "cls": b"%d" % (n % 10), "txt": b"a photo"}
            for n in range(SAMPLES)
        )
        photos.write_tars(folder / "tars", samples, 512)
    (folder / "functions.py").write_text(FUNCTIONS)
    half = {"where": "key::int % 2 = 0"}
    recaptioned = half | {"columns": {"text": "'photo number ' || key"}}
    datasets = {
        "web": {"recipe": "tars", "source": "tars"},
        "latents": {
            "recipe": "records",
            "source": "tars",
            "params": {"function": "functions:latent"},
        },
        "states": {
            "recipe": "records",
            "source": "tars",
            "params": {"function": "functions:states"},
        },
        "half-web": {"recipe": "view", "from": "web", "params": recaptioned},
        "half-latents": {"recipe": "view", "from": "latents", "params": half},
    }
    catalog = {"engine": {"kind": "inline"}, "datasets": datasets}
    (folder / "shardyard.yaml").write_text(yaml.safe_dump(catalog, sort_keys=False))
    for dataset in load_catalog(folder).datasets.values():
        report = build_dataset(dataset, Progress())
        assert not report.errors, report.errors
    return folder / "store"


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(loader))


def consume(steps: int, *streams: Iterator[Any]) -> int:
    """Take the next `steps` full batches from each stream in turn."""
    for stream in streams:
        for _ in islice(stream, steps):
            pass
    return steps * BATCH


def in_this_thread(dataset: Any, **options: Any) -> Iterator[Any]:
    """Without workers, whose own cost could hide a difference."""
    return endless(Loader(dataset, BATCH, workers=0, **options))


def against_dataloader(workers: int, rounds: int) -> list[harness.Target]:
    tensors = TensorDataset(torch.randn(SAMPLES, 3, 32, 32), torch.arange(SAMPLES))
    cases: dict[str, tuple[Any, int]] = {
        "`TensorDataset`": (tensors, 128),
        "rows of tensors, by `__getitem__`": (Slices(*tensors.tensors), 128),
        "32-pixel crops in memory": (Augmented(), 64),
        "JPEGs decoded by Pillow": (Photos(), 64 if workers else 16),
    }
    targets = []
    for case, (dataset, steps) in cases.items():
        name = f"{case}, {workers} workers"
        theirs = DataLoader(
            dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0
        )
        with Loader(dataset, BATCH, workers=workers) as ours:
            contenders = {
                "Loader": partial(consume, steps, endless(ours)),
                "DataLoader": partial(consume, steps, endless(theirs)),
            }
            runs = harness.alternate(contenders, rounds)
        del theirs, contenders
        harness.print_rates(name, runs)
        both = runs["Loader"], runs["DataLoader"]
        targets.append(harness.Target.of_rates(f"`Loader`, {name}", "`DataLoader`", *both, 1))
    return targets


def against_plain(
    title: str, plain: Any, view: Any, steps: int, rounds: int
) -> list[harness.Target]:
    table = plain.table(["label"])["label"].to_numpy()
    cases: Mapping[str, tuple[Any, dict[str, Any]]] = {
        "plain": (plain, {}),
        "`select` of half": (plain.select(range(0, SAMPLES, 2)), {}),
        "`weights`": (plain, {"weights": 1.0 + table}),
        "`group_by`": (plain, {"group_by": "label"}),
        "a view of half": (view, {}),
    }
    contenders = {
        name: partial(consume, steps, in_this_thread(data, **how))
        for name, (data, how) in cases.items()
    }
    runs = harness.alternate(contenders, rounds)
    harness.print_rates(title, runs)
    return [
        harness.Target.of_rates(f"{title}, {name}", "the plain dataset", each, runs["plain"], 0.95)
        for name, each in runs.items()
        if name != "plain"
    ]


def against_both_alone(store: Path, rounds: int) -> list[harness.Target]:
    parts = {name: Records(name, store=store) for name in ("half-latents", "states")}
    contenders = {
        "Join": partial(consume, 32, in_this_thread(Join(parts))),
        "both alone": partial(consume, 32, *map(in_this_thread, parts.values())),
    }
    runs = harness.alternate(contenders, rounds)
    harness.print_rates("two `Records`", runs)
    return [harness.Target.of_rates("`Join` of two `Records`", "both alone", *runs.values(), 0.85)]


def main() -> None:
    parts = ["torch", "torch-inline", "records", "images", "join"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", type=Path, help="keeps the data for another run")
    parser.add_argument("--only", choices=parts, nargs="*", default=parts)
    given = parser.parse_args()
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count as work
    harness.print_machine("torch", "numpy", "pyarrow")
    targets = against_dataloader(2, given.rounds) if "torch" in given.only else []
    if "torch-inline" in given.only:
        targets += against_dataloader(0, given.rounds)
    with tempfile.TemporaryDirectory() as temporary:
        store = prepare(given.folder or Path(temporary))
        if "records" in given.only:
            both = (Records(name, store=store) for name in ("latents", "half-latents"))
            targets += against_plain(
                "`Records` of 16 kB", next(both), next(both), 64, 5 * given.rounds
            )
        if "images" in given.only:
            web, view = (Images(name, store=store, size=SIDE) for name in ("web", "half-web"))
            targets += against_plain(
                f"`Images`, {SIDE}-pixel JPEGs", web, view, 4, 5 * given.rounds
            )
        if "join" in given.only:
            targets += against_both_alone(store, 5 * given.rounds)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
