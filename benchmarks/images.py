"""`Images` beside the usual Pillow recipe and bare decoding and, with --peers, LitData and SPDL."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness, photos
from benchmarks import image_contenders as others
from benchmarks.harness import Contender, Run, Stream, Target
from benchmarks.image_contenders import BATCH, CENTRE, MEAN, RECIPE, SIZE, STD, Work
from shardyard_loaders import Images, Loader

USUAL, BARE, LITDATA, SPDL = "webdataset and Pillow", "bare decoding", "LitData", "SPDL"
RELEASE, THREADS, FLOAT = "Images", "Images, threads", "Images, normalised by the workers"
RAW, IN_PLACE = "Images, raw", "Images, tars in place"
_PER_TAR = 256
_COPIES = 6
"""Of the data, for the peers. An epoch's end would stop their read-ahead within a round."""

Release = Callable[..., Images]
"""Opens a release, with further options."""


@dataclass(frozen=True)
class Bench:
    root: Path
    samples: int
    workers: int
    rounds: int
    peers: bool
    loaders: ExitStack

    def release(self, name: str, tars: Path, image_format: str = "keep") -> Release:
        params = {"image_format": image_format, "max_count": _PER_TAR}
        entry = {"recipe": "images", "source": str(tars), "params": params}
        (self.root / "shardyard.yaml").write_text(json.dumps({"datasets": {name: entry}}))
        build = [sys.executable, "-m", "shardyard", "build", "--no-dagster"]
        subprocess.run(build, cwd=self.root, check=True, capture_output=True)
        return partial(Images, name, store=self.root / "store", size=SIZE)

    def ours(self, dataset: Images, steps: int, **options: Any) -> Stream:
        loader = self.loader(dataset, steps_per_epoch=1 << 30, **options)
        return Stream((len(batch["image"]) for batch in loader), steps)

    def loader(self, dataset: Images, **options: Any) -> Loader:
        options = {"workers": self.workers} | options
        return self.loaders.enter_context(Loader(dataset, BATCH, **options))

    def tars(self, jpegs: Sequence[bytes]) -> Path:
        samples = ({"jpg": data, "cls": b"%d" % (n % 100)} for n, data in enumerate(jpegs))
        return photos.write_tars(self.root / "tars", samples, _PER_TAR)

    def usual(self, tars: Path, work: Work, steps: int) -> Stream:
        names = sorted(map(str, tars.glob("*.tar"))) * _COPIES
        return Stream(others.endless(others.stock_loader(names, self.workers, work)), steps)

    def spdl(self, tars: Path, work: Work, steps: int) -> Stream:
        return Stream(others.spdl_batches(tars, self.workers, work, self.loaders), steps)

    def litdata(self, jpegs: Sequence[bytes], work: Work, steps: int) -> Stream:
        others.write_litdata([*jpegs] * _COPIES, folder := self.root / "litdata")
        return Stream(others.endless(others.litdata_loader(str(folder), self.workers, work)), steps)

    def compare(
        self, title: str, jpegs: Sequence[bytes], contenders: Mapping[str, Contender]
    ) -> dict[str, list[Run]]:
        runs = harness.alternate(contenders, self.rounds)
        size = statistics.mean(map(len, jpegs)) / 1000
        harness.print_rates(f"{title}, JPEGs of {size:.0f} kB", runs, wall=False)
        return runs


def recipe(bench: Bench) -> Iterator[Target]:
    """A classifier's training: a random resized crop and a flip, as uint8 for the device."""
    jpegs = photos.like_imagenet(bench.samples)
    tars, options = bench.tars(jpegs), RECIPE.options
    release, raw = bench.release("kept", tars), bench.release("raw", tars, "raw")
    normalised = release(**options, mean=MEAN, std=STD, dtype=torch.float32)
    # Those that are compared run next to each other.
    contenders = {
        FLOAT: bench.ours(normalised, 2),
        RAW: bench.ours(raw(**options), 6),
        IN_PLACE: bench.ours(Images(tars, **options), 3),
        USUAL: bench.usual(tars, RECIPE, 2),
        RELEASE: bench.ours(release(**options), 3),
    }
    if bench.peers:
        contenders[LITDATA] = bench.litdata(jpegs, RECIPE, 3)
        contenders[SPDL] = bench.spdl(tars, RECIPE, 3)
    runs = bench.compare("a random resized crop of 224", jpegs, contenders)
    for work, ours, against, bound in (
        ("a release", RELEASE, USUAL, 2.2),
        ("tars in place", IN_PLACE, USUAL, 1.7),
        ("a `raw` release", RAW, USUAL, 6),
        ("a release", RELEASE, LITDATA, 1.25),
        ("a release", RELEASE, SPDL, 1.25),
    ):
        if against in runs:
            title = f"`Images`, random resized crop, {work}"
            yield Target.of_rates(title, against, runs[ours], runs[against], bound)


def centre(bench: Bench) -> Iterator[Target]:
    """Validation: a resize and a centre crop."""
    jpegs = photos.like_imagenet(bench.samples // 4)
    contenders = {
        IN_PLACE: bench.ours(Images(bench.tars(jpegs), size=SIZE), 2),
        BARE: Stream(others.bare(jpegs, CENTRE), 2),
    }
    runs = bench.compare("a centre crop of 256", jpegs, contenders)
    yield Target.of_rates("`Images`, resize and centre crop", BARE, *runs.values(), 0.85)


def small(bench: Bench) -> Iterator[Target]:
    """Images that are stored at the size of the batch."""
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples, SIZE, SIZE)))
    tars = bench.tars(jpegs)
    release, raw = bench.release("kept", tars), bench.release("raw", tars, "raw")
    contenders = {
        RAW: bench.ours(raw(), 32),
        USUAL: bench.usual(tars, CENTRE, 2),
        RELEASE: bench.ours(release(), 6),
        BARE: Stream(others.bare(jpegs, CENTRE), 6),
        THREADS: bench.ours(release(), 6, backend="threads"),
    }
    if bench.peers:
        contenders[SPDL] = bench.spdl(tars, CENTRE, 6)
    runs = bench.compare("256x256", jpegs, contenders)
    for work, ours, against, bound in (
        ("256x256", RELEASE, USUAL, 4.5),
        ("256x256, a `raw` release", RAW, USUAL, 35),
        ("256x256, threads", THREADS, BARE, 0.92),
        ("256x256, threads", THREADS, SPDL, 1.1),
    ):
        if against in runs:
            yield Target.of_rates(f"`Images`, {work}", against, runs[ours], runs[against], bound)


def busy(bench: Bench) -> Iterator[Target]:
    """After each batch the main thread runs Python for as long as one worker needs for a batch."""
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples, SIZE, SIZE)))
    loader = bench.loader(Images(bench.tars(jpegs), size=SIZE), workers=1)

    def epoch(seconds: float) -> int:
        for _ in loader:
            until = time.perf_counter() + seconds
            while time.perf_counter() < until:
                pass
        return len(loader) * BATCH

    idle = partial(epoch, 0)
    seconds = BATCH / max(harness.measure(idle).per_second for _ in range(3))
    runs = harness.alternate(
        {"busy": partial(epoch, seconds), "idle": idle}, bench.rounds // 3 or 1
    )
    work = "`Images`, main thread busy in Python"
    yield Target.of_rates(work, "an idle one", *runs.values(), 0.8, wall=True)


def main() -> None:
    parts = {part.__name__: part for part in (recipe, centre, small, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--peers", action="store_true", help="run it in .venv-peers")
    given = parser.parse_args()
    torch.set_num_threads(1)  # as in every contender's workers
    peers = ("litdata", "spdl") if given.peers else ()
    harness.print_machine("torch", "pillow", "simplejpeg", "webdataset", *peers)
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as loaders:
            os.environ["SHARDYARD_CACHE"] = f"{folder}/cache"
            sizes = (given.samples, given.workers, given.rounds)
            harness.print_targets(parts[name](Bench(Path(folder), *sizes, given.peers, loaders)))


if __name__ == "__main__":
    main()
