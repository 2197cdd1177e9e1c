"""How fast a view is built and how little it stores, and how near-duplicate search grows."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks import harness
from benchmarks.harness import Target
from shardyard_assets.building.build import build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_assets.recipes.view.near_duplicates import group_hashes
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.manifest import Manifest, Rejects, Split
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard, StoredFile, shard_checksum
from shardyard_store.releases.store import Store, StoredDataset

_PER_SHARD, _DISTANCE = 10_000, 31
_WHERE = "width >= 512 and similarity > 0.25 and length(text) > 5"


def synthetic_table(first: int, random: np.random.Generator) -> pa.Table:
    """The sample table of one shard, like that of img2dataset's tars."""
    numbers = range(first, first + _PER_SHARD)
    hashes = [random.bytes(32).hex() for _ in numbers]
    return pa.table(
        {
            "key": [f"{number:09d}" for number in numbers],
            "source": [f"{first // _PER_SHARD:05d}.tar"] * _PER_SHARD,
            "content_hash": hashes,
            "media_hash": hashes[::-1],
            "text": [f"a synthetic caption of the usual length, number {n}" for n in numbers],
            "width": random.integers(256, 1024, _PER_SHARD),
            "height": random.integers(256, 1024, _PER_SHARD),
            "json.url": [f"https://example.org/pictures/{number}.jpg" for number in numbers],
            "json.similarity": random.random(_PER_SHARD),
        }
    )


def write_parent(stored: StoredDataset, samples: int) -> None:
    """Publish a release of sample tables alone, which is all that building a view reads."""
    random, shards = np.random.default_rng(0), []
    for first in range(0, samples, _PER_SHARD):
        data = table_to_bytes(synthetic_table(first, random))
        files = {SAMPLE_TABLE: StoredFile(size=len(data), sha256=hash_bytes(data))}
        counts = {"samples": _PER_SHARD, "rejected": 0}
        checksum = shard_checksum(files, {})
        shard = Shard(id=f"train-{first}", fingerprint="", checksum=checksum, files=files, **counts)
        stored.folder.write(stored.shard_file(shard, SAMPLE_TABLE), data)
        shards.append(shard)
    manifest = Manifest(
        dataset=stored.name,
        version="",
        recipe="tars",
        recipe_revision=1,
        revision=0,
        params={},
        tables={},
        splits={"train": Split(source="/synthetic", shards=shards)},
        checks=[],
        created="",
        libraries={},
    )
    manifest = manifest.model_copy(update={"version": manifest.content_version()})
    stored.add_release(manifest, Rejects(splits={}))
    stored.pointers.move_latest(manifest.version, expected=None)


def view_targets(root: Path, samples: int, rounds: int) -> list[Target]:
    """Build new views, with all checks, in this process. The first pays for the start-up."""
    store = Store(root / "store")
    store.prepare_to_write()
    write_parent(store.dataset("web"), samples)
    view = {"recipe": "view", "from": "web", "params": {"where": _WHERE}}
    names = [f"view{number}" for number in range(rounds + 1)]
    datasets = {"web": {"recipe": "tars", "source": "synthetic"}} | dict.fromkeys(names, view)
    catalog = root / "shardyard.yaml"
    catalog.write_text(json.dumps({"engine": {"kind": "inline"}, "datasets": datasets}))
    entries = iter(load_catalog(catalog).select(names))

    def build() -> int:
        if not (report := build_dataset(next(entries), Progress())).published:
            raise RuntimeError(report.errors)
        return samples

    runs = harness.alternate({"a view with a `where`": build}, rounds)
    harness.print_rates(f"{samples:,} synthetic samples", runs)
    [rate] = (float(np.median([run.per_cpu_second for run in each])) for each in runs.values())
    size = sum(entry.size for entry in store.folder.walk(store.dataset(names[0]).prefix)) / samples
    work = f"a view of {samples:,} samples"
    return [
        Target(work, "500,000 a CPU-second", rate / 500_000, 1, ours=harness.figure(rate)),
        Target(f"{work}, stored", "16 bytes each", size / 16, 1, True, f"{size:.1f} bytes"),
    ]


def synthetic_hashes(count: int) -> NDArray[np.uint8]:
    """Random hashes. A tenth are copies of others, with 1 to 31 bits flipped."""
    random = np.random.default_rng(count)
    hashes = random.integers(0, 256, (count, 32), np.uint8)
    copies = count // 10
    flips = np.arange(256) < random.integers(1, _DISTANCE + 1, (copies, 1))
    hashes[:copies] = hashes[-copies:] ^ np.packbits(random.permuted(flips, axis=1), axis=1)
    return random.permutation(hashes)


def recall(hashes: NDArray[np.uint8], groups: NDArray[np.int64], queries: int = 5000) -> float:
    """Of the pairs that brute force finds for the first hashes, the share that are in one group."""
    import faiss

    index = faiss.IndexBinaryFlat(256)
    index.add(hashes)
    ends, _, found = index.range_search(hashes[:queries], _DISTANCE + 1)
    asked = np.repeat(np.arange(len(ends) - 1), np.diff(ends).astype(np.int64))
    return float((groups[asked] == groups[found])[asked != found].mean())


def duplicate_targets(count: int) -> list[Target]:
    group_hashes(synthetic_hashes(1000), _DISTANCE)  # imports faiss
    seconds, groups = [], []
    for size in (count // 10, count):
        hashes = synthetic_hashes(size)

        def search(hashes: NDArray[np.uint8] = hashes) -> int:
            groups.append(group_hashes(hashes, _DISTANCE))
            return len(hashes)

        seconds.append(harness.measure(search).cpu_seconds)
    small, large = seconds
    work = f"near-duplicates among {count:,} hashes"
    return [
        Target(
            work, "a tenth of them", large / small, 20, True, f"{large:.1f} s", f"{small:.2f} s"
        ),
        Target(f"{work}, pairs found", "brute force", recall(hashes, groups[-1]), 0.98),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2_000_000, help="of the view's parent")
    parser.add_argument("--hashes", type=int, default=1_000_000, help="in the larger search")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    harness.print_machine("duckdb", "faiss-cpu", "pyarrow")
    with tempfile.TemporaryDirectory() as temporary:
        targets = view_targets(Path(temporary), given.samples, given.rounds)
    harness.print_targets([*targets, *duplicate_targets(given.hashes)])


if __name__ == "__main__":
    main()
