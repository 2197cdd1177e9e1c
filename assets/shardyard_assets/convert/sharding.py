"""Write samples into shards as CLIP_benchmark's converter does: in order, with numbered keys."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import TypeVar

from shardyard_assets.export.clip_layout import ClipFolder, ClipMetadata
from shardyard_assets.progress import Advance
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.errors.messages import as_lines
from shardyard_store.formats.tar.writer import TarWriter
from shardyard_store.io.processes import available_cpus

T = TypeVar("T")
Members = Mapping[str, bytes]


@dataclass(frozen=True)
class ShardLimits:
    """A shard ends when it reaches either limit, so its last sample may take it past `max_size`."""

    max_count: int
    max_size: float

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) >= 1:
                raise UsageError(f"{name} should be a number of at least 1, not {limit!r}.")


def write_shards(
    samples: Iterable[Members],
    layout: ClipFolder,
    split: str,
    limits: ShardLimits,
    advance: Advance,
) -> int:
    """Write the split's shards as drafts, and return the number of samples."""
    samples, total = iter(samples), 0
    for first in samples:
        with open(layout.next_shard(split), "xb", buffering=1 << 20) as file:
            tar, start, size = TarWriter(file), total, 0
            for members in chain([first], samples):
                tar.add_unindexed(f"s{total:07d}", members)
                total += 1
                size += sum(map(len, members.values()))
                advance(1)
                if total - start >= limits.max_count or size >= limits.max_size:
                    break
            tar.finish()
    if not total:
        raise SourceError(f"The dataset has no samples for '{split}', so nothing was written.")
    return total


def format_report(
    layout: ClipFolder, samples: int, shards: Mapping[str, int], metadata: ClipMetadata
) -> str:
    [(split, count)] = shards.items()
    tars = "0.tar" if count == 1 else f"{{0..{count - 1}}}.tar"
    summary = f"Wrote {samples:,} sample{'s' * (samples > 1)} to {layout.root / split / tars}"
    return as_lines(summary, *metadata.advice(shards))


def run_in_order(jobs: Iterable[T | Callable[[], T]]) -> Iterator[T]:
    """Yield the jobs' results in order. A job that is not callable is its own result.

    Callables run a few jobs ahead, in a thread for each CPU. The image codecs release the GIL.
    """
    workers = available_cpus()
    pending: deque[Future[T] | T] = deque()

    def oldest() -> T:
        job = pending.popleft()
        return job.result() if isinstance(job, Future) else job

    pool = ThreadPoolExecutor(workers)
    try:
        for job in jobs:
            if not callable(job) and not pending:
                yield job
                continue
            pending.append(pool.submit(job) if callable(job) else job)
            if len(pending) > 4 * workers:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
