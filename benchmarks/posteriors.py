"""`Posteriors` beside one `torch.load` a sample, on synthetic latents in batches of 32."""

import argparse
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.nn.utils.rnn import pad_sequence

from benchmarks import harness
from shardyard_assets.building.build import build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_loaders import Loader, Posteriors

BATCH, PLAIN_SAMPLES = 32, 128
CASES = {
    # channels: steps, files, epochs in one of our runs, and the targets stored and resampled
    16: ((10, 49), 4096, 2, (60, 30)),
    263: ((40, 196), 1024, 1, (6, 3)),
}


def prepare(folder: Path, channels: int) -> None:
    """What an earlier run left in the folder is used again."""
    (fewest, most), files, *_ = CASES[channels]
    if not (folder / "dump").exists():
        (folder / "dump").mkdir(parents=True)
        torch.manual_seed(0)
        for number, steps in enumerate(torch.randint(fewest, most + 1, (files,)).tolist()):
            saved = {name: torch.randn(steps, channels) for name in ("mean", "logvar", "sample")}
            text = {"caption": f"a person walks {number} steps and turns", "tokens": ["a/DET"] * 7}
            torch.save(saved | {"m_len": steps, "text": text}, folder / f"dump/{number}.pt")
    entry = {"recipe": "posteriors", "source": "dump"}
    catalog = {"engine": {"kind": "inline"}, "datasets": {"latents": entry}}
    (folder / "shardyard.yaml").write_text(yaml.safe_dump(catalog))
    report = build_dataset(load_catalog(folder).datasets["latents"], Progress())
    assert report.published, report.errors


def plain_batches(paths: list[Path], resample: bool) -> Iterator[dict[str, Any]]:
    """In this process, which spares it a DataLoader's copies."""
    for start in range(0, len(paths), BATCH):
        saved = [torch.load(path, weights_only=True) for path in paths[start : start + BATCH]]
        latents = [
            each["mean"] + torch.exp(each["logvar"] / 2) * torch.randn_like(each["mean"])
            if resample
            else each["sample"]
            for each in saved
        ]
        latent = pad_sequence(latents, batch_first=True)
        lengths = torch.tensor([each["m_len"] for each in saved])
        mask = torch.arange(latent.shape[1]) < lengths[:, None]
        texts = [each["text"]["caption"] for each in saved]
        yield {"latent": latent, "lengths": lengths, "mask": mask, "text": texts}


def plain(paths: list[Path], resample: bool) -> int:
    chosen = random.sample(paths, PLAIN_SAMPLES)
    return sum(len(batch["text"]) for batch in plain_batches(chosen, resample))


def ours(loader: Loader, epochs: int) -> int:
    return sum(len(batch["text"]) for _ in range(epochs) for batch in loader)


def compare(folder: Path, channels: int, resample: bool, rounds: int) -> harness.Target:
    *_, epochs, targets = CASES[channels]
    paths = sorted((folder / "dump").iterdir())
    dataset = Posteriors("latents", store=folder / "store", resample=resample)
    with Loader(dataset, BATCH) as loader:
        contenders = {
            "torch.load": partial(plain, paths, resample),
            "Posteriors": partial(ours, loader, epochs),
        }
        runs = harness.alternate(contenders, rounds)
    title = f"C = {channels}, {'resampled' if resample else 'stored'}"
    harness.print_rates(title, runs)
    both = runs["Posteriors"], runs["torch.load"]
    return harness.Target.of_rates(
        f"`Posteriors`, {title}", "`torch.load`", *both, targets[resample]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=19, help="0 only makes the data")
    parser.add_argument("--folder", type=Path, help="keeps the data for another run")
    given = parser.parse_args()
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count against the baseline
    harness.print_machine("torch", "numpy", "pyarrow")
    targets = []
    with tempfile.TemporaryDirectory() as temporary:
        for channels in CASES:
            folder = (given.folder or Path(temporary)) / str(channels)
            prepare(folder, channels)
            for resample in (False, True) if given.rounds else ():
                targets.append(compare(folder, channels, resample, given.rounds))
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
