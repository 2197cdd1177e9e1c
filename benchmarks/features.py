"""The `features` recipe beside a bare batched loop, and what one changed sample costs it.

The images and captions are synthetic. Run `make models` first.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from PIL import Image

from benchmarks import harness, photos
from shardyard_assets.building.build import BuildReport, build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress

BATCH = 32
MODELS = {"image": "facebook/dinov2-small", "text": "google-t5/t5-small"}
LETTERS = "def load():\n    return lambda batch: {'letters': list(map(len, batch['text']))}\n"


def caption(number: int) -> str:
    return f"a photograph, number {number}, of a " + "very " * (number % 30) + "old temple"


def write_source(folder: Path, jpegs: Iterator[bytes], first: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, jpeg in enumerate(jpegs, first):
        (folder / f"{number:06d}.jpg").write_bytes(photos.numbered(jpeg, number))
        (folder / f"{number:06d}.txt").write_text(caption(number))


def write_catalog(folder: Path, **features: dict[str, Any]) -> None:
    datasets: dict[str, Any] = {
        "photos": {"recipe": "images", "source": "data", "params": {"max_count": 2000}}
    }
    for name, params in features.items():
        datasets[name] = {"recipe": "features", "from": "photos", "params": params}
    catalog = {"engine": {"kind": "inline"}, "datasets": datasets}
    (folder / "shardyard.yaml").write_text(yaml.safe_dump(catalog))


def build(folder: Path, name: str) -> BuildReport:
    report = build_dataset(load_catalog(folder).datasets[name], Progress())
    assert report.published, report.errors
    return report


def ours(folder: Path) -> int:
    """A whole build: planning, reading, decoding, the model, writing, checking and publishing."""
    for part in ("records", "shards", "releases", "pointers"):
        shutil.rmtree(folder / "store/datasets/features" / part, ignore_errors=True)
    report = build(folder, "features")
    assert report.computed == report.samples
    return report.samples


def bare(model: torch.nn.Module, batches: list[Any]) -> int:
    """Only the model, over inputs that are decoded and preprocessed already."""
    with torch.no_grad():
        return sum(len(model(**batch).last_hidden_state) for batch in batches)


def compare(folder: Path, kind: str, count: int, rounds: int) -> harness.Target:
    from huggingface_hub import try_to_load_from_cache

    saved = Path(str(try_to_load_from_cache(MODELS[kind], "config.json"))).parent
    size = (500, 375) if kind == "image" else (16, 16)
    write_source(folder / "data", map(photos.as_jpeg, photos.crops(count, *size)))
    write_catalog(folder, features={"model": f"transformers:{saved}", "inputs": [kind]})
    build(folder, "photos")
    if kind == "image":
        model = transformers.AutoModel.from_pretrained(saved)
        process = transformers.AutoImageProcessor.from_pretrained(saved)
        inputs: list[Any] = list(map(Image.open, sorted((folder / "data").glob("*.jpg"))))
    else:
        model = transformers.T5EncoderModel.from_pretrained(saved)
        process = partial(transformers.AutoTokenizer.from_pretrained(saved), padding=True)
        inputs = list(map(caption, range(count)))
    batches = [process(inputs[n : n + BATCH], return_tensors="pt") for n in range(0, count, BATCH)]
    contenders = {"bare loop": partial(bare, model, batches), "features": partial(ours, folder)}
    runs = harness.alternate(contenders, rounds)
    harness.print_rates(f"{MODELS[kind]}, {count:,} samples", runs)
    return harness.Target.of_rates(
        f"`features`, {MODELS[kind]}", "a bare loop", runs["features"], runs["bare loop"], 0.85
    )


def one_change(folder: Path, count: int) -> list[harness.Target]:
    [jpeg] = map(photos.as_jpeg, photos.crops(1, 32, 32))
    write_source(folder / "data", (jpeg for _ in range(count)))
    (folder / "letters.py").write_text(LETTERS)
    write_catalog(
        folder, texts={"model": "letters:load", "inputs": ["text"]}, hashes={"model": "phash"}
    )

    def seen() -> dict[str, int]:
        build(folder, "photos")
        found = {}
        for name in ("texts", "hashes"):
            run = harness.measure(lambda name=name: build(folder, name).computed or 0)
            print(f"{name}: the model saw {run.samples:,}, in {run.wall_seconds:.2f} s")
            found[name] = run.samples
        return found

    assert seen() == {"texts": count, "hashes": count}
    (folder / f"data/{count // 2:06d}.txt").write_text("another caption")
    after_caption = seen()
    write_source(folder / "data", iter([jpeg]), first=count)
    changes = {
        "one changed caption": sum(after_caption.values()),
        "one new image": seen()["hashes"],
    }
    assert all(changes.values()), "a change went unnoticed"
    return [
        harness.Target(
            f"samples that the model sees: {change} in {count:,}", "one", n, 1, True, str(n), "1"
        )
        for change, n in changes.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=64, help="0 leaves this comparison out")
    parser.add_argument("--texts", type=int, default=256, help="0 leaves this comparison out")
    parser.add_argument("--samples", type=int, default=10_000, help="of which one changes")
    given = parser.parse_args()
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count as work
    harness.print_machine("torch", "transformers", "pillow")
    with tempfile.TemporaryDirectory() as temporary:
        targets = [
            compare(Path(temporary) / kind, kind, count, given.rounds)
            for kind, count in {"image": given.images, "text": given.texts}.items()
            if count
        ]
        if given.samples:
            targets += one_change(Path(temporary) / "changes", given.samples)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
