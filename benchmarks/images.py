"""`Images` beside stock webdataset and bare decoding and, with --peers, LitData and SPDL."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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
FLOAT, RAW = "Images, float32", "Images, raw"
_PER_TAR = 256


@dataclass(frozen=True)
class Bench:
    root: Path
    samples: int
    workers: int
    rounds: int
    peers: bool
    loaders: ExitStack

    def ours(
        self, folder: Path, *, epochs: int = 1, dtype: torch.dtype = torch.uint8, **options: Any
    ) -> Contender:
        loader = self.loader(folder, dtype, **options)
        return lambda: sum(len(batch["image"]) for _ in range(epochs) for batch in loader)

    def loader(self, folder: Path, dtype: torch.dtype = torch.uint8, **options: Any) -> Loader:
        dataset = Images(folder, size=SIZE, dtype=dtype)
        options = {"workers": self.workers} | options
        return self.loaders.enter_context(Loader(dataset, BATCH, **options))

    def contenders(self, name: str, jpegs: Sequence[bytes]) -> dict[str, Contender]:
        folder = photos.write_tars(self.root / name, _labelled("jpg", jpegs), _PER_TAR)
        contenders = {
            STOCK: others.stock_webdataset(folder, self.workers),
            PROCESSES: self.ours(folder, backend="processes"),
            BARE: others.bare(jpegs),
            THREADS: self.ours(folder, backend="threads"),
        }
        if self.peers:
            contenders[SPDL] = others.tuned_spdl(folder, self.workers)
            contenders[LITDATA] = others.tuned_litdata(jpegs, folder / "litdata", self.workers)
        return contenders

    def compare(self, title: str, contenders: Mapping[str, Contender]) -> dict[str, list[Run]]:
        runs = harness.alternate(contenders, self.rounds)
        cold = {}
        for name in contenders.keys() - {BARE, RAW}:
            harness.evict(self.root)
            cold[name] = harness.measure(contenders[name])
        if RAW in contenders:  # its usual run is several epochs, of which only the first is cold
            once = self.ours(self.root / "raw")
            once()
            harness.evict(self.root)
            cold[RAW] = harness.measure(once)
        harness.print_rates(title, runs, cold)
        return runs


def small(bench: Bench) -> Iterator[Target]:
    images = list(photos.crops(bench.samples, SIZE, SIZE))
    jpegs = list(map(photos.as_jpeg, images))
    raw = _labelled("image.npy", list(map(photos.as_npy, images)))
    contenders = bench.contenders("small", jpegs)
    contenders[FLOAT] = bench.ours(bench.root / "small", dtype=torch.float32)
    contenders[RAW] = bench.ours(photos.write_tars(bench.root / "raw", raw, _PER_TAR), epochs=8)
    runs = bench.compare(f"256x256, {_kilobytes(jpegs)}", contenders)
    yield Target("256x256, processes", STOCK, ratio(runs[PROCESSES], runs[STOCK]), 4.5)
    yield Target("256x256, float32", STOCK, ratio(runs[FLOAT], runs[STOCK]), 2.8)
    yield Target("256x256, raw", STOCK, ratio(runs[RAW], runs[STOCK]), 35)
    yield from _against_tuned("256x256", runs, litdata=1.5, spdl=1.1)
    print(f"\nBare decoding itself is {ratio(runs[BARE], runs[STOCK]):.2f} times stock webdataset.")


def resized(bench: Bench) -> Iterator[Target]:
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples // 2, 500, 375)))
    runs = bench.compare(f"500x375 to 256, {_kilobytes(jpegs)}", bench.contenders("resized", jpegs))
    yield from _against_tuned("500x375", runs, litdata=1.1, spdl=1.0)


def busy(bench: Bench) -> Iterator[Target]:
    """After each batch the main thread runs Python for as long as one worker needs for a batch."""
    jpegs = list(map(photos.as_jpeg, photos.crops(bench.samples, SIZE, SIZE)))
    folder = photos.write_tars(bench.root / "busy", _labelled("jpg", jpegs), _PER_TAR)
    idle = bench.ours(folder, workers=1)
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
        contenders[f"{backend}, busy"] = spinning(bench.loader(folder, workers=1, backend=backend))
    runs = harness.alternate(contenders, bench.rounds)
    harness.print_rates("256x256, one worker", runs)
    measured = ratio(runs["processes, busy"], runs["processes, idle"], wall=True)
    yield Target("main thread busy in Python", "an idle one, in wall time", measured, 0.8)


def _against_tuned(
    work: str, runs: Mapping[str, list[Run]], *, litdata: float, spdl: float
) -> Iterator[Target]:
    yield Target(f"{work}, processes", BARE, ratio(runs[PROCESSES], runs[BARE]), 0.85)
    yield Target(f"{work}, threads", BARE, ratio(runs[THREADS], runs[BARE]), 0.92)
    if LITDATA in runs:
        yield Target(f"{work}, processes", LITDATA, ratio(runs[PROCESSES], runs[LITDATA]), litdata)
        best = max(ratio(runs[ours], runs[SPDL]) for ours in (PROCESSES, THREADS))
        yield Target(f"{work}, best backend", SPDL, best, spdl)


def _labelled(suffix: str, images: Sequence[bytes]) -> Iterator[dict[str, bytes]]:
    return ({suffix: data, "cls": b"%d" % (n % 1000)} for n, data in enumerate(images))


def _kilobytes(jpegs: Sequence[bytes]) -> str:
    return f"JPEGs of {statistics.mean(map(len, jpegs)) / 1000:.0f} kB"


def main() -> None:
    parts = {part.__name__: part for part in (small, resized, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", action="store_true", help="needs benchmarks/peers.sh")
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
