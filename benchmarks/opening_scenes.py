"""Opening 22,000 scenes of 8,192 points, beside unpickling them. Each runs in a fresh process.

It needs 7 GB of disk and 12 GB of memory. All scenes are copies of one synthetic house, and the
pickled shards are links to one file, which spares the unpickling any wait for the disk.
"""

import argparse
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import yaml

from benchmarks import harness
from shardyard import hoho
from shardyard.demo.houses import make_scene
from shardyard_assets.building.build import build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_assets.recipes import Input, Listing, Params, ShardJob, SourceAccess, SplitSource
from shardyard_assets.recipes.records import Record, RecordRecipe
from shardyard_loaders import Loader, Scenes
from shardyard_store.formats.hoho.scenes import stored_scene
from shardyard_store.hashing import hash_json

PER_SHARD, BATCH, STEPS = 250, 16, 100


class CopiesParams(Params):
    shards: int


class Copies(RecordRecipe[CopiesParams]):
    """Writes what the `scenes` recipe would, without featurising 22,000 times."""

    Params = CopiesParams

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        return Listing([Input(f"{n:04d}", "synthetic") for n in range(self.params.shards)])

    def records(self, job: ShardJob) -> Iterator[Record]:
        scene = stored_scene(_record())
        for key in (f"{each.key}{n:03d}" for each in job.inputs() for n in range(PER_SHARD)):
            yield Record(key, "synthetic", hash_json(key), scene)


@cache
def _record() -> dict[str, Any]:
    return hoho.process_sample({"__key__": "order_0", **make_scene(0).members})


def prepare(folder: Path, shards: int) -> None:
    """What an earlier run left in the folder is used again."""
    folder.mkdir(parents=True, exist_ok=True)
    first, *others = (folder / hoho.shard_filename("train", n, shards) for n in range(shards))
    if not first.exists():
        first.write_bytes(pickle.dumps([deepcopy(_record()) for _ in range(PER_SHARD)]))
        for path in others:
            os.link(first, path)
    entry = {
        "recipe": "benchmarks.opening_scenes:Copies",
        "source": ".",
        "params": {"shards": shards},
    }
    catalog = {"engine": {"kind": "inline"}, "datasets": {"houses": entry}}
    (folder / "shardyard.yaml").write_text(yaml.safe_dump(catalog))
    report = build_dataset(load_catalog(folder).datasets["houses"], Progress())
    assert report.published, report.errors


def mapped(folder: Path) -> tuple[float, int]:
    """Seconds to the first batch, and private bytes after many that reach into every shard."""
    memory, start = harness.tree_private_bytes(), time.perf_counter()
    batches = iter(Loader(Scenes("houses", store=folder / "store"), BATCH, workers=0))
    next(batches)
    seconds = time.perf_counter() - start
    for _ in zip(range(STEPS), batches, strict=False):
        pass
    return seconds, harness.tree_private_bytes() - memory


def unpickled(folder: Path) -> tuple[float, int]:
    memory, start = harness.tree_private_bytes(), time.perf_counter()
    records = []
    for path in hoho.discover_shards(folder):
        with open(path, "rb") as file:
            records += pickle.load(file)
    return time.perf_counter() - start, harness.tree_private_bytes() - memory


def in_new_process(way: Callable[[Path], tuple[float, int]], folder: Path) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(way, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=22_000 // PER_SHARD)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the data for another run")
    given = parser.parse_args()
    harness.print_machine("torch", "pyarrow")
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.folder or Path(temporary)
        prepare(folder, given.shards)
        harness.evict(folder / "store")
        cold = in_new_process(mapped, folder)
        runs = [
            [in_new_process(way, folder) for way in (mapped, unpickled)]
            for _ in range(given.rounds)
        ]
    ours, theirs = (
        [statistics.median(values) for values in zip(*way, strict=True)]
        for way in zip(*runs, strict=True)
    )
    figures = {"Scenes": ours, "Scenes, cold": cold, "unpickling": theirs}
    harness.print_table(
        [f"{given.shards * PER_SHARD:,} scenes", "seconds to open", "private MB"],
        [[name, f"{took:.3f}", f"{size / 1e6:,.0f}"] for name, (took, size) in figures.items()],
    )
    seconds = (f"{harness.figure(each[0])} s" for each in (ours, theirs))
    sizes = (f"{each[1] / 1e6:,.0f} MB" for each in (ours, theirs))
    harness.print_targets(
        harness.Target(
            f"`Scenes`: {work}", "unpickling", theirs[at] / ours[at], bound, False, *both
        )
        for at, (work, bound, both) in enumerate(
            [("opening, times as fast", 50, seconds), ("private memory, times as small", 20, sizes)]
        )
    )


if __name__ == "__main__":
    main()
