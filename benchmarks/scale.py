"""How opening, resuming and memory grow with the number of samples, on synthetic data.

By default, from 200,000 samples to 2 million, in place with the index cached. With `--release`,
from a release of 10^7 samples to one of 10^9, as rank 517 of 1,024.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import harness, photos
from benchmarks.harness import Target
from shardyard_loaders import Images, Loader
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE
from shardyard_store.formats.tar.writer import TarWriter
from shardyard_store.hashing import hash_file
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.manifest import Manifest, Rejects, Split
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard, StoredFile, shard_checksum
from shardyard_store.releases.store import Store

_PER_TAR, _BATCH = 10_000, 64
_MEASURES = ("opening, ms", "first batch, ms", "resume at 90%, ms", "private memory, MB")

Open = Callable[..., Images]


def write_shard(folder: Path) -> Path:
    folder.mkdir()
    jpegs = cycle(map(photos.as_jpeg, photos.crops(256, 256, 256)))
    with open(folder / TAR_FILE, "wb") as file:
        tar = TarWriter(file)
        for number, data in enumerate(islice(jpegs, _PER_TAR)):
            tar.add(f"{number:09d}", {"jpg": data, "cls": b"0"})
        tar.finish()
    (folder / INDEX_FILE).write_bytes(table_to_bytes(index := tar.checked_index()))
    (folder / SAMPLE_TABLE).write_bytes(table_to_bytes(index.select(["key"])))
    return folder


def linked_tars(shard: Path, folder: Path, samples: int) -> Open:
    """Links to one tar. Each is indexed and opened as a tar of its own, but they take no room."""
    folder.mkdir()
    for number in range(samples // _PER_TAR):
        os.link(shard / TAR_FILE, folder / f"{number:05d}.tar")
    return partial(Images, folder)


def linked_release(shard: Path, folder: Path, samples: int) -> Open:
    """Publish a release whose shards' folders all link to one."""
    (store := Store(folder)).prepare_to_write()
    stored = store.dataset("linked")
    files = {
        f.name: StoredFile(size=f.stat().st_size, sha256=hash_file(f)) for f in shard.iterdir()
    }
    details = {"suffixes": ["jpg", "cls"]}
    checksum = shard_checksum(files, details)
    same = {"checksum": checksum, "samples": _PER_TAR, "files": files, "details": details}
    shards = [
        Shard(id=f"train-{number:012x}", fingerprint=f"{number:032x}", rejected=0, **same)
        for number in range(samples // _PER_TAR)
    ]
    stored.shard_path(shards[0]).parent.mkdir(parents=True)
    for each in shards:
        stored.shard_path(each).symlink_to(shard)
    manifest = Manifest(
        dataset=stored.name,
        version="",
        recipe="images",
        recipe_revision=1,
        revision=0,
        params={},
        tables={"task": "classification", "classes": ["photo"]},
        splits={"train": Split(source="/synthetic", shards=shards)},
        checks=[],
        created="",
        libraries={},
    )
    manifest = manifest.model_copy(update={"version": manifest.content_version()})
    stored.add_release(manifest, Rejects(splits={}))
    stored.pointers.move_latest(manifest.version, expected=None)
    return partial(Images, stored.name, store=folder)


def state_at_90_percent(dataset: Open, ranks: dict[str, Any]) -> dict[str, Any]:
    """As a loader would save it, without reading nine tenths of the data to get there."""
    loader = Loader(dataset(), _BATCH, **ranks)
    state = loader.state_dict()
    state["step"] = len(loader) * 9 // 10
    state["sources"][0]["position"] = state["step"] * state["global_batch"]
    return state


def start(
    dataset: Open, ranks: dict[str, Any], state: dict[str, Any] | None, batches: int
) -> tuple[float, float, float]:
    """Seconds to open and to the first batch, and the private bytes added by `batches` more."""
    before, started = harness.tree_private_bytes(), time.perf_counter()
    with Loader(dataset(size=256), _BATCH, workers=2, **ranks) as loader:
        opened = time.perf_counter() - started
        if state:
            loader.load_state_dict(state)
        stream = iter(loader)
        next(stream)
        seconds = time.perf_counter() - started
        for _ in islice(stream, batches):
            pass
        return opened, seconds, harness.tree_private_bytes() - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", action="store_true", help="compare 10^7 samples with 10^9")
    parser.add_argument("--samples", type=int, help="of the smaller dataset")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    harness.print_machine("torch", "pyarrow")
    if given.release:
        make, small, factor, limit = linked_release, given.samples or 10**7, 100, 3.0
        ranks, part = {"rank": 517, "world_size": 1024}, "a hundredth of them"
    else:
        make, small, factor, limit = linked_tars, given.samples or 200_000, 10, 1.5
        ranks, part = {}, "a tenth of them"
    sizes = (small, factor * small)
    found: dict[str, dict[int, list[float]]] = {n: {size: [] for size in sizes} for n in _MEASURES}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        os.environ["SHARDYARD_CACHE"] = str(root / "cache")
        shard = write_shard(root / "one")
        # The measured processes must not inherit the memory that publishing has freed.
        datasets = {size: in_new_process(make, shard, root / str(size), size) for size in sizes}
        indexing = [harness.measure(lambda each=each: len(each())) for each in datasets.values()]
        states = {size: state_at_90_percent(each, ranks) for size, each in datasets.items()}
        for _ in range(given.rounds):
            for size, dataset in datasets.items():
                # Enough batches for each worker to have opened a thousand indexes, or all.
                opened, first, memory = in_new_process(start, dataset, ranks, None, 30)
                _, resumed, _ = in_new_process(start, dataset, ranks, states[size], 0)
                values = (opened * 1e3, first * 1e3, resumed * 1e3, memory / 1e6)
                for name, value in zip(_MEASURES, values, strict=True):
                    found[name][size].append(value)
                shown = (f"{n} {x:,.0f}" for n, x in zip(_MEASURES, values, strict=True))
                print(f"{size:,} samples: {'; '.join(shown)}", flush=True)
    medians = {name: [statistics.median(found[name][s]) for s in sizes] for name in _MEASURES}
    rows = [[name, *(f"{value:,.0f}" for value in values)] for name, values in medians.items()]
    if not given.release:
        rows.append(["indexing once, s", *(f"{run.wall_seconds:,.1f}" for run in indexing)])
        del medians["opening, ms"]  # in place, it lists the tars
    harness.print_table(["samples", *(f"{size:,}" for size in sizes)], rows)
    harness.print_targets(
        Target(
            f"{work}, {sizes[1]:,} samples",
            part,
            large / less,
            limit,
            True,
            f"{large:,.0f} {unit}",
            f"{less:,.0f} {unit}",
        )
        for name, (less, large) in medians.items()
        for work, unit in [name.split(", ")]
    )


if __name__ == "__main__":
    main()
