"""How opening, resuming and memory grow from 200,000 samples to 2 million, the index cached."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import harness, photos
from benchmarks.harness import Target
from shardyard_loaders import Images, Loader

_PER_TAR, _BATCH = 10_000, 64


def linked_tars(tar: Path, folder: Path, samples: int) -> Path:
    """Links to one tar. Each is indexed and opened as a tar of its own, but they take no room."""
    folder.mkdir()
    for number in range(samples // _PER_TAR):
        os.link(tar, folder / f"{number:05d}.tar")
    return folder


def state_at_90_percent(folder: Path) -> dict[str, Any]:
    """As a loader would save it, without reading nine tenths of the data to get there."""
    loader = Loader(Images(folder), _BATCH)
    state = loader.state_dict()
    state["step"] = len(loader) * 9 // 10
    state["sources"][0]["position"] = state["step"] * _BATCH
    return state


def start(folder: Path, state: dict[str, Any] | None, batches: int) -> tuple[float, float]:
    """Seconds from opening to the first batch, and the private bytes added by `batches` more."""
    before, started = harness.tree_private_bytes(), time.perf_counter()
    with Loader(Images(folder, size=256), _BATCH, workers=2) as loader:
        if state:
            loader.load_state_dict(state)
        stream = iter(loader)
        next(stream)
        seconds = time.perf_counter() - started
        for _ in islice(stream, batches):
            pass
        return seconds, harness.tree_private_bytes() - before


def in_new_process(*arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(start, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000, help="of the smaller dataset")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    harness.print_machine("torch", "pyarrow")
    sizes = (given.samples, 10 * given.samples)
    names = ("first batch, ms", "resume at 90%, ms", "private memory, MB")
    found: dict[str, dict[int, list[float]]] = {n: {size: [] for size in sizes} for n in names}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        os.environ["SHARDYARD_CACHE"] = str(root / "cache")
        jpegs = cycle(map(photos.as_jpeg, photos.crops(256, 256, 256)))
        samples = ({"jpg": data, "cls": b"0"} for data in islice(jpegs, _PER_TAR))
        [tar] = photos.write_tars(root / "one", samples, _PER_TAR).iterdir()
        folders = {size: linked_tars(tar, root / str(size), size) for size in sizes}
        indexing = {
            size: harness.measure(lambda f=f: len(Images(f))) for size, f in folders.items()
        }
        states = {size: state_at_90_percent(folder) for size, folder in folders.items()}
        for _ in range(given.rounds):
            for size, folder in folders.items():
                # Enough batches for each worker to have opened nearly every index.
                first, memory = in_new_process(folder, None, 30)
                resumed, _ = in_new_process(folder, states[size], 0)
                for name, value in zip(
                    names, (first * 1e3, resumed * 1e3, memory / 1e6), strict=True
                ):
                    found[name][size].append(value)
    medians = {name: [statistics.median(found[name][size]) for size in sizes] for name in names}
    rows = [[name, *(f"{value:,.0f}" for value in values)] for name, values in medians.items()]
    rows.append(["indexing once, s", *(f"{run.wall_seconds:,.1f}" for run in indexing.values())])
    harness.print_table(["samples", *(f"{size:,}" for size in sizes)], rows)
    harness.print_targets(
        Target(
            f"{work}, {sizes[1]:,} samples",
            "a tenth of them",
            large / small,
            1.5,
            True,
            f"{large:,.0f} {unit}",
            f"{small:,.0f} {unit}",
        )
        for name, (small, large) in medians.items()
        for work, unit in [name.split(", ")]
    )


if __name__ == "__main__":
    main()
