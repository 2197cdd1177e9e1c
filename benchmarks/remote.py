"""`Images` from S3 with a cold cache and 30 ms added to every request, beside its local rate.

Stock webdataset and, with --peers, LitData read from the same server. That is a stand-in which
costs little CPU or, with --minio, a real one behind a proxy, which share the loader's cores.
"""

import argparse
import gc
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
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import harness, photos
from benchmarks import image_contenders as others
from benchmarks.harness import Run, Target
from benchmarks.image_contenders import BATCH, SIZE
from benchmarks.images import Bench
from benchmarks.remote_server import FileServer
from shardyard_loaders import Images, Loader
from shardyard_loaders.sampling.order import Shuffle
from shardyard_store.io.s3 import S3Folder
from tests.servers.bucket import Bucket
from tests.servers.minio import BUCKET, client_environment, find_minio, running_minio
from tests.servers.proxy import Proxy

LOCAL, FULL, BLOCKS = "Images, local", "Images, full shuffle", "Images, blocks"
WARM = "Images, full shuffle, warm cache"
STOCK, LITDATA = "webdataset, Pillow, ToTensor", "LitData"
_DELAY = 0.03
_STOCK_PART = 4
"""webdataset reads every fourth tar, which takes it as long as all take the others."""
_DISTINCT = 256
_URL = f"s3://{BUCKET}"

Epoch = Callable[[], Iterable[int]]
"""Starts from nothing, and gives each batch's size."""


@dataclass(frozen=True)
class Work:
    title: str
    jpegs: Callable[[], list[bytes]]
    part: float
    """Of --samples."""
    options: Mapping[str, Any]
    """For `Images`."""


_WORKS = {
    "small": Work(
        f"{SIZE}x{SIZE}",
        lambda: list(map(photos.as_jpeg, photos.crops(_DISTINCT, SIZE, SIZE))),
        1,
        {"size": SIZE},
    ),
    "standard": Work(
        "the standard recipe",
        lambda: photos.like_imagenet(_DISTINCT // 2),
        0.25,
        {"size": 224, "crop": "random_resized", "flip": True, "interpolation": "bilinear"},
    ),
}


@dataclass(frozen=True)
class Measured:
    run: Run
    """Its CPU time is that of the loader alone."""
    first_batch: float
    running: float
    """Samples a second, after the first batch."""
    servers_cpu: float
    requests: int


@dataclass(frozen=True)
class Servers:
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

        gc.collect()  # ending an earlier contender's workers can take seconds
        self.requests()
        before = self.cpu_seconds()
        run = harness.measure(read)
        servers = self.cpu_seconds() - before
        own = Run(run.samples, run.cpu_seconds - servers, arrivals[-1])
        running = (run.samples - BATCH) / (arrivals[-1] - arrivals[0])
        return Measured(own, arrivals[0], running, servers, self.requests())


def _serve(start: Callable[[], FileServer | Proxy], parent: Connection) -> None:
    server = start()
    parent.send(server.url)
    ended = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    while ended not in wait([parent, ended]):
        parent.recv()
        parent.send(len(server.requests))
        server.requests.clear()


@contextmanager
def serving(root: Path, *, minio: bool) -> Iterator[Servers]:
    """Meanwhile, the folders in `root` are at `_URL`."""
    with ExitStack() as stack:
        start: Callable[[], FileServer | Proxy] = partial(FileServer, root, _DELAY)
        if minio:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            endpoint = stack.enter_context(running_minio(Path(folder)))
            for each in filter(Path.is_dir, root.iterdir()):
                Bucket(endpoint, None, each.name).upload(each)  # type: ignore[arg-type]
            start = partial(Proxy, endpoint, _DELAY)
        near, far = multiprocessing.Pipe()
        server = multiprocessing.Process(target=_serve, args=(start, far), daemon=True)
        with far:
            server.start()
        stack.callback(server.join)
        stack.callback(server.kill)
        os.environ.update(client_environment(near.recv()))
        yield Servers(psutil.Process().children(), near)


def write_data(bench: Bench, work: Work) -> str:
    """Gives its description."""
    jpegs = list(islice(cycle(work.jpegs()), bench.samples))
    tars = bench.tars(jpegs)
    bench.release("photos", tars)
    for number, path in enumerate(sorted(tars.iterdir())):
        if number % _STOCK_PART:
            path.unlink()
    if bench.peers:
        others.write_litdata(jpegs, bench.root / "litdata")
    return f"{len(jpegs):,} JPEGs of {sum(map(len, jpegs)) / len(jpegs) / 1e3:.0f} kB"


def compare(bench: Bench, work: Work, servers: Servers, cache: Path) -> dict[str, list[Measured]]:
    def ours(store: str | Path, shuffle: Shuffle) -> Epoch:
        def epoch() -> Iterator[int]:
            dataset = Images("photos", store=store, **work.options)
            with Loader(dataset, BATCH, shuffle=shuffle, workers=bench.workers) as loader:
                yield from (len(batch["key"]) for batch in loader)

        return epoch

    url = f"{_URL}/store"
    epochs = {BLOCKS: ours(url, "blocks"), LOCAL: ours(bench.root / "store", True)}
    epochs |= dict.fromkeys((FULL, WARM), ours(url, True))
    # Signing makes the S3 client, whose imports belong to no run.
    tars = S3Folder(f"{_URL}/tars")
    signed = [tars.signed_url(path.name) for path in sorted(bench.root.glob("tars/*"))]
    same_work = work.options == {"size": SIZE}
    if same_work:
        epochs[STOCK] = lambda: _sizes(others.stock_loader(signed, bench.workers))
    if same_work and bench.peers:
        chunks = f"{_URL}/litdata"
        options = {"cache_dir": str(cache), "storage_options": _litdata_options()}
        epochs[LITDATA] = lambda: _sizes(others.litdata_loader(chunks, bench.workers, **options))
    results: dict[str, list[Measured]] = {name: [] for name in epochs}
    for number in range(bench.rounds):
        for name, epoch in epochs.items():
            if name in (LOCAL, FULL) or number == 0:
                if name != WARM:
                    shutil.rmtree(cache, ignore_errors=True)
                results[name].append(last := servers.measure(epoch))
                figures = f"{last.run.per_second:,.0f} a second, from {last.first_batch:.2f} s"
                print(f"{name}: {figures}", file=sys.stderr)
    return results


def _targets(work: str, results: Mapping[str, list[Measured]]) -> Iterator[Target]:
    runs = {name: [each.run for each in measured] for name, measured in results.items()}
    for name, bound in ((BLOCKS, 0.8), (FULL, 0.85)):
        title = f"{work} from S3, {name.removeprefix('Images, ')}"
        local = runs[LOCAL][: len(runs[name])]
        yield Target.of_rates(title, "local, in wall time", runs[name], local, bound, wall=True)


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
        "per second after it": (",.0f", lambda m: m.running),
        "requests": (",.0f", lambda m: m.requests),
        "loader's CPU, ms a sample": (".2f", lambda m: 1000 / m.run.per_cpu_second),
        "server's": (".2f", lambda m: 1000 * m.servers_cpu / m.run.samples),
    }
    rows = [
        [name, *(format(statistics.median(map(of, each)), form) for form, of in columns.values())]
        for name, each in results.items()
    ]
    harness.print_table([title, *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_WORKS, nargs="+", default=list(_WORKS))
    parser.add_argument("--samples", type=int, default=12288)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", action="store_true", help="run it in .venv-peers")
    parser.add_argument("--minio", action="store_true", help="read from a real S3 server")
    given = parser.parse_args()
    if given.minio and not find_minio():
        parser.error("put `minio` on the PATH: conda-forge has it as minio-server")
    torch.set_num_threads(1)
    harness.print_machine("torch", "simplejpeg", "webdataset", *["litdata"] * given.peers)
    targets: list[Target] = []
    for name in given.only:
        work = _WORKS[name]
        with tempfile.TemporaryDirectory() as folder:
            root, cache = Path(folder, "served"), Path(folder, "cache")
            os.environ["SHARDYARD_CACHE"] = str(cache)
            sizes = (max(2 * BATCH, int(given.samples * work.part)), given.workers, given.rounds)
            bench = Bench(root, *sizes, given.peers, ExitStack())
            data = write_data(bench, work)
            with serving(root, minio=given.minio) as servers:
                results = compare(bench, work, servers, cache)
        _print(f"{work.title}, {data}", results)
        targets += _targets(work.title, results)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
