"""Measuring contenders side by side: by turns, per CPU-second of the whole process tree."""

import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import psutil

COLLECTED = "SHARDYARD_BENCH_TARGETS"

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


def measure(contender: Contender) -> Run:
    cpu, wall = tree_cpu_seconds(), time.perf_counter()
    samples = contender()
    wall = time.perf_counter() - wall
    return Run(samples, tree_cpu_seconds() - cpu, wall)


def alternate(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[Run]]:
    """After a run to warm up, run all by turns: a shared machine's speed drifts."""
    for contender in contenders.values():
        contender()
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            runs[name].append(measure(contenders[name]))
    return runs


def ratio(ours: Sequence[Run], theirs: Sequence[Run], *, wall: bool = False) -> float:
    """The median of the rounds' ratios, which cancels drift better than a ratio of medians."""
    return statistics.median(
        a.per_second / b.per_second if wall else a.per_cpu_second / b.per_cpu_second
        for a, b in zip(ours, theirs, strict=True)
    )


def tree_cpu_seconds() -> float:
    """User and system time of this process and of all its descendants, living or ended."""
    own = os.times()
    total = time.process_time() + own.children_user + own.children_system
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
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

        measured = ratio(ours, theirs, wall=wall)
        return cls(work, against, measured, bound, ours=rate(ours), baseline=rate(theirs))

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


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
    title: str, runs: Mapping[str, Sequence[Run]], cold: Mapping[str, Run] | None = None
) -> None:
    rows = []
    for name, each in runs.items():
        rates = sorted(run.per_cpu_second for run in each)
        row = [name, f"{statistics.median(rates):,.0f}", f"{rates[0]:,.0f} to {rates[-1]:,.0f}"]
        row.append(f"{statistics.median(run.per_second for run in each):,.0f}")
        if cold:
            row.append(f"{cold[name].per_second:,.0f}" if name in cold else "")
        rows.append(row)
    heads = [
        title,
        "per CPU-second",
        "range",
        "per second",
        *(["cold, per second"] if cold else []),
    ]
    print_table(heads, rows)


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
            f"{'at most ' if each.at_most else ''}{each.bound:g}",
            "met" if each.met else "**missed**",
        ]
        for each in targets
    ]
    print_table(["work", "against", "ours", "baseline", "ratio", "target", "result"], rows)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, as the docs hold it."""
    print()
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")
    sys.stdout.flush()
