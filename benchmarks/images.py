"""`Images` beside stock webdataset and bare decoding and, with --peers, LitData and SPDL."""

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
from benchmarks.harness import Contender, Run, Target, ratio
from benchmarks.image_contenders import BATCH, SIZE
from shardyard_loaders import Images, Loader

STOCK, BARE, LITDATA, SPDL = "webdataset, Pillow, ToTensor", "bare decoding", "LitData", "SPDL"
PROCESSES, THREADS = "Images, processes", "Images, threads"
FLOAT, RAW, IN_PLACE = "Images, float32", "Images, raw", "Images, tars in place"
_PER_TAR = 256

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
        params |= {"size": SIZE} if image_format == "raw" else {}
        entry = {"recipe": "images", "source": str(tars), "params": params}
        (self.root / "shardyard.yaml").write_text(json.dumps({"datasets": {name: entry}}))
        build = [sys.executable, "-m", "shardyard", "build", "--no-dagster"]
        subprocess.run(build, cwd=self.root, check=True, capture_output=True)
        return partial(Images, name, store=self.root / "store", size=SIZE)

    def ours(self, dataset: Images, *, epochs: int = 1, **options: Any) -> Contender:
        loader = self.loader(dataset, **options)
        return lambda: sum(len(batch["image"]) for _ in range(epochs) for batch in loader)

    def loader(self, dataset: Images, **options: Any) -> Loader:
        options = {"workers": self.workers} | options
        return self.loaders.enter_context(Loader(dataset, BATCH, **options))

    def tars(self, jpegs: Sequence[bytes]) -> Path:
        samples = ({"jpg": data, "cls": b"%d" % (n % 100)} for n, data in enumerate(jpegs))
        return photos.write_tars(self.root / "tars", samples, _PER_TAR)

    def contenders(self, jpegs: Sequence[bytes], tars: Path, ours: Release) -> dict[str, Contender]:
        # Those whose ratios are closest run next to each other.
        contenders = {
            STOCK: others.stock_webdataset(tars, self.workers),
            IN_PLACE: self.ours(Images(tars, size=SIZE)),
            PROCESSES: self.ours(ours(), backend="processes"),
            BARE: others.bare(jpegs),
            THREADS: self.ours(ours(), backend="threads"),
        }
        if self.peers:
            contenders[SPDL] = others.tuned_spdl(tars, self.workers)
            contenders[LITDATA] = others.tuned_litdata(jpegs, self.root / "litdata", self.workers)
        return contenders

    def compare(
        self, title: str, contenders: Mapping[str, Contender], one_epoch: Mapping[str, Contender]
    ) -> dict[str, list[Run]]:
        """`one_epoch` stands in for contenders whose run is several, of which one alone is cold."""
        runs, cold = harness.alternate(contenders, self.rounds), {}
        for name, contender in {**contenders, **one_epoch}.items():
            if name != BARE:
                harness.evict(self.root)
                cold[name] = harness.measure(contender)
        harness.print_rates(title, runs, cold)
        return runs


def small(bench: Bench) -> Iterator[Target]:
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples, SIZE, SIZE)))
    tars = bench.tars(jpegs)
    release, raw = bench.release("kept", tars), bench.release("raw", tars, "raw")
    contenders = {RAW: bench.ours(raw(), epochs=8), FLOAT: bench.ours(release(dtype=torch.float32))}
    contenders |= bench.contenders(jpegs, tars, release)
    runs = bench.compare(f"256x256, {_kilobytes(jpegs)}", contenders, {RAW: bench.ours(raw())})
    yield Target.of_rates("`Images`, 256x256", STOCK, runs[PROCESSES], runs[STOCK], 4.5)
    yield Target.of_rates("`Images`, 256x256, float32", STOCK, runs[FLOAT], runs[STOCK], 2.8)
    yield Target.of_rates("`Images`, 256x256, raw", STOCK, runs[RAW], runs[STOCK], 35)
    yield from _against_tuned("`Images`, 256x256", runs, litdata=1.5, spdl=1.1)
    print(f"\nBare decoding itself is {ratio(runs[BARE], runs[STOCK]):.2f} times stock webdataset.")


def resized(bench: Bench) -> Iterator[Target]:
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples // 2, 500, 375)))
    tars = bench.tars(jpegs)
    contenders = bench.contenders(jpegs, tars, bench.release("kept", tars))
    runs = bench.compare(f"500x375 to 256, {_kilobytes(jpegs)}", contenders, {})
    yield from _against_tuned("`Images`, 500x375", runs, litdata=1.1, spdl=1.0)


def busy(bench: Bench) -> Iterator[Target]:
    """After each batch the main thread runs Python for as long as one worker needs for a batch."""
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples, SIZE, SIZE)))
    dataset = Images(bench.tars(jpegs), size=SIZE)
    idle = bench.ours(dataset, workers=1)
    seconds = BATCH / max(harness.measure(idle).per_second for _ in range(3))

    def spinning(loader: Loader) -> Contender:
        def run() -> int:
            samples = 0
            for batch in loader:
                samples += len(batch["image"])
                until = time.perf_counter() + seconds
                while time.perf_counter() < until:
                    pass
            return samples

        return run

    contenders = {"processes, idle": idle}
    for backend in ("processes", "threads"):
        contenders[f"{backend}, busy"] = spinning(bench.loader(dataset, workers=1, backend=backend))
    runs = harness.alternate(contenders, bench.rounds)
    harness.print_rates("256x256, one worker", runs)
    both = runs["processes, busy"], runs["processes, idle"]
    yield Target.of_rates(
        "`Images`, main thread busy in Python", "an idle one", *both, 0.8, wall=True
    )


def _against_tuned(
    work: str, runs: Mapping[str, list[Run]], *, litdata: float, spdl: float
) -> Iterator[Target]:
    yield Target.of_rates(f"{work}, processes", BARE, runs[PROCESSES], runs[BARE], 0.85)
    yield Target.of_rates(f"{work}, threads", BARE, runs[THREADS], runs[BARE], 0.92)
    if LITDATA in runs:
        yield Target.of_rates(
            f"{work}, processes", LITDATA, runs[PROCESSES], runs[LITDATA], litdata
        )
        best = max(runs[PROCESSES], runs[THREADS], key=lambda ours: ratio(ours, runs[SPDL]))
        yield Target.of_rates(f"{work}, best backend", SPDL, best, runs[SPDL], spdl)


def _kilobytes(jpegs: Sequence[bytes]) -> str:
    return f"JPEGs of {statistics.mean(map(len, jpegs)) / 1000:.0f} kB"


def main() -> None:
    parts = {part.__name__: part for part in (small, resized, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", action="store_true", help="run it in .venv-peers")
    given = parser.parse_args()
    torch.set_num_threads(1)  # as in every contender's workers
    peers = ("litdata", "spdl") if given.peers else ()
    harness.print_machine("torch", "pillow", "simplejpeg", "webdataset", *peers)
    targets: list[Target] = []
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as loaders:
            os.environ["SHARDYARD_CACHE"] = f"{folder}/cache"
            sizes = (given.samples, given.workers, given.rounds)
            targets += parts[name](Bench(Path(folder), *sizes, given.peers, loaders))
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
