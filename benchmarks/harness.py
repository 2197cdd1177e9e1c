"""Measuring contenders side by side: by turns, per CPU-second of the whole process tree."""

import ctypes
import json
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path

import psutil

COLLECTED = "SHARDYARD_BENCH_TARGETS"
_IDLE_SECONDS, _MAX_IDLE_WAIT = 0.02, 5
_libc = ctypes.CDLL(None)

Contender = Callable[[], int]
"""Does one run of the work, and returns the number of samples."""


@dataclass(frozen=True)
class Run:
    samples: int
    cpu_seconds: float
    wall_seconds: float

    @property
    def per_cpu_second(self) -> float:
        return self.samples / self.cpu_seconds

    @property
    def per_second(self) -> float:
        return self.samples / self.wall_seconds


@dataclass(frozen=True)
class Stream:
    """A contender that goes on through endless batches, so that a short run has no start-up.

    Its workers read ahead. `measure` lets them finish, so each run pays for as many batches as it
    takes, and none for another contender's. Its wall time is too short by those batches.
    """

    sizes: Iterator[int]
    """Gives the number of samples in each batch, as it takes the batch."""
    steps: int

    def __call__(self) -> int:
        return sum(islice(self.sizes, self.steps))


def measure(contender: Contender) -> Run:
    children = _descendants()
    cpu, wall = _cpu_seconds(children), time.perf_counter()
    samples = contender()
    wall = time.perf_counter() - wall
    if isinstance(contender, Stream):
        _wait_until_idle(children)
    return Run(samples, tree_cpu_seconds() - cpu, wall)


def _wait_until_idle(children: Sequence[psutil.Process]) -> None:
    """Wait until this process and these children use under a tenth of a core, and want no more."""
    before, after = -math.inf, _running_seconds(children)
    deadline = time.monotonic() + _MAX_IDLE_WAIT
    while after - before > _IDLE_SECONDS / 10 or _runnable_threads(children) > 1:
        if time.monotonic() > deadline:
            print("Some worker does not come to rest, which skews the figures.", file=sys.stderr)
            return
        time.sleep(_IDLE_SECONDS)
        before, after = after, _running_seconds(children)


def _runnable_threads(children: Sequence[psutil.Process]) -> int:
    """The caller's is one of them."""
    count = 0
    for pid in (os.getpid(), *(child.pid for child in children)):
        with suppress(OSError):  # one has just ended
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/stat", "rb") as file:
                    count += file.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    return count


def alternate(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[Run]]:
    """After a run to warm up, run all by turns: a shared machine's speed drifts."""
    for contender in contenders.values():
        contender()
        if isinstance(contender, Stream):
            _wait_until_idle(_descendants())
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            runs[name].append(measure(contenders[name]))
    return runs


def ratio(ours: Sequence[Run], theirs: Sequence[Run], *, wall: bool = False) -> float:
    """The median of the rounds' ratios, which cancels drift better than a ratio of medians."""
    return statistics.median(_ratios(ours, theirs, wall))


def interval(
    ours: Sequence[Run], theirs: Sequence[Run], *, wall: bool = False
) -> tuple[float, float] | None:
    """A 95% confidence interval for `ratio`, by the sign test. It takes at least six rounds."""
    ratios = sorted(_ratios(ours, theirs, wall))
    count, outside = len(ratios), 0
    while sum(math.comb(count, below) for below in range(outside + 1)) / 2**count <= 0.025:
        outside += 1
    return (ratios[outside - 1], ratios[-outside]) if outside else None


def _ratios(ours: Sequence[Run], theirs: Sequence[Run], wall: bool) -> list[float]:
    return [
        a.per_second / b.per_second if wall else a.per_cpu_second / b.per_cpu_second
        for a, b in zip(ours, theirs, strict=True)
    ]


def tree_cpu_seconds() -> float:
    """User and system time of this process and of all its descendants, living or ended."""
    before = time.thread_time()
    return _cpu_seconds(_descendants()) - (time.thread_time() - before)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _cpu_seconds(children: Sequence[psutil.Process]) -> float:
    ended = sum(os.times()[2:4])
    for child in children:
        with suppress(psutil.NoSuchProcess):
            ended += sum(child.cpu_times()[2:4])
    return ended + _running_seconds(children)


def _running_seconds(children: Sequence[psutil.Process]) -> float:
    """From each process's own clock. psutil's times come in steps of 10 ms."""
    total, clock = time.process_time(), ctypes.c_int()
    for child in children:
        if _libc.clock_getcpuclockid(child.pid, ctypes.byref(clock)) == 0:
            with suppress(OSError):  # it has just ended
                total += time.clock_gettime(clock.value)
    return total


def tree_private_bytes() -> int:
    """Memory that no file backs, each shared page counted once. It needs Linux."""
    total = 0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                total += int(line.split()[1]) * 1024
    return total


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. Pages that some process maps stay."""
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class Target:
    work: str
    against: str
    measured: float
    bound: float
    at_most: bool = False
    ours: str = ""
    baseline: str = ""
    interval: Sequence[float] | None = None

    @classmethod
    def of_rates(
        cls,
        work: str,
        against: str,
        ours: Sequence[Run],
        theirs: Sequence[Run],
        bound: float,
        *,
        wall: bool = False,
    ) -> "Target":
        def rate(runs: Sequence[Run]) -> str:
            each = (run.per_second if wall else run.per_cpu_second for run in runs)
            return f"{figure(statistics.median(each))}{'/s' if wall else ''}"

        measured, likely = ratio(ours, theirs, wall=wall), interval(ours, theirs, wall=wall)
        return cls(
            work, against, measured, bound, ours=rate(ours), baseline=rate(theirs), interval=likely
        )

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound

    @property
    def result(self) -> str:
        unsure = self.interval and self.interval[0] < self.bound < self.interval[1]
        return ("met" if self.met else "**missed**") + (", within noise" if unsure else "")


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_machine(*libraries: str) -> None:
    cpu = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in libraries)
    print(f"{cpu}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}")


def print_rates(
    title: str,
    runs: Mapping[str, Sequence[Run]],
    cold: Mapping[str, Run] | None = None,
    *,
    wall: bool = True,
) -> None:
    rows = []
    for name, each in runs.items():
        rates = sorted(run.per_cpu_second for run in each)
        row = [name, f"{statistics.median(rates):,.0f}", f"{rates[0]:,.0f} to {rates[-1]:,.0f}"]
        if wall:
            row.append(f"{statistics.median(run.per_second for run in each):,.0f}")
        if cold:
            row.append(f"{cold[name].per_second:,.0f}" if name in cold else "")
        rows.append(row)
    heads = [title, "per CPU-second", "range", *["per second"] * wall]
    print_table(heads + ["cold, per second"] * bool(cold), rows)


def print_targets(targets: Iterable[Target]) -> None:
    """They are also added to the file that `python -m benchmarks` names, for its one table."""
    targets = list(targets)
    if collected := os.environ.get(COLLECTED):
        with open(collected, "a") as file:
            file.writelines(f"{json.dumps(asdict(each))}\n" for each in targets)
    rows = [
        [
            each.work,
            each.against,
            each.ours,
            each.baseline,
            figure(each.measured),
            " to ".join(map(figure, each.interval or ())),
            f"{'at most ' if each.at_most else ''}{each.bound:g}",
            each.result,
        ]
        for each in targets
    ]
    heads = ["work", "against", "ours", "baseline", "ratio", "95% interval", "target", "result"]
    print_table(heads, rows)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, as the docs hold it."""
    print()
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")
    sys.stdout.flush()
