"""`shardyard build` on folders of JPEGs: beside bare decoding, on two workers, and with no work.

Each run is the whole command, from the start of Python to the published release. The sources
lie in memory where the system has a folder there, since some machines empty their page cache
during a run. The store is on a disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import simplejpeg

from benchmarks import harness, photos
from benchmarks.harness import Contender, Run, Target, ratio

BARE, ONE, TWO = "bare decoding", "build, one worker", "build, two workers"
BARE_TWO = "bare decoding, two processes"
_DISTINCT, _CLASSES = 200, 20
_MEMORY = Path("/dev/shm")
_MOST_BYTES_A_FILE = 100_000


@dataclass(frozen=True)
class Bench:
    root: Path
    sources: Path
    given: argparse.Namespace

    def jpegs(self) -> list[bytes]:
        return list(map(photos.as_jpeg, photos.crops(_DISTINCT, *self.given.size)))

    def folders(self, name: str, jpegs: Sequence[bytes], files: int) -> Path:
        for number, jpeg in enumerate(islice(cycle(jpegs), files)):
            path = self.sources / name / f"class{number % _CLASSES}" / f"{number:07d}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photos.numbered(jpeg, number))
        os.sync()  # or the first build would wait for these writes
        return self.sources / name

    def build(self, source: Path, workers: int) -> Contender:
        def run() -> int:
            store = f"stores/{source.name}"
            entry = {"recipe": "images", "source": str(source), "params": {"max_count": 1000}}
            catalog = self.root / "shardyard.yaml"
            catalog.write_text(json.dumps({"store": store, "datasets": {"photos": entry}}))
            command = [sys.executable, "-m", "shardyard", "build", "--json", f"--workers={workers}"]
            command += [f"--catalog={catalog}", *([] if self.given.dagster else ["--no-dagster"])]
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
            return int(json.loads(done.stdout)["datasets"]["photos"]["samples"])

        return run


def decode(jpegs: Sequence[bytes], count: int) -> int:
    return sum(len(simplejpeg.decode_jpeg(each)) > 0 for each in islice(cycle(jpegs), count))


def decode_in_two(jpegs: Sequence[bytes], count: int) -> int:
    """What a second core gives at best. It is little where the two share one physical core."""
    with ProcessPoolExecutor(2) as pool:
        return sum(pool.map(decode, [jpegs] * 2, [count] * 2))


def first(bench: Bench) -> Iterator[Target]:
    jpegs, files = bench.jpegs(), bench.given.files
    source = bench.folders("photos", jpegs, files)
    contenders = {
        BARE: partial(decode, jpegs, files // 4),
        ONE: bench.build(source, 1),
        TWO: bench.build(source, 2),
        BARE_TWO: partial(decode_in_two, jpegs, files // 4),
    }
    # No run to warm up: each build is a new process, and the files were only just written.
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for number in range(bench.given.rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            runs[name].append(harness.measure(contenders[name]))
            shutil.rmtree(bench.root / "stores", ignore_errors=True)
            os.sync()
    title = "{:,} JPEGs of {}x{}".format(files, *bench.given.size)
    harness.print_rates(title, runs)
    print(f"\nTwo bare decoders are {ratio(runs[BARE_TWO], runs[BARE], wall=True):.2f} times one.")
    yield Target.of_rates(f"`build` of {title}", BARE, runs[ONE], runs[BARE], 0.6)
    yield Target.of_rates("`build`, two workers", "one", runs[TWO], runs[ONE], 1.8, wall=True)


def again(bench: Bench) -> Iterator[Target]:
    jpegs = list(map(photos.as_jpeg, photos.crops(_DISTINCT, 32, 32)))
    contenders = {
        f"{files:,} files": bench.build(bench.folders(f"f{files}", jpegs, files), 2)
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
    fits = _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free > given.files * _MOST_BYTES_A_FILE
    for name in given.only:
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryDirectory(dir=_MEMORY if fits else None) as sources,
        ):
            targets += parts[name](Bench(Path(folder), Path(sources), given))
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
