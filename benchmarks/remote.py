"""`Images` from S3 with a cold cache and 30 ms added to every request, beside its local rate.

Stock webdataset and, with --peers, LitData read from the same server. It needs `minio` on the PATH.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import harness, photos
from benchmarks import image_contenders as others
from benchmarks.harness import Run, Target
from benchmarks.image_contenders import BATCH, SIZE
from benchmarks.images import Bench
from shardyard_loaders import Images, Loader
from shardyard_loaders.order import Shuffle
from shardyard_store.folders.s3 import S3Folder
from tests.servers.bucket import Bucket
from tests.servers.minio import client_environment, find_minio, running_minio
from tests.servers.proxy import Proxy

LOCAL, FULL, BLOCKS = "Images, local", "Images, full shuffle", "Images, blocks"
WARM = "Images, full shuffle, warm cache"
STOCK, LITDATA = "webdataset, Pillow, ToTensor", "LitData"
_DELAY = 0.03
_DISTINCT = 512
_WORKS = {"small": (SIZE, SIZE, 1.0), "resized": (500, 375, 0.375)}
"""Width, height, and the part of --samples."""

Epoch = Callable[[], Iterable[int]]
"""Starts from nothing, and gives each batch's size."""


@dataclass(frozen=True)
class Measured:
    run: Run
    """Its CPU time is that of the loader alone."""
    first_batch: float
    servers_cpu: float
    requests: int


@dataclass(frozen=True)
class Servers:
    bucket: Bucket
    processes: list[psutil.Process]
    proxy: Connection

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in self.processes)

    def requests(self) -> int:
        """Since the last call."""
        self.proxy.send(None)
        count: int = self.proxy.recv()
        return count

    def measure(self, epoch: Epoch) -> Measured:
        arrivals: list[float] = []

        def read() -> int:
            started, samples = time.perf_counter(), 0
            for size in epoch():
                arrivals.append(time.perf_counter() - started)
                samples += size
            return samples

        self.requests()
        before = self.cpu_seconds()
        run = harness.measure(read)
        servers = self.cpu_seconds() - before
        own = Run(run.samples, run.cpu_seconds - servers, arrivals[-1])
        return Measured(own, arrivals[0], servers, self.requests())


def _run_proxy(upstream: str, parent: Connection) -> None:
    proxy = Proxy(upstream, _DELAY)
    parent.send(proxy.url)
    while True:
        parent.recv()
        parent.send(len(proxy.requests))
        proxy.requests.clear()


@contextmanager
def serving(folder: Path) -> Iterator[Servers]:
    with running_minio(folder) as endpoint:
        near, far = multiprocessing.Pipe()
        proxy = multiprocessing.Process(target=_run_proxy, args=(endpoint, far), daemon=True)
        proxy.start()
        try:
            os.environ.update(client_environment(near.recv()))
            bucket = Bucket(endpoint, None, "benchmark")  # type: ignore[arg-type]
            yield Servers(bucket, psutil.Process().children(), near)
        finally:
            proxy.kill()


def compare(bench: Bench, servers: Servers, width: int, height: int) -> Iterator[Target]:
    distinct = list(map(photos.as_jpeg, photos.crops(_DISTINCT, width, height)))
    jpegs = list(islice(cycle(distinct), bench.samples))
    tars, cache = bench.tars(jpegs), bench.root / "cache"
    bench.release("photos", tars)
    url = servers.bucket.upload(bench.root / "store", "store")

    def ours(store: str | Path, shuffle: Shuffle, limit: int | None = None) -> Epoch:
        def epoch() -> Iterator[int]:
            dataset = Images("photos", store=store, size=SIZE, limit=limit)
            with Loader(dataset, BATCH, shuffle=shuffle, workers=bench.workers) as loader:
                yield from (len(batch["key"]) for batch in loader)

        return epoch

    epochs = {LOCAL: ours(bench.root / "store", True), BLOCKS: ours(url, "blocks")}
    # The slow ones read a quarter of the data, which takes as long.
    epochs |= dict.fromkeys((FULL, WARM), ours(url, True, bench.samples // 4))
    some = sorted(tars.iterdir())[::4]
    for path in some:
        servers.bucket.put(f"tars/{path.name}", path.read_bytes())
    signed = [S3Folder(servers.bucket.url).signed_url(f"tars/{path.name}") for path in some]
    epochs[STOCK] = lambda: _sizes(others.stock_loader(signed, bench.workers))
    if bench.peers:
        others.write_litdata(jpegs, bench.root / "litdata")
        chunks = servers.bucket.upload(bench.root / "litdata", "litdata")
        options = {"cache_dir": str(cache), "storage_options": _litdata_options()}
        epochs[LITDATA] = lambda: _sizes(others.litdata_loader(chunks, bench.workers, **options))
    Images("photos", store=url)  # the S3 client's imports belong to no run
    results: dict[str, list[Measured]] = {name: [] for name in epochs}
    for number in range(bench.rounds):
        for name, epoch in epochs.items():
            if name in (LOCAL, BLOCKS, FULL) or number == 0:
                if name != WARM:
                    shutil.rmtree(cache, ignore_errors=True)
                results[name].append(last := servers.measure(epoch))
                print(f"{name}: {last.run.per_second:,.0f} a second", file=sys.stderr)
    work = f"{width}x{height}"
    _print(
        f"{work}, {len(jpegs):,} JPEGs of {sum(map(len, jpegs)) / len(jpegs) / 1e3:.0f} kB", results
    )
    runs = {name: [each.run for each in measured] for name, measured in results.items()}
    for name in (BLOCKS, FULL):
        title = f"{work} from S3, {name.removeprefix('Images, ')}"
        yield Target.of_rates(title, "local, in wall time", runs[name], runs[LOCAL], 0.8, wall=True)


def _litdata_options() -> dict[str, str]:
    from litdata.streaming import downloader

    # The server has no TLS, and LitData has no public setting for its fast client.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    keys = {name.lower(): os.environ[name] for name in names}
    return keys | {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}


def _sizes(batches: Iterable[Any]) -> Iterator[int]:
    return (len(batch[0]) for batch in batches)


def _print(title: str, results: Mapping[str, list[Measured]]) -> None:
    columns: dict[str, tuple[str, Callable[[Measured], float]]] = {
        "per second": (",.0f", lambda m: m.run.per_second),
        "first batch, s": (".2f", lambda m: m.first_batch),
        "requests": (",.0f", lambda m: m.requests),
        "loader's CPU, ms a sample": (".2f", lambda m: 1000 / m.run.per_cpu_second),
        "server's and proxy's": (".2f", lambda m: 1000 * m.servers_cpu / m.run.samples),
    }
    rows = [
        [name, *(format(statistics.median(map(of, each)), form) for form, of in columns.values())]
        for name, each in results.items()
    ]
    harness.print_table([title, *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_WORKS, nargs="+", default=list(_WORKS))
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peers", action="store_true", help="needs benchmarks/peers.sh")
    given = parser.parse_args()
    if not find_minio():
        parser.error("put `minio` on the PATH: conda-forge has it as minio-server")
    torch.set_num_threads(1)
    harness.print_machine("torch", "simplejpeg", "webdataset", *["litdata"] * given.peers)
    targets: list[Target] = []
    for name in given.only:
        width, height, part = _WORKS[name]
        with tempfile.TemporaryDirectory() as folder, serving(Path(folder, "minio")) as servers:
            os.environ["SHARDYARD_CACHE"] = f"{folder}/cache"
            sizes = (int(given.samples * part), given.workers, given.rounds)
            bench = Bench(Path(folder), *sizes, given.peers, ExitStack())
            targets += compare(bench, servers, width, height)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
