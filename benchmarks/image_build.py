"""`shardyard build` on folders of JPEGs: beside bare decoding, on two workers, and with no work.

Each run is the whole command, from the start of Python to the published release.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median

import simplejpeg

from benchmarks import harness, photos
from benchmarks.harness import Contender, Run, Target, ratio

BARE, ONE, TWO = "bare decoding", "build, one worker", "build, two workers"
_DISTINCT, _CLASSES = 200, 20


@dataclass(frozen=True)
class Bench:
    root: Path
    given: argparse.Namespace

    def jpegs(self) -> list[bytes]:
        return list(map(photos.as_jpeg, photos.crops(_DISTINCT, *self.given.size)))

    def folders(self, name: str, jpegs: Sequence[bytes], files: int) -> Path:
        for number, jpeg in enumerate(islice(cycle(jpegs), files)):
            path = self.root / name / f"class{number % _CLASSES}" / f"{number:07d}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jpeg)
        os.sync()  # or the first build would wait for these writes
        return self.root / name

    def build(self, source: Path, workers: int, *, afresh: bool) -> Contender:
        stores = count()

        def run() -> int:
            store = f"store-{source.name}-{workers}-{next(stores) if afresh else 0}"
            entry = {"recipe": "images", "source": str(source), "params": {"max_count": 1000}}
            catalog = self.root / "shardyard.yaml"
            catalog.write_text(json.dumps({"store": store, "datasets": {"photos": entry}}))
            command = [sys.executable, "-m", "shardyard", "build", "--json", f"--workers={workers}"]
            command += [f"--catalog={catalog}", *([] if self.given.dagster else ["--no-dagster"])]
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
            return int(json.loads(done.stdout)["datasets"]["photos"]["samples"])

        return run


def first(bench: Bench) -> Iterator[Target]:
    jpegs, files = bench.jpegs(), bench.given.files
    source = bench.folders("photos", jpegs, files)
    contenders = {
        BARE: lambda: sum(
            len(simplejpeg.decode_jpeg(x)) > 0 for x in islice(cycle(jpegs), files // 4)
        ),
        ONE: bench.build(source, 1, afresh=True),
        TWO: bench.build(source, 2, afresh=True),
    }
    # No run to warm up: each build is a new process, and the files were only just written.
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for number in range(bench.given.rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            runs[name].append(harness.measure(contenders[name]))
    title = "{:,} JPEGs of {}x{}".format(files, *bench.given.size)
    harness.print_rates(title, runs)
    yield Target.of_rates(f"`build` of {title}", BARE, runs[ONE], runs[BARE], 0.6)
    yield Target.of_rates("`build`, two workers", "one", runs[TWO], runs[ONE], 1.8, wall=True)


def again(bench: Bench) -> Iterator[Target]:
    jpegs = list(map(photos.as_jpeg, photos.crops(_DISTINCT, 32, 32)))
    contenders = {
        f"{files:,} files": bench.build(bench.folders(f"f{files}", jpegs, files), 2, afresh=False)
        for files in (bench.given.files // 10, bench.given.files)
    }
    runs = harness.alternate(contenders, bench.given.rounds)
    harness.print_rates("build with nothing to do", runs)
    few, many = runs.values()
    work = "`build` with nothing to do, 10 times the files"
    times = (f"{median(run.wall_seconds for run in each):.2f} s" for each in (many, few))
    yield Target(work, "a tenth of them", 10 * ratio(few, many, wall=True), 10, True, *times)


def main() -> None:
    parts = {part.__name__: part for part in (first, again)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--size", type=int, nargs=2, default=[500, 375], metavar=("W", "H"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dagster", action="store_true", help="build through Dagster")
    given = parser.parse_args()
    harness.print_machine("simplejpeg", "pandera", "pyarrow")
    targets: list[Target] = []
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder:
            targets += parts[name](Bench(Path(folder), given))
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
