"""How `plan` and `build` fare as the files of an `images` source grow. The images are synthetic.

python -m benchmarks.many_files [FOLDER] [--files 200000 2000000] [--source classes]

Each file takes an inode and a block of FOLDER's disk. Memory is the peak of the largest process.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.harness import Target, figure, print_machine, print_table, print_targets
from benchmarks.many_shards import SHARDYARD, Cost, describe, run

CLASSES = 100
SOURCES = {"classes": "data", "captions": "data", "csv": "data/labels.csv"}
CATALOG = "datasets:\n  squares:\n    recipe: images\n    source: {}\n"
PLAN = [*SHARDYARD, "plan"]
BUILD = [*SHARDYARD, "build", "--no-dagster"]
MAX_MEMORY_RATIO, MAX_TIME_FOR_EACH_FILE = 1.5, 1.1


def write_samples(data: Path, numbers: range, source: str) -> None:
    with multiprocessing.Pool() as pool:
        by_class = [numbers[start::CLASSES] for start in range(CLASSES)]
        pool.map(partial(write_class, data, source), filter(None, by_class))
    if source == "csv":
        with open(data / "labels.csv", "a") as table:
            table.write("" if numbers.start else "image,label\n")
            table.writelines(f"{stem_of(n)}.jpg,class{n % CLASSES}\n" for n in numbers)


def write_class(data: Path, source: str, numbers: range) -> None:
    """Write JPEGs of 8 by 8 pixels, which differ in a comment so that none is a duplicate."""
    Image.new("RGB", (8, 8), "teal").save(encoded := io.BytesIO(), "JPEG", comment=b"#" * 12)
    before, after = encoded.getvalue().split(b"#" * 12)
    (data / stem_of(numbers[0])).parent.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        stem = f"{data}/{stem_of(number)}"
        with open(f"{stem}.jpg", "wb", buffering=0) as image:
            image.write(b"%s%012d%s" % (before, number, after))
        if source == "captions":
            Path(f"{stem}.txt").write_text(f"square number {number}")


def stem_of(number: int) -> str:
    return f"class{number % CLASSES}/{number:09d}"


def measure(project: Path, count: int, source: str) -> dict[str, Cost]:
    (project / "shardyard.yaml").write_text(CATALOG.format(SOURCES[source]))
    write_samples(project / "data", range(count), source)
    costs = {}
    for work in ("`plan`", "first build", "one file added", "nothing to do"):
        if work == "one file added":
            write_samples(project / "data", range(count, count + 1), source)
        costs[work] = run(project, PLAN if work == "`plan`" else BUILD)
        print(f"{count:,} files, {work}: {describe(costs[work])}", flush=True)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="where to write, such as /dev/shm")
    parser.add_argument("--files", type=int, nargs=2, default=[200_000, 2_000_000])
    parser.add_argument("--source", choices=SOURCES, default="classes")
    options = parser.parse_args()
    for name in ("SHARDYARD_CATALOG", "SHARDYARD_STORE"):
        os.environ.pop(name, None)
    print_machine("pillow", "pyarrow")
    costs = []
    for count in options.files:
        with tempfile.TemporaryDirectory(dir=options.folder) as project:
            costs.append(measure(Path(project).absolute(), count, options.source))
    (few, many), (small, large) = options.files, costs
    heads = [f"{count:,} files" for count in options.files]
    print_table(["work", *heads], [[x, describe(small[x]), describe(large[x])] for x in small])
    print_targets(
        Target(
            f"{work}: {what} at {many:,} files",
            heads[0],
            getattr(large[work], field) / getattr(small[work], field),
            limit,
            at_most=True,
            ours=f"{figure(getattr(large[work], field) / scale)} {unit}",
            baseline=f"{figure(getattr(small[work], field) / scale)} {unit}",
        )
        for work in small
        for what, field, scale, unit, limit in (
            ("time", "seconds", 1, "s", MAX_TIME_FOR_EACH_FILE * many / few),
            ("memory", "peak_bytes", 1e6, "MB", MAX_MEMORY_RATIO),
        )
    )


if __name__ == "__main__":
    main()
