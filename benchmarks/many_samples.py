"""The memory of checking and publishing many samples, and many shards. The data is synthetic.

python -m benchmarks.many_samples [FOLDER] [--samples 2000000 20000000] [--shards 100000]

Indexing that many samples would take most of the time, so the shards are prepared by a shortcut:
each tar holds one sample, its index and sample table are made up, and no shard is checked alone.
What is measured is the unchanged `shardyard build`, which reads no tar of a shard that is built.
"""

import argparse
import multiprocessing
import os
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa

from benchmarks.harness import Target, figure, print_machine, print_table, print_targets
from benchmarks.many_shards import SHARDYARD, Cost, describe, run

SAMPLES_A_TAR = 10_000
CATALOG = "datasets:\n  web: {recipe: tars, source: data}\n"
BUILD = ["build", "--no-dagster"]
WORK = ("checking and publishing", "nothing to do")
MAX_GROWTH = 1.5
MAX_BYTES = 2e9


def prepare(project: Path, tars: int, samples: int) -> None:
    """Leave a store with all shards, each of that many samples, and no release."""
    (project / "data").mkdir(parents=True)
    (project / "shardyard.yaml").write_text(CATALOG)
    for number in range(tars):
        header = tarfile.TarInfo(f"{number}.bin").tobuf()
        (project / f"data/{number:06d}.tar").write_bytes(header + bytes(2 * tarfile.BLOCKSIZE))
    tasks = min(os.cpu_count() or 1, 4)
    names = [f"{number}/{tasks}" for number in range(tasks)]
    with ProcessPoolExecutor(tasks, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(build_task, project, samples), names))


def build_task(project: Path, samples: int, task: str) -> None:
    from shardyard import cli
    from shardyard_assets.recipes.tars.recipe import TarsRecipe
    from shardyard_store.formats.tar.index import INDEX_FILE
    from shardyard_store.io.local import LocalFolder

    first = {}

    def build(recipe, job, index=TarsRecipe.build):
        [tar] = job.inputs()
        if not first:
            index(recipe, job)
            first.update(index=(job.folder / INDEX_FILE).read_bytes(), details=dict(job.details))
        (job.folder / INDEX_FILE).write_bytes(first["index"])
        job.details |= first["details"] | {"tar": tar.source, "sha256": job.digest(tar)}
        return made_up(tar.source, samples)

    def skip(*_):
        return None

    os.chdir(project)
    sys.argv = ["shardyard", *BUILD, "--engine", "inline", "--task", task]
    with (
        patch.multiple(TarsRecipe, build=build, schema=skip),
        patch.multiple(
            "shardyard_assets.building.shard_task", check_schema=skip, check_reads_back=skip
        ),
        patch("os.fsync", skip),
        tempfile.TemporaryDirectory(dir=project) as scratch,
        patch.object(LocalFolder, "scratch", lambda _: nullcontext(Path(scratch))),
        redirect_stdout(sys.stderr),
    ):
        try:
            cli.main()
        except SystemExit as ended:
            if ended.code:
                raise RuntimeError(f"Preparing {project} failed.") from None


def made_up(tar: str, samples: int) -> pa.Table:
    """The table that `tars` writes for labelled images. One in a hundred is a duplicate."""
    number = int(Path(tar).stem)
    random = np.random.default_rng(number)
    hashes = np.frombuffer(random.bytes(32 * samples).hex().encode(), "S64").copy()
    hashes[99::100] = hashes[: samples // 100]
    keys = np.arange(samples) + number * samples
    columns = {
        "key": pa.array(keys).cast(pa.string()),
        "source": pa.repeat(tar, samples),
        "content_hash": pa.array(hashes, pa.string()),
        "size": np.full(samples, 50_000),
        "media_hash": pa.array(hashes, pa.string()),
        "label": random.integers(0, 1000, samples),
    }
    return pa.table(columns)


def measure(under: Path | None, tars: int, samples: int, builds: int) -> list[Cost]:
    """The first build checks and publishes the shards, and any other has nothing to do."""
    costs = []
    with tempfile.TemporaryDirectory(dir=under) as folder:
        prepare(project := Path(folder).absolute(), tars, samples)
        for work in WORK[:builds]:
            costs.append(run(project, [*SHARDYARD, *BUILD]))
            print(f"{tars:,} tars of {samples:,}, {work}: {describe(costs[-1])}", flush=True)
    return costs


def megabytes(cost: Cost) -> str:
    return f"{figure(cost.peak_bytes / 1e6)} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="where to put the temporary stores")
    parser.add_argument("--samples", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--shards", type=int, default=100_000)
    options = parser.parse_args()
    for name in ("SHARDYARD_CATALOG", "SHARDYARD_STORE"):
        os.environ.pop(name, None)
    print_machine("pyarrow", "pydantic")
    few, many = (f"{count:,} samples" for count in options.samples)
    tiny = f"{options.shards:,} tiny shards"
    small, large = (
        measure(options.folder, count // SAMPLES_A_TAR, SAMPLES_A_TAR, 2)
        for count in options.samples
    )
    [published] = measure(options.folder, options.shards, 1, 1)
    rows = [[few, *map(describe, small)], [many, *map(describe, large)]]
    rows.append([tiny, describe(published), ""])
    print_table(["`tars`", *WORK], rows)
    growth = Target(
        f"`tars`, nothing to do: memory at {many}",
        few,
        large[1].peak_bytes / small[1].peak_bytes,
        MAX_GROWTH,
        at_most=True,
        ours=megabytes(large[1]),
        baseline=megabytes(small[1]),
    )
    limit = Target(
        f"publishing {tiny}: memory",
        "2 GB",
        published.peak_bytes / MAX_BYTES,
        1,
        at_most=True,
        ours=megabytes(published),
    )
    print_targets([growth, limit])


if __name__ == "__main__":
    main()
